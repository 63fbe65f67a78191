"""Logs a sink call that does not return. Its worker is inside the call, so something else must notice."""

from __future__ import annotations

from forebay.engine.callers import Caller
from forebay.engine.core import figures
from forebay.engine.core.figures import STALLED_AFTER
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.waiting import ThreadWaiter, start_thread


class StallWatch:
    """Uses a worker task's timer, and for worker threads owns a thread. Either ends when it finds no call.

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

    def begin_call(self, caller: Caller) -> None:
        if caller.set_timer(STALLED_AFTER, self._on_timer):
            return
        if self._allowed and self._waiter is None and (waiter := self._core.run(self._claim)):
            start_thread(lambda: self._watch(waiter), "forebay-stall-watch")

    def _on_timer(self, caller: Caller) -> None:
        core = self._core
        if core.is_here() and core.scheduler.running:
            seconds = core.run_now(figures.longest_call, core.scheduler)
            if seconds >= STALLED_AFTER:
                self._log.stalled(seconds, core.state.pending)
            caller.set_timer(STALLED_AFTER - seconds % STALLED_AFTER, self._on_timer)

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
            seconds = core.run_now(self._longest_call)
            if self._waiter is not waiter:
                return
            if seconds >= STALLED_AFTER and self._allowed:
                self._log.stalled(seconds, core.state.pending)

    def _longest_call(self, now: float) -> float:
        if not self._core.scheduler.running:
            self._waiter = None
        return figures.longest_call(self._core.scheduler, now)
