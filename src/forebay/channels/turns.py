"""Whose turn it is, among the threads and tasks that wait on a channel."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from forebay.waiting import FOREVER, TaskWaiter, ThreadWaiter, Waiter, WaitQueue

PATIENCE = 1.0
"""How often a waiter behind another loop's task looks, in case that loop stopped just after a wake-up."""


@dataclass(slots=True, eq=False)
class Turn:
    """One call that may wait. Its step may ask for a later wake-up with `wants` and `look_at`."""

    waiter: Waiter
    last_look: bool = False
    """Its timeout has passed, so it must take what there is."""
    wants: int = 1
    look_at: float = FOREVER
    patience: float = FOREVER


class Turns(WaitQueue):
    """A line in which each waiter has a claim on one item or place, and anyone may take the surplus."""

    __slots__ = ("_loops", "_wants", "_woken")

    def __init__(self) -> None:
        super().__init__()
        self._wants: dict[Waiter, int] = {}
        self._woken: Waiter | None = None
        self._loops: set[asyncio.AbstractEventLoop] = set()
        """Those that have had a task in line since it was last empty."""

    def claims_before(self, turn: Turn | None) -> float:
        if self._loops:
            self._first_able()
        if turn is None or turn.waiter not in self.waiters:
            return len(self.waiters)
        return 0 if turn.waiter is next(iter(self.waiters)) else self.ahead_of(turn.waiter)

    def stay(self, turn: Turn) -> None:
        """Join, or keep one's place after a look that found nothing."""
        waiter = turn.waiter
        if waiter is self._woken:
            self._woken = None
        self._wants[waiter] = turn.wants
        if waiter not in self.waiters:
            if is_task := isinstance(waiter, TaskWaiter):
                self._loops.add(waiter.loop)
            turn.patience = PATIENCE if len(self._loops) > is_task else FOREVER  # a loop other than its own
            goes_first = self.waiters and self._holds_up_another(waiter)
            self.join(waiter)
            if goes_first:
                self.waiters.move_to_end(waiter, last=False)

    def leave(self, waiter: Waiter, *, served: bool = False) -> None:
        self.waiters.pop(waiter, None)
        self._wants.pop(waiter, None)
        if not self.waiters:
            self._woken = None
            self._loops.clear()

    def offer(self, amount: float) -> float:
        """Wake the first if `amount` is enough for it, once only: a wake-up can cost a system call.

        Gives the least amount for which another offer would have anything to do.
        """
        first = self._first_able() if self._loops and amount > 0 else next(iter(self.waiters), None)
        if first is None:
            return FOREVER
        if first is not self._woken and amount >= self._wants[first]:
            first.wake()
            self._woken = first
        if self._loops and len(self.waiters) > 1:
            return 1  # if a task's loop stops, the next in line must be woken instead
        return FOREVER if first is self._woken else self._wants[first]

    def _first_able(self) -> Waiter | None:
        while self.waiters:
            first = next(iter(self.waiters))
            if not isinstance(first, TaskWaiter) or first.loop.is_running():
                return first
            # Its loop may never run again. If it does, the task looks again and rejoins.
            first.wake()
            self.leave(first)
        return None

    def dismiss(self) -> None:
        """Wake everyone, once only. Those who find nothing join again."""
        self.wake_all()
        self.waiters.clear()
        self._wants.clear()
        self._loops.clear()

    def _holds_up_another(self, waiter: Waiter) -> bool:
        """True of a signal handler, or a blocking call on a loop, whose own thread is in line already."""
        if not isinstance(waiter, ThreadWaiter):
            return False
        loop = asyncio._get_running_loop()
        return any(
            other.loop is loop if isinstance(other, TaskWaiter) else other.owner == waiter.owner
            for other in self.waiters
        )
