"""A batcher for users' own tests: the real engine, with no thread and a clock that the test moves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import TypeVar, Unpack

from forebay.batcher import Batcher
from forebay.engine.engine import Engine
from forebay.engine.pool import InlineWaiter, WorkerPool
from forebay.model.batch import Sink
from forebay.model.checks import check_seconds
from forebay.model.dead_letter import DeadLetter
from forebay.model.limits import Rate
from forebay.model.options import OptionArguments
from forebay.process.host import ProcessHost
from forebay.waiting import FOREVER, Waiter, run_blocking

T = TypeVar("T")


class ManualBatcher(Batcher[T]):
    """The sink is called only inside `advance`, or inside a call that would wait, and on the caller's thread.

    A call that would wait, such as `flush`, `write`, `close` or a put on a full batcher, moves the clock
    instead of sleeping. Backoff is jittered from a fixed seed. A shared rate is counted here alone, since
    other processes do not follow this clock.

    Attributes:
        now: The clock, in seconds from 0.
        dead_letters: The dead letters so far, unless the `dead_letters` option sends them elsewhere.
    """

    def __init__(self, sink: Sink[T], **options: Unpack[OptionArguments]) -> None:
        if options.get("dir") is not None:
            raise ValueError("dir needs threads, and a ManualBatcher has none; use Batcher to test with dir")
        self._time = _Clock()
        self.dead_letters: list[DeadLetter] = []
        options["handle_sigterm"] = False
        if isinstance(rate := options.get("rate"), Rate):
            options["rate"] = replace(rate, shared=None)
        options["dead_letters"] = options.get("dead_letters") or self.dead_letters.append
        super().__init__(sink, **options)

    @property
    def now(self) -> float:
        return self._time.now

    def advance(self, seconds: float = 0) -> None:
        """Move the clock on, doing everything that falls due on the way, each at its moment."""
        check_seconds("seconds", seconds)
        pool, end = self._started_engine().pool, self.now + seconds
        while (pause := run_blocking(pool.run_inline())) is not None and self.now + pause <= end:
            self._time.sleep(pause)
        self._time.now = max(end, self.now)

    def _make_engine(self, parent: Engine | None) -> Engine:
        return _ManualEngine(
            self._traits, self.options, ProcessHost(), self._time, Random(0), self._listeners
        )


class _Clock:
    now = 0.0

    def __call__(self) -> float:
        return self.now

    def sleep(self, seconds: float) -> None:
        if seconds == FOREVER:
            raise RuntimeError("this call would wait for ever; give it a timeout")
        self.now += seconds


class _ManualEngine(Engine):
    def start(self) -> None:
        self.started = True
        self.pool.work_inline()

    def new_waiter(self) -> Waiter:
        assert isinstance(self.core.clock, _Clock)
        return _ClockWaiter(self.pool, self.core.clock.sleep)


class _ClockWaiter(InlineWaiter):
    def __init__(self, pool: WorkerPool, sleep: Callable[[float], None]) -> None:
        super().__init__(pool)
        self._sleep = sleep

    def block(self, seconds: float) -> None:
        self._sleep(seconds)
