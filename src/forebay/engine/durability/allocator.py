"""Makes the spool's next segment for a producer that needs one, without the engine's lock.

A thread with time to spare makes the segment itself. For a task, or a put with a short timeout, a helper
thread makes it, so that a slow disk holds up neither the event loop nor the put beyond its timeout.

Tasks of one event loop keep their order meanwhile: while one waits for a segment, later ones queue behind it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from forebay.engine.locked_core import LockedCore
from forebay.storage.spool.spool import Spool, SpoolFull
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter, WaitQueue, start_thread, wake_all

TIME_TO_SPARE = 10.0
GRACE_WAITS, GRACE_STEP = 10, 0.01
"""Even a put that has no time left waits this long, or a healthy disk would refuse it at each new segment.

The waits are counted, since on a busy machine the clock can run on while the helper thread gets no turn.
"""
SLOW_DISK = "the disk is slow to make room in the spool"


class Allocator:
    """Owns the allocation under way on a helper thread, and the tasks that wait. Call it without the lock."""

    def __init__(self, core: LockedCore, spool: Spool) -> None:
        self._core = core
        self._spool = spool
        self._use_threads = False
        self._latest: _Allocation | None = None
        self._queues: dict[asyncio.AbstractEventLoop, WaitQueue] = {}
        """Each is used only on its own loop, and is removed when it is empty."""

    @property
    def has_waiters(self) -> bool:
        return bool(self._queues)

    def allow_threads(self) -> None:
        self._use_threads = True

    async def allocate(self, waiter: Waiter | None, seconds: float, deadline: float) -> None:
        """Make the segment that admission wants, or tell admission why there is none.

        Args:
            seconds: The put's whole timeout, which is 0 for one that does not wait for room.
        """
        if isinstance(waiter, TaskWaiter):
            self._queues.setdefault(waiter.loop, WaitQueue()).join(waiter)
        if asyncio._get_running_loop() is None:
            may_block = not seconds or seconds >= TIME_TO_SPARE
        else:
            may_block = not isinstance(waiter, TaskWaiter) and seconds >= TIME_TO_SPARE
        if may_block or not self._use_threads:
            error = self._allocate()
        else:
            if (allocation := self._latest) is None or allocation.done:
                allocation = _Allocation(self._allocate, self._core.clock)
                self._latest = allocation
            error = await allocation.wait(waiter or ThreadWaiter(), deadline)
        if error is not None:
            self._core.run(self._core.admission.note_no_segment, error)

    async def wait_behind_others(self, waiter: TaskWaiter, deadline: float) -> None:
        """Wait until no earlier task needs a segment. After this or `allocate`, a task must `leave_queue`."""
        if (queue := self._queues.get(waiter.loop)) is None:
            return
        queue.join(waiter)
        deadline = max(deadline, self._core.clock() + GRACE_WAITS * GRACE_STEP)
        while next(iter(queue.waiters)) is not waiter and (left := deadline - self._core.clock()) > 0:
            await waiter.wait(left)

    def leave_queue(self, waiter: Waiter | None) -> None:
        if isinstance(waiter, TaskWaiter) and (queue := self._queues.get(waiter.loop)) is not None:
            queue.leave(waiter)
            queue.wake_first()
            if not queue:
                self._queues.pop(waiter.loop, None)

    def _allocate(self) -> str | None:
        try:
            self._spool.allocate(*self._core.admission.segment_wanted)
        except SpoolFull as full:
            return str(full) if full.error else None  # Admission finds `max_disk` reached by itself.
        return None


class _Allocation:
    """Owns a helper thread, which starts at once, and those who wait for it. It needs no lock."""

    def __init__(self, allocate: Callable[[], str | None], clock: Callable[[], float]) -> None:
        self.waiters: dict[Waiter, None] = {}
        self.done = False
        self._clock = clock
        self._error: str | None = None
        self._outlasted_grace = False

        def run() -> None:
            try:
                self._error = allocate()
            finally:
                self.done = True
                wake_all(list(self.waiters))

        if start_thread(run, "forebay-allocate") is None:
            run()

    async def wait(self, waiter: Waiter, deadline: float) -> str | None:
        """Gives the reason if there is no new segment by `deadline`."""
        self.waiters[waiter] = None
        try:
            return await self._wait(waiter, deadline)
        finally:
            self.waiters.pop(waiter, None)

    async def _wait(self, waiter: Waiter, deadline: float) -> str | None:
        grace = GRACE_WAITS
        while not self.done:
            if (left := deadline - self._clock()) > 0:
                await waiter.wait(left)
            elif grace and not self._outlasted_grace:
                grace -= 1
                await waiter.wait(GRACE_STEP)
            else:
                self._outlasted_grace = True
                return SLOW_DISK
        return self._error
