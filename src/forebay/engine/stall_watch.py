"""Logs a sink call that does not return. Its worker is inside the call, so something else must notice."""

from __future__ import annotations

import asyncio

from forebay.engine.callers import Caller
from forebay.engine.core import figures
from forebay.engine.core.figures import STALLED_AFTER
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.waiting import ThreadWaiter, start_thread


class StallWatch:
    """Uses a timer for a worker task. For worker threads it owns a thread, which ends when it finds no call.

    Call it without the lock.
    """

    def __init__(self, core: LockedCore, log: RateLimitedLog) -> None:
        self._core = core
        self._log = log
        self._allowed = False
        self._waiter: ThreadWaiter | None = None
        """Set, under the lock, while the thread runs."""

    def allow_thread(self) -> None:
        self._allowed = True

    def stop(self) -> None:
        self._allowed = False
        if (waiter := self._waiter) is not None:
            waiter.wake()

    def begin_call(self, caller: Caller) -> asyncio.TimerHandle | None:
        """Cancel what this gives when the call ends."""
        timer = caller.call_later(STALLED_AFTER, self._report)
        if (
            timer is None
            and self._allowed
            and self._waiter is None
            and (waiter := self._core.run(self._claim))
        ):
            start_thread(lambda: self._watch(waiter), "forebay-stall-watch")
        return timer

    def _report(self) -> None:
        self._log.stalled(STALLED_AFTER, self._core.state.pending)

    def _claim(self) -> ThreadWaiter | None:
        if self._waiter is not None:
            return None
        self._waiter = ThreadWaiter()
        return self._waiter

    def _watch(self, waiter: ThreadWaiter) -> None:
        core, seconds = self._core, 0.0
        while self._allowed:
            waiter.block(STALLED_AFTER - seconds % STALLED_AFTER)
            if not core.is_here():
                return
            seconds = core.run_now(self._look)
            if self._waiter is not waiter:
                return
            if seconds >= STALLED_AFTER and self._allowed:
                self._log.stalled(seconds, core.state.pending)

    def _look(self, now: float) -> float:
        if not self._core.scheduler.running:
            self._waiter = None
        return figures.longest_call(self._core.scheduler, now)
