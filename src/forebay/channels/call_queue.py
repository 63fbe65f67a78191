"""The order in which the threads and tasks that wait on a channel are served.

Callers are served in arrival order, and only the first is woken. A task whose event loop has stopped cannot
act on a wake-up, so it is removed from the queue, and must never block the callers behind it.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from forebay.waiting import FOREVER, TaskWaiter, ThreadWaiter, Waiter, WaitQueue

POLL_SECONDS = 1.0
"""How often a waiter behind another loop's task checks again, in case that loop stopped after a wake-up."""


@dataclass(slots=True, eq=False)
class WaitingCall:
    """One call that may wait. Its step can delay the wake-up until `wanted` items exist, or `wake_at`."""

    waiter: Waiter
    last_attempt: bool = False
    """Its timeout has passed, so it must take what there is."""
    wanted: int = 1
    wake_at: float = FOREVER
    poll_interval: float = FOREVER


class CallQueue(WaitQueue):
    """Owns the waiters on one side of a channel. Every method needs the channel's lock.

    Each waiter has a claim on one item or slot, and any caller may take what is left over.
    """

    __slots__ = ("_loops", "_wanted", "_woken")

    def __init__(self) -> None:
        super().__init__()
        self._wanted: dict[Waiter, int] = {}
        self._woken: Waiter | None = None
        self._loops: set[asyncio.AbstractEventLoop] = set()
        """The event loops that have had a task in the queue since it was last empty."""

    def claims_ahead_of(self, call: WaitingCall | None) -> float:
        if self._loops:
            self._first_runnable()
        if call is None or call.waiter not in self.waiters:
            return len(self.waiters)
        return 0 if call.waiter is next(iter(self.waiters)) else self.ahead_of(call.waiter)

    def join_or_stay(self, call: WaitingCall) -> None:
        """Add the call to the queue. If it is there already, it keeps its position."""
        waiter = call.waiter
        if waiter is self._woken:
            self._woken = None
        self._wanted[waiter] = call.wanted
        if waiter not in self.waiters:
            if is_task := isinstance(waiter, TaskWaiter):
                self._loops.add(waiter.loop)
            call.poll_interval = (
                POLL_SECONDS if len(self._loops) > is_task else FOREVER
            )  # a loop other than its own
            goes_first = self.waiters and self._blocks_earlier_waiter(waiter)
            self.join(waiter)
            if goes_first:
                self.waiters.move_to_end(waiter, last=False)

    def leave(self, waiter: Waiter, *, served: bool = False) -> None:
        self.waiters.pop(waiter, None)
        self._wanted.pop(waiter, None)
        if not self.waiters:
            self._woken = None
            self._loops.clear()

    def wake_if_enough(self, amount: float) -> float:
        """Wake the first waiter if `amount` is enough for it, once only: a wake-up can cost a system call.

        Returns the least amount for which another call of this method would do anything.
        """
        first = self._first_runnable() if self._loops and amount > 0 else next(iter(self.waiters), None)
        if first is None:
            return FOREVER
        if first is not self._woken and amount >= self._wanted[first]:
            first.wake()
            self._woken = first
        if self._loops and len(self.waiters) > 1:
            return 1  # if a task's loop stops, the next waiter must be woken instead
        return FOREVER if first is self._woken else self._wanted[first]

    def _first_runnable(self) -> Waiter | None:
        while self.waiters:
            first = next(iter(self.waiters))
            if not isinstance(first, TaskWaiter) or first.loop.is_running():
                return first
            # Its loop may never run again. If it does, the task tries again and rejoins.
            first.wake()
            self.leave(first)
        return None

    def wake_and_clear(self) -> None:
        """Wake every waiter and empty the queue. Waiters that find nothing join it again."""
        self.wake_all()
        self.waiters.clear()
        self._wanted.clear()
        self._loops.clear()

    def _blocks_earlier_waiter(self, waiter: Waiter) -> bool:
        """True of a signal handler, or a blocking call on a loop, whose thread is already in the queue."""
        if not isinstance(waiter, ThreadWaiter):
            return False
        loop = asyncio._get_running_loop()
        return any(
            other.loop is loop if isinstance(other, TaskWaiter) else other.owner == waiter.owner
            for other in self.waiters
        )
