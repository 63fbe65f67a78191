"""The base of every kind of channel: its lock, its open handles, and the one loop in which callers wait.

A channel's state changes only in *steps*, which are short methods that run under its lock and never wait. A
step that cannot proceed returns `NOTHING`, and `wait` repeats it after each wake-up. An item stays in the
channel until the step that takes it, so a call that is cancelled or times out has sent and taken nothing.

A signal handler or destructor can call the channel while its own thread is in the middle of a step. The
channel is then *re-entered*: the new step is put in `deferred`, and runs when the interrupted one ends.

A fork can happen in the middle of another thread's step, so the child resets the lock and the channel.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from operator import methodcaller
from time import monotonic
from typing import Any, Final, Generic, Literal, TypeAlias, TypeVar

from forebay.channels.call_queue import CallQueue, WaitingCall
from forebay.channels.stats import ChannelStats
from forebay.errors import Closed, ForebayError
from forebay.model.per_process import ToldOfForks, this_process
from forebay.waiting import InterruptSafeLock, Waiter, wake_all

T = TypeVar("T")
R = TypeVar("R")


class _Nothing(Enum):
    NOTHING = 0


NOTHING: Final = _Nothing.NOTHING
Maybe: TypeAlias = R | Literal[_Nothing.NOTHING]


class End:
    """Owns one handle's read position and waiters, under the channel's lock.

    The channel refers to this and not to the handle, so that an unused handle can be garbage collected.
    """

    __slots__ = ("cursor", "waiters")

    def __init__(self) -> None:
        self.cursor = 0
        self.waiters: set[Waiter] = set()


class Channel(Generic[T]):
    """Owns the lock, the open ends and the queues of waiting calls. A subclass owns the items."""

    def __init__(self) -> None:
        self.process = this_process()
        self.lock = InterruptSafeLock(self._repair)
        self.is_reentered = self.lock.held_here
        """True in a signal handler or destructor that interrupted a step on this thread."""
        self.deferred: deque[Callable[[], object]] = deque()
        self.senders: set[End] = set()
        self.receivers: set[End] = set()
        self.sending = CallQueue()
        self.receiving = CallQueue()
        self.awaiting_close = CallQueue()
        """Senders in `wait_closed`."""
        _channels.add(self)

    # Steps that each kind of channel implements.

    def take(self, call: WaitingCall | None, end: End) -> Maybe[T]:
        raise NotImplementedError

    def notify(self) -> None:
        """Wake the callers that can now proceed. It is called after every change."""

    def snapshot(self) -> ChannelStats:
        raise NotImplementedError

    def reset(self) -> object:
        """Clear the backlog and the stats, and return the container that held the items."""
        raise NotImplementedError

    # Ways to run a step.

    def run(self, step: Callable[..., R], *args: Any) -> R:
        if self.is_reentered():
            raise RuntimeError(
                "this call interrupted another on the same channel, from a signal handler, destructor or "
                "modify function; only send, close, clone, get and stats can be used there"
            )
        try:
            return self.lock.run(step, *args)
        finally:
            if self.deferred:
                self.run_deferred()

    def run_or_defer(self, step: Callable[..., object], *args: Any) -> None:
        if self.is_reentered():
            self.deferred.append(partial(step, *args))
        else:
            self.run(step, *args)

    def run_reentrant(self, step: Callable[..., R], *args: Any) -> R:
        """Run a step that is safe even in the middle of another step."""
        return step(*args) if self.is_reentered() else self.run(step, *args)

    def run_deferred(self) -> None:
        # Checked again outside the lock, as a signal handler can defer more just before it is released.
        while self.deferred:
            self.lock.run(self._run_next_deferred)

    def _run_next_deferred(self) -> object:
        displaced = self.deferred.popleft()() if self.deferred else None
        self.notify()
        return displaced

    def _repair(self) -> None:
        if not isinstance(sys.exception(), ForebayError):
            self._wake_all_waiters()  # the step may have been interrupted between a change and its wake-up
            self.notify()

    def release_after_interrupt(self) -> None:
        """Clean up as `run` does after an exception, for a fast path that takes the lock itself."""
        if self.is_reentered():
            self.lock.lock.release()
        self.run_deferred()

    def _wake_all_waiters(self) -> None:
        for queue in (self.sending, self.receiving, self.awaiting_close):
            queue.wake_all()

    # Waiting.

    def poll(self, end: End) -> Maybe[T]:
        """Receive without waiting."""
        return self.run(self.take, None, end)

    async def wait(
        self,
        waiter: Waiter,
        seconds: float,
        queue: CallQueue,
        step: Callable[..., Maybe[R]],
        end: End,
        *args: Any,
    ) -> Maybe[R]:
        """Repeat `step(call, end, *args)` until it returns a result, or `seconds` have passed."""
        call = WaitingCall(waiter, seconds <= 0)
        deadline = monotonic() + seconds
        try:
            while (result := self.run(self._attempt, call, queue, step, end, args)) is NOTHING:
                if call.last_attempt:
                    break
                left = (deadline if deadline < call.wake_at else call.wake_at) - monotonic()
                await waiter.wait(left if left < call.poll_interval else call.poll_interval)
                call.last_attempt = monotonic() >= deadline
            return result
        except BaseException:
            self.run_or_defer(self._leave, waiter, queue, end)
            raise

    def _attempt(
        self,
        call: WaitingCall,
        queue: CallQueue,
        step: Callable[..., Maybe[R]],
        end: End,
        args: tuple[Any, ...],
    ) -> Maybe[R]:
        result = step(call, end, *args)
        if result is NOTHING and not call.last_attempt:
            end.waiters.add(call.waiter)
            queue.join_or_stay(call)
        elif call.waiter in end.waiters:
            queue.leave(call.waiter)
            end.waiters.discard(call.waiter)
        self.notify()
        return result

    def _leave(self, waiter: Waiter, queue: CallQueue, end: End) -> None:
        queue.leave(waiter)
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
                self._wake_all_waiters()
            self.notify()

    def handle_dropped(self, side: set[End], end: End) -> object:
        """The handle has been garbage collected, whether or not it was closed."""
        self.detach(side, end)
        return None

    def check_sendable(self, end: End, item: object) -> None:
        if end not in self.senders:
            raise Closed("this sender is closed", item)
        if not self.receivers:
            raise Closed("every receiver has been closed or dropped", item)

    def check_no_receivers(self, call: WaitingCall | None, end: End) -> Maybe[None]:
        return NOTHING if self.receivers else None

    def after_fork(self) -> None:
        if not self.is_reentered():
            self.lock.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.process = this_process()
        # Two steps, since what the parent deferred runs in between and may add items.
        self.run_or_defer(self._clear_waiters)
        self.run_or_defer(self._clear_backlog)

    def _clear_waiters(self) -> None:
        """The waiting threads do not exist in the child, yet each would keep its claim on an item or slot."""
        for queue in (self.sending, self.receiving, self.awaiting_close):
            queue.wake_and_clear()

    def _clear_backlog(self) -> None:
        if items := self.reset():
            _inherited.append(items)
        self.notify()

    def common_stats(self) -> dict[str, Any]:
        return {
            "blocked_senders": len(self.sending),
            "blocked_receivers": len(self.receiving),
            "senders": len(self.senders),
            "receivers": len(self.receivers),
        }


_channels = ToldOfForks[Channel[Any]](methodcaller("after_fork"))
_inherited: list[object] = []
"""The parent's items, kept alive because their destructors could delete its files or close its sockets."""
