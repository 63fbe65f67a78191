"""A first-come, first-served queue of waiters."""

from __future__ import annotations

import asyncio
import threading
from collections import OrderedDict
from operator import indexOf

from forebay.waiting.waiters import FOREVER, Waiter, wake_all


class WaitQueue:
    """Owns the waiters for one resource, in arrival order. Every method needs its owner's lock.

    Only the first waiter is woken. A waiter that leaves wakes the next one if more room is free.
    """

    __slots__ = ("_last_served", "waiters")

    def __init__(self) -> None:
        self.waiters: OrderedDict[Waiter, float] = OrderedDict()
        """With the bytes that each waits for, where that matters."""
        self._last_served: int | None = None

    def __len__(self) -> int:
        return len(self.waiters)

    def ahead_of(self, waiter: Waiter | None) -> float:
        """How many places must be left for others before `waiter` takes one.

        Blocked callers get free room first, in the order they arrived, so a new caller must join the queue.
        Two callers may take room that the queue does not need: one that cannot wait (None), and the one
        served last, since otherwise each item of a busy producer would cost a context switch.
        """
        if not self.waiters or waiter is None:
            return len(self.waiters)
        if waiter in self.waiters:
            return indexOf(self.waiters, waiter)
        return len(self.waiters) if waiter.owner == self._last_served else FOREVER

    def served_caller_last(self) -> bool:
        loop = asyncio._get_running_loop()
        return self._last_served == (id(asyncio.current_task(loop)) if loop else threading.get_ident())

    def join(self, waiter: Waiter, size: float = 0) -> None:
        self.waiters[waiter] = size

    def leave(self, waiter: Waiter, *, served: bool = False) -> None:
        if served:
            self._last_served = waiter.owner
        self.waiters.pop(waiter, None)

    def wake_first(self) -> None:
        while self.waiters and not (first := next(iter(self.waiters))).wake():
            del self.waiters[first]

    def wake_all(self) -> None:
        wake_all(list(self.waiters))
