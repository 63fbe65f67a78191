"""Makes every batcher write each item before its `put` returns, on the thread or task that put it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, TypeAlias

from forebay.base_batcher import BaseBatcher, all_batchers, on_creation
from forebay.engine.callers import Caller, TaskCaller
from forebay.engine.core.intake.admission import Entry
from forebay.engine.core.pending.lifecycle import SinkState
from forebay.engine.engine import Engine
from forebay.engine.producer import Producer
from forebay.model.batch import Batch, Sink
from forebay.model.callables import is_async
from forebay.model.dead_letter import DeadLetter
from forebay.model.limits import Retry
from forebay.model.parcel import Parcel
from forebay.model.stats import Stats
from forebay.model.traits import AnsweringSink, SinkTraits
from forebay.process.host import ProcessHost
from forebay.waiting import TaskWaiter, Waiter

SinkCall: TypeAlias = Callable[[Sink[Any], Batch[Any]], object]

_POLL = 0.005


@contextmanager
def inline(call: SinkCall = lambda sink, batch: sink(batch)) -> Iterator[list[DeadLetter]]:
    """Give every batcher, also one made meanwhile, a temporary engine. Yields the dead letters so far.

    Nothing is retried or kept on disk, and `close` does nothing. Afterwards each batcher is as it was.

    Args:
        call: Makes each sink call. It may give an awaitable.
    """
    letters: list[DeadLetter] = []
    real_engines: dict[BaseBatcher[Any], Engine] = {}

    def swap(batcher: BaseBatcher[Any]) -> None:
        real_engines[batcher] = batcher._engine_for_pid()
        batcher._swap_engine(_InlineEngine(batcher, call, letters.append))

    on_creation.append(swap)
    try:
        for batcher in list(all_batchers):
            swap(batcher)
        yield letters
    finally:
        on_creation.remove(swap)
        for batcher, engine in real_engines.items():
            batcher._swap_engine(engine)


class _InlineEngine(Engine):
    def __init__(
        self, batcher: BaseBatcher[Any], call: SinkCall, collect: Callable[[DeadLetter], None]
    ) -> None:
        options = replace(
            batcher.options,
            max_wait=0,
            rate=None,
            overflow="block",
            retry=Retry(give_up_after=0),
            hold_refusals=False,
            dead_letters=collect,
            dir=None,
            fsync=False,
            handle_sigterm=False,
        )
        traits = batcher._traits
        sink = SinkTraits(  # the batcher's sink, without its `close`
            (AnsweringSink if traits.answers_callers else partial)(call, traits.sink),
            classify=traits.classify,
            open=None if batcher._state.sink is SinkState.OPEN else traits.open,
        )
        super().__init__(sink, options, ProcessHost(), time.monotonic, Random(0), [])
        self.core.run(self.core.admission.forbid_windows)
        self.producer = _InlineProducer(self.core, self._spool, self._log, self._write_pending)
        self._sink_is_async = is_async(batcher.sink)
        self._tasks: set[asyncio.Task[None]] = set()
        self.start()

    def start(self) -> None:
        self.started = True
        self.pool.work_inline()

    def begin_close(self) -> None:
        pass

    async def close(self, waiter: Waiter, timeout: float | None) -> Stats:
        return await self.flush(waiter, timeout)

    async def _write_pending(self, on_task: bool) -> None:
        if self.producer.cannot_wait():
            return  # the sink has put it, and the put that called the sink goes on to write it
        if not on_task and self._sink_is_async and (loop := asyncio._get_running_loop()) is not None:
            self._tasks.add(task := loop.create_task(self._write_pending(on_task=True)))
            task.add_done_callback(self._tasks.discard)  # a plain call on a loop cannot await the sink
            return
        caller = _InlineTaskCaller() if on_task else Caller(lambda: None)
        try:
            while self.core.state.pending:
                if pause := await self._runner.run_next(caller):
                    await caller.waiter.wait(min(pause, _POLL))
        finally:
            self.core.run(self.core.scheduler.forget_worker, caller.waiter)
            caller.close()


class _InlineTaskCaller(TaskCaller):
    async def call_blocking(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self.call(function, *args)


class _InlineProducer(Producer):
    def __init__(self, core: Any, spool: Any, log: Any, write_pending: Callable[[bool], Any]) -> None:
        super().__init__(core, spool, log)
        self._write_pending = write_pending

    def try_put(self, entry: Entry, urgent: bool = False, then_sync: bool = True) -> bool:
        return False

    async def put(
        self, item: Any, entry: Entry, waiter: Waiter | None, seconds: float, urgent: bool = False
    ) -> None:
        await super().put(item, entry, waiter, seconds, urgent)
        await self._write_pending(isinstance(waiter, TaskWaiter))

    async def put_parcel(self, parcel: Parcel[Any], waiter: Waiter | None, seconds: float) -> None:
        await super().put_parcel(parcel, waiter, seconds)
        await self._write_pending(isinstance(waiter, TaskWaiter))
