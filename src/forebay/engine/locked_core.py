"""The core, with the lock and the clock that it needs and must not hold itself."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any, TypeVar

from forebay.engine.core.draining.closing import Closing
from forebay.engine.core.intake.admission import Admission
from forebay.engine.core.pending.state import State
from forebay.engine.core.pending.watchers import Goal
from forebay.engine.core.scheduling.replay import Replay
from forebay.engine.core.scheduling.results import ResultRecorder
from forebay.engine.core.scheduling.scheduler import Scheduler
from forebay.engine.core.sending.delivery import SinkHistory
from forebay.engine.core.sending.retry import Backoff
from forebay.model.options import Options
from forebay.model.per_process import this_process
from forebay.model.traits import SinkTraits
from forebay.waiting import InterruptSafeLock, Waiter

R = TypeVar("R")


class LockedCore:
    """Owns the engine's one lock. Call the core's operations through `run`.

    Other parts may read a single attribute of `state` without the lock, as a hint. They never assign one.
    """

    def __init__(
        self,
        options: Options,
        clock: Callable[[], float],
        random: Random,
        sink: SinkTraits,
    ) -> None:
        self.options = options
        self.sink = sink
        self.clock = clock
        self.is_here = this_process().is_current
        """False in a forked child, where all this is the parent's and the lock may be held for ever."""
        self.lock = InterruptSafeLock(self._repair)
        self.state = state = State(options, os.urandom(16).hex(), sink_opens=sink.open is not None)
        self.admission = Admission(state)
        self.replay = Replay(state)
        history, backoff = SinkHistory(options, sink), Backoff(options.retry, random)
        self.scheduler = Scheduler(state, self.replay, history, backoff)
        self.results = ResultRecorder(state, self.scheduler, self.replay)
        self.closing = Closing(state, self.scheduler, self.results)
        self.deferred: deque[Callable[[], object]] = deque()
        """What `run_soon` has left for the lock's holder. One that bypasses `run` must then `catch_up`."""

    def run(self, operation: Callable[..., R], *args: Any) -> R:
        """Call `operation` under the lock."""
        result = self.lock.run(operation, *args)
        if self.state.nested or self.deferred:
            self.catch_up()
        return result

    def catch_up(self) -> None:
        """Do what signal handlers and destructors asked for while this thread held the lock."""
        while self.state.nested or self.deferred:
            self.lock.run(self._catch_up)

    def run_now(self, operation: Callable[..., R], *args: Any) -> R:
        """As `run`, with the time as the last argument. It is read under the lock, so it never goes back."""
        return self.run(lambda: operation(*args, self.clock()))

    def run_soon(self, operation: Callable[..., object], *args: Any) -> None:
        """As `run`, from a signal handler or destructor that may have interrupted the lock's holder."""
        if self.lock.held_here():
            self.deferred.append(partial(operation, *args))
        else:
            self.run(operation, *args)

    async def wait_until(
        self,
        waiter: Waiter,
        done: Callable[[], bool],
        deadline: Callable[[], float],
        goal: Callable[[], Goal | None] = lambda: None,
    ) -> bool:
        """False if the deadline came first. The functions are called under the lock, as items are settled.

        Args:
            goal: What must happen before `done` is worth asking again.
        """

        def seconds_left() -> float | None:
            if done():
                return None
            self.state.add_watcher(waiter, goal())
            return deadline() - self.clock()

        try:
            while (seconds := self.run(seconds_left)) is not None and seconds > 0:
                await waiter.wait(seconds)
        finally:
            self.run_soon(self.state.remove_watcher, waiter)
        return seconds is None

    def _catch_up(self) -> None:
        self.state.gather()
        while self.deferred:
            self.deferred.popleft()()

    def _repair(self) -> None:
        self.state.repair()
        self.scheduler.repair()
        self._catch_up()
