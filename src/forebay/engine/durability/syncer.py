"""Syncs the spool on a thread of its own, so that puts share syncs and no event loop waits for one."""

from __future__ import annotations

from dataclasses import replace

from forebay.engine.classify import classify
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.errors import StillPending
from forebay.storage.spool.spool import Spool
from forebay.waiting import FOREVER, SingleThread, ThreadWaiter, Waiter, wake_all

LAST_SYNC_SECONDS = 1.0


class Syncer:
    """Owns the sync thread and those who wait for it, under the engine's lock. Call it without the lock.

    Syncs are numbered. A put is durable after the first sync that begins once its record is appended.
    """

    def __init__(self, core: LockedCore, spool: Spool, log: RateLimitedLog) -> None:
        self._core = core
        self._spool = spool
        self._log = log
        self._begun = self._done = self._wanted = 0
        self._failures = 0
        self._waiters: dict[Waiter, int] = {}
        self._waiter = ThreadWaiter()
        self._thread = SingleThread("forebay-sync")
        self._threadless, self._closed = True, False

    def start(self) -> None:
        self._threadless = not self._thread.start(self._serve)

    def close(self) -> None:
        self._closed = True
        self._wanted = self._begun + 1  # for puts that have not asked yet
        self._waiter.wake()
        self._thread.join(LAST_SYNC_SECONDS)

    async def wait(self, waiter: Waiter | None, seconds: float) -> None:
        """Have all that was appended so far synced, and wait for that unless `waiter` is None."""
        core = self._core
        deadline = core.clock() + seconds
        try:
            number = core.run(self._ask, waiter)
            if self._threadless:
                self._sync()
            while waiter is not None and self._done < number:
                if (left := deadline - core.clock()) <= 0:
                    why = core.state.error_summary if self._failures else "the disk is slow"
                    raise StillPending(f"the item was accepted, but is not yet safe from power loss: {why}")
                await waiter.wait(left)
        finally:
            if waiter in self._waiters:
                core.run(self._waiters.pop, waiter, None)

    def _ask(self, waiter: Waiter | None) -> int:
        # Nothing is appended after `close`, so its sync covers every put.
        number = self._wanted = self._wanted if self._closed else self._begun + 1
        if waiter is not None:
            self._waiters[waiter] = number
        if not self._failures:
            self._waiter.wake()
        return number

    def _serve(self) -> None:
        while self._core.is_here():
            closed = self._closed
            if self._wanted > self._done:
                self._sync()
            if closed and (self._failures or self._wanted <= self._done):
                return
            if self._failures:
                delay = self._core.run_now(self._core.scheduler.backoff.delay, self._failures)
                self._waiter.block(min(delay, 1))
            elif self._wanted <= self._done and not self._closed:
                self._waiter.block(FOREVER)

    def _sync(self) -> None:
        core = self._core
        number = core.run(self._begin)
        try:
            self._spool.sync()
        except Exception as error:
            failure = replace(classify(error), kind="broken")
            self._failures += 1
            named = failure.prefixed("the spool cannot be synced")
            core.run(core.state.note_error, named, "sync")
            self._log.failing("syncing the spool", failure, core.state.held)
        else:
            self._failures = 0
            wake_all(core.run(self._end, number))
            self._log.recovered("syncing the spool")

    def _begin(self) -> int:
        self._begun += 1
        return self._begun

    def _end(self, number: int) -> list[Waiter]:
        self._done = max(self._done, number)
        self._core.state.note_working("sync")
        served = [waiter for waiter, wanted in self._waiters.items() if wanted <= number]
        for waiter in served:
            del self._waiters[waiter]
        return served
