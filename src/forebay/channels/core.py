"""What every kind of channel shares: its lock, its open ends, and the one loop in which callers wait.

A channel changes only in *steps*: short methods that run under its lock and never wait. A step that
cannot go on returns `NOTHING`, and `wait` repeats it after each wake-up. Items stay in the channel until
the step that takes them, so a call that is cancelled or times out has sent and taken nothing.

A signal handler or destructor can call in while its own thread is in the middle of a step. What it asks
for is then `deferred` until that step ends.

A fork can land in the middle of another thread's step, so a child renews the lock and empties the channel.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from time import monotonic
from typing import Any, Final, Generic, Literal, TypeAlias, TypeVar

from forebay.channels.stats import ChannelStats
from forebay.channels.turns import Turn, Turns
from forebay.errors import Closed, ForebayError
from forebay.waiting import InterruptSafeLock, Waiter, wake_all

T = TypeVar("T")
R = TypeVar("R")


class _Nothing(Enum):
    NOTHING = 0


NOTHING: Final = _Nothing.NOTHING
Maybe: TypeAlias = R | Literal[_Nothing.NOTHING]


class End:
    """What a channel knows of a handle. It is not the handle, so a handle that is dropped can be freed."""

    __slots__ = ("cursor", "waiters")

    def __init__(self) -> None:
        self.cursor = 0
        self.waiters: set[Waiter] = set()


class Channel(Generic[T]):
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.guard = InterruptSafeLock(self._repair)
        self.interrupted = self.guard.held_here
        self.deferred: deque[Callable[[], object]] = deque()
        self.senders: set[End] = set()
        self.receivers: set[End] = set()
        self.sending = Turns()
        self.receiving = Turns()
        self.watching = Turns()
        """Senders in `wait_closed`."""
        _channels.add(weakref.ref(self, _channels.discard))

    # Each kind has its own form of these steps.

    def take(self, turn: Turn | None, end: End) -> Maybe[T]:
        raise NotImplementedError

    def notify(self) -> None:
        """Wake whoever can now go on, after any change."""

    def snapshot(self) -> ChannelStats:
        raise NotImplementedError

    def empty(self) -> object:
        """Forget the backlog and the figures, and give what held the items."""
        raise NotImplementedError

    # Ways to run a step.

    def run(self, step: Callable[..., R], *args: Any) -> R:
        if self.interrupted():
            raise RuntimeError(
                "this call interrupted another on the same channel, from a signal handler, destructor or "
                "modify function; only send, close, clone, get and stats can be used there"
            )
        try:
            return self.guard.run(step, *args)
        finally:
            if self.deferred:
                self.catch_up()

    def run_soon(self, step: Callable[..., object], *args: Any) -> None:
        if self.interrupted():
            self.deferred.append(partial(step, *args))
        else:
            self.run(step, *args)

    def run_anyway(self, step: Callable[..., R], *args: Any) -> R:
        """For a step that is harmless in the middle of another."""
        return step(*args) if self.interrupted() else self.run(step, *args)

    def catch_up(self) -> None:
        # Checked again outside the lock, as a handler can defer more just before it is released.
        while self.deferred:
            self.guard.run(self._run_deferred)

    def _run_deferred(self) -> object:
        displaced = self.deferred.popleft()() if self.deferred else None
        self.notify()
        return displaced

    def _repair(self) -> None:
        if not isinstance(sys.exception(), ForebayError):
            self._wake_everyone()  # the step may have been cut short between a change and its wake-up
            self.notify()

    def recover(self) -> None:
        """Do what `run` does on an interrupt, for a hot path that takes the lock itself."""
        if self.interrupted():
            self.guard.lock.release()
        self.catch_up()

    def _wake_everyone(self) -> None:
        for line in (self.sending, self.receiving, self.watching):
            line.wake_all()

    # Waiting.

    def poll(self, end: End) -> Maybe[T]:
        """Receive without waiting."""
        return self.run(self.take, None, end)

    async def wait(
        self, waiter: Waiter, seconds: float, line: Turns, step: Callable[..., Maybe[R]], end: End, *args: Any
    ) -> Maybe[R]:
        """Repeat `step(turn, end, *args)` until it gives something, or `seconds` have passed."""
        turn = Turn(waiter, seconds <= 0)
        deadline = monotonic() + seconds
        try:
            while (got := self.run(self._look, turn, line, step, end, args)) is NOTHING:
                if turn.last_look:
                    break
                left = (deadline if deadline < turn.look_at else turn.look_at) - monotonic()
                await waiter.wait(left if left < turn.patience else turn.patience)
                turn.last_look = monotonic() >= deadline
            return got
        except BaseException:
            self.run_soon(self._leave, waiter, line, end)
            raise

    def _look(
        self, turn: Turn, line: Turns, step: Callable[..., Maybe[R]], end: End, args: tuple[Any, ...]
    ) -> Maybe[R]:
        got = step(turn, end, *args)
        if got is NOTHING and not turn.last_look:
            end.waiters.add(turn.waiter)
            line.stay(turn)
        elif turn.waiter in end.waiters:
            line.leave(turn.waiter)
            end.waiters.discard(turn.waiter)
        self.notify()
        return got

    def _leave(self, waiter: Waiter, line: Turns, end: End) -> None:
        line.leave(waiter)
        end.waiters.discard(waiter)
        self.notify()  # it may have been woken for something that it did not take

    # Opening and closing.

    def attach(self, side: set[End], end: End, source: End | None) -> None:
        """Open `end`, as a clone of `source` if there is one."""
        if source is not None:
            if source not in side:
                raise Closed("this handle is closed; clone it before closing it")
            end.cursor = source.cursor
        side.add(end)

    def detach(self, side: set[End], end: End) -> None:
        if end in side:
            side.discard(end)
            if side:
                wake_all(list(end.waiters))
            else:
                self._wake_everyone()
            self.notify()

    def abandon(self, side: set[End], end: End) -> object:
        """The handle has been dropped, whether or not it was closed."""
        self.detach(side, end)
        return None

    def check_sendable(self, end: End, item: object) -> None:
        if end not in self.senders:
            raise Closed("this sender is closed", item)
        if not self.receivers:
            raise Closed("every receiver has been closed or dropped", item)

    def unwatched(self, turn: Turn | None, end: End) -> Maybe[None]:
        return NOTHING if self.receivers else None

    def start_in_child(self) -> None:
        if not self.interrupted():
            self.guard.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.pid = os.getpid()
        # Two steps, since what the parent deferred runs in between and may add items.
        self.run_soon(self._dismiss_everyone)
        self.run_soon(self._disown)

    def _dismiss_everyone(self) -> None:
        """Their threads are gone, and each would keep its claim on an item or a place."""
        for line in (self.sending, self.receiving, self.watching):
            line.dismiss()

    def _disown(self) -> None:
        if items := self.empty():
            _inherited.append(items)
        self.notify()

    def common_figures(self) -> dict[str, Any]:
        return {
            "blocked_senders": len(self.sending),
            "blocked_receivers": len(self.receiving),
            "senders": len(self.senders),
            "receivers": len(self.receivers),
        }


_channels: set[weakref.ref[Channel[Any]]] = set()
_inherited: list[object] = []
"""A parent's items. Collecting them could remove its files or close its connections."""


def _after_fork() -> None:
    for reference in _channels.copy():
        if (channel := reference()) is not None:
            channel.start_in_child()


os.register_at_fork(after_in_child=_after_fork)
