"""How each job is done. The same code runs on a thread and as a task.

A worker takes a job under the lock, does it without the lock, and reports the result under the lock. Whatever
a sink or callback raises is a result: only a cancellation or a signal stops a worker.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from forebay.engine.callers import Caller, current_job
from forebay.engine.classify import classify, read_answers, read_error, read_return_value
from forebay.engine.core import figures
from forebay.engine.core.pending.lifecycle import CLOSED, DRAINING, SAVING, SinkState
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.scheduling.jobs import (
    AskRate,
    ForgetStreams,
    Load,
    LookForPeers,
    OpenSink,
    Send,
    StoreDeadLetters,
)
from forebay.engine.core.sending.delivery import Call
from forebay.engine.core.sending.failure import Answer, Failure
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.engine.durability.replayer import Replayer
from forebay.engine.durability.spool_manager import SpoolManager
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import SINK, RateLimitedLog
from forebay.engine.measure import partition_values
from forebay.engine.stall_watch import StallWatch
from forebay.errors import SinkError, Unavailable
from forebay.model.batch import Batch
from forebay.model.callables import is_async
from forebay.model.options import Options
from forebay.redaction import public_text
from forebay.storage.rate import shared_count

PAUSE_AFTER_ERROR = 1.0
WORKER_STOPPED = classify(Unavailable("the worker was stopped during the call", maybe_written=True))


def tell_parcels(batches: Iterable[PendingBatch], log: RateLimitedLog) -> None:
    for batch in batches:
        for parcel, positions in batch.parcels():
            try:
                if parcel.on_settled is not None:
                    parcel.on_settled(list(positions))
            except Exception as error:
                log.write(logging.ERROR, "a parcel's on_settled raised %s", public_text(error))


def with_partition_values(answer: Answer, options: Options, call: Call) -> Answer:
    """The core must know whether a probe has a suspect's value, and cannot call `partition_by` itself."""
    is_needed = (answer.failure or answer.failures or call.is_test) and not call.batch.partition_values
    if is_needed and options.partition_by and options.key is None:
        return answer._replace(partition_values=frozenset(partition_values(options, call.batch.items)))
    return answer


class JobRunner:
    """Owns the sink. All workers share one runner, each with its own `Caller`. Call it without the lock."""

    def __init__(
        self,
        core: LockedCore,
        spool: SpoolManager,
        dead_letters: DeadLetterWriter,
        log: RateLimitedLog,
        stalls: StallWatch,
    ) -> None:
        self._sink = core.sink
        self._core = core
        self._spool = spool
        self._dead_letters = dead_letters
        self._log = log
        self._stalls = stalls
        self._call_sink = self._with_timeout(core.sink.sink)
        self._shared_count = shared_count(core.options.rate)
        self._read_results = read_answers if core.sink.answers_callers else read_return_value
        self._classifiers = (core.options.classify, core.sink.classify)

    async def run_next(self, caller: Caller) -> float | None:
        """Do one job and give 0, or give the seconds to sleep, or None when there is no more to do."""
        core = self._core
        job = core.run_now(core.scheduler.next_job, caller.waiter)
        if job is None or isinstance(job, (int, float)):
            return job if job is None else max(job, 0)
        marker = current_job.begin(core)
        try:
            match job:
                case Send():
                    await self._send(job, caller)
                case AskRate():
                    await self._ask_rate(job, caller)
                case OpenSink():
                    await self._open(caller)
                case StoreDeadLetters():
                    await self._store(job, caller)
                case Load():
                    core.run_now(core.replay.loaded, job, await self._replayer.load(job, caller))
                    await self._spool.settle_already_dead(job, caller)
                case LookForPeers():
                    await self._replayer.look_for_peers(job, caller)
                case ForgetStreams():
                    await self._forget(job.streams, caller)
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                raise  # the worker's loop has closed, and the garbage collector is ending the task
            core.run_now(core.results.worker_stopped, caller.waiter, WORKER_STOPPED)
            if caller.must_stop(error):
                raise
            core.run(core.state.note_error, failure := replace(classify(error), kind="broken"))
            self._log.failing("the worker", failure, core.state.held)
            await caller.waiter.wait(PAUSE_AFTER_ERROR)
        finally:
            marker.clear()
        return 0

    async def close_sink(self, caller: Caller) -> None:
        """What the last worker does. After an abandoned call, that is when the call returns."""
        core, state = self._core, self._core.state
        core.run_now(core.scheduler.begin_closing_sink, caller.waiter)
        marker = current_job.begin(core)
        try:
            gone = [state.stream] if state.phase in (DRAINING, CLOSED) else []
            if self._spool.spool is not None and state.phase is not SAVING:
                gone = await caller.call_blocking(self._spool.close)
            if state.sink is SinkState.OPEN:
                if state.counters.written:
                    await self._forget([*core.replay.finished_streams, *gone], caller)
                await self._call_hook("close", self._sink.close, caller)
            if self._shared_count is not None:
                self._shared_count.close()
        finally:
            marker.clear()

    async def store_dead_letters(
        self, failed: list[FailedItems], caller: Caller
    ) -> tuple[int, Failure | None]:
        """Store them, and mark in the spool those that are stored."""
        count, failure = await self._dead_letters.write(failed, caller)
        stored, left = [], count
        for each in failed:
            stored.append(each.batch.part(slice(max(left, 0))))
            left -= len(each.batch)
        await self._spool.settle(stored, caller)
        return count, failure

    def tell_parcels(self, batches: list[PendingBatch]) -> None:
        if batches:
            try:
                tell_parcels(batches, self._log)
            finally:
                self._core.run(self._core.results.parcels_notified, batches)

    @property
    def _replayer(self) -> Replayer:
        assert self._spool.replayer is not None
        return self._spool.replayer

    def _with_timeout(self, function: Callable[..., object]) -> Callable[..., object]:
        seconds = self._core.options.call_timeout
        if seconds is None or not is_async(function):
            return function
        return partial(_call_with_timeout, function, seconds)

    async def _forget(self, streams: list[str], caller: Caller) -> None:
        if streams := [stream for stream in streams if stream not in self._core.replay.pins]:
            await self._call_hook("forget", self._sink.forget, caller, streams)

    async def _call_hook(
        self, name: str, hook: Callable[..., object] | None, caller: Caller, *args: object
    ) -> None:
        """Call a method that the sink may have. Its failure loses nothing, and is only logged."""
        try:
            if hook is not None:
                await caller.call(hook, *args)
        except BaseException as error:
            if caller.must_stop(error):
                raise
            self._core.run(self._core.state.note_error, failure := classify(error))
            self._log.write(logging.ERROR, "the sink's %s() raised %s", name, failure.summary)

    async def _open(self, caller: Caller) -> None:
        core, failure = self._core, None
        assert self._sink.open is not None
        self._stalls.begin_call(caller)
        try:
            await caller.call(self._with_timeout(self._sink.open))
        except BaseException as error:
            if caller.must_stop(error):
                raise
            failure = classify(error, self._classifiers)
            if failure.kind != "unavailable":
                failure = replace(failure, kind="broken")  # no item has been sent, so none is at fault
            # Nor can an item have drawn a 5xx, or have been written.
            failure = replace(failure, server_error=False, maybe_written=False, reply_lost=False)
            self._log.failing(SINK, failure, core.state.held)
        core.run_now(core.results.opened, failure)

    async def _ask_rate(self, job: AskRate, caller: Caller) -> None:
        assert self._shared_count is not None
        core = self._core
        try:
            reply = await caller.call_blocking(self._shared_count.take, job.request)
        except SinkError as error:
            core.run_now(core.results.rate_answered, None, failure := classify(error))
            self._log.failing("the shared rate", failure, core.state.held)
        else:
            core.run_now(core.results.rate_answered, reply, None)
            self._log.recovered("the shared rate")

    async def _send(self, job: Send, caller: Caller) -> None:
        core, options, batch = self._core, self._core.options, job.call.batch
        floors = self._floors(batch, job.floor)
        key = None if options.key is None else batch.key
        note = None if options.dir is None else await self._replayer.note_call(batch, caller)
        self._stalls.begin_call(caller)
        answer = await self._answer_to(batch.for_sink(key, floors), caller)
        if note is not None:
            await self._replayer.clear_note(batch, note, caller)
        if answer.failure is None and options.dir is not None:
            failures = answer.failures or {}
            written = batch.part([i for i in range(len(batch)) if i not in failures]) if failures else batch
            await self._spool.settle([written], caller)
        answer = with_partition_values(answer, options, job.call)
        unreported, retry_cause, recovered = core.run_now(core.results.sent, job.call, answer)
        self.tell_parcels(unreported)
        if retry_cause is not None and figures.is_refusing(core.scheduler):
            self._log.refusing(retry_cause, core.state.pending)
        elif retry_cause is not None:
            self._log.failing(SINK, retry_cause, core.state.pending)
        elif recovered:
            self._log.recovered(SINK)
        if core.state.accumulator.isolated:
            self._log.holding(partial(core.run_now, figures.hold, core.scheduler))
        else:
            self._log.holding_nothing()
        if early := core.scheduler.searches.out_of_order:
            self._log.out_of_order(early)

    async def _answer_to(self, items: Batch[Any], caller: Caller) -> Answer:
        """No local may hold the answer. An error's traceback holds this frame, and that cycle would keep the
        failed call's memory, such as a model's tensors, while the batch's halves are tried."""
        count = len(items)
        try:
            return self._read_results(await caller.call(self._call_sink, items), count, self._classifiers)
        except BaseException as error:
            if caller.must_stop(error):
                raise
            return read_error(error, self._sink, count, self._classifiers)

    def _floors(self, batch: PendingBatch, floor: float) -> dict[str, int]:
        floors = {batch.stream: int(min(floor, self._spool.floor(batch.stream)))}
        for parcel, _ in batch.parcels():
            if parcel.stream is not None and parcel.floor is not None:
                floors[parcel.stream] = parcel.floor
        if pins := self._core.replay.pins:
            return {stream: min(floor, pins.get(stream, floor)) for stream, floor in floors.items()}
        return floors

    async def _store(self, job: StoreDeadLetters, caller: Caller) -> None:
        core = self._core
        count, failure = await self.store_dead_letters(job.failed, caller)
        self._log.dead(core.state.counters.dead + count, self._dead_letters.where if count else "")
        self.tell_parcels(core.run_now(core.results.stored, count, failure))
        if failure is None:
            self._log.recovered("the dead-letter store")
        elif caller.must_stop(failure.error):
            raise failure.error
        else:
            self._log.failing("the dead-letter store", failure, core.state.held)


async def _call_with_timeout(function: Any, seconds: float, *args: object) -> object:
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await function(*args)
    except Exception:  # a client may turn the cancellation into an error of its own
        if not timeout.expired():
            raise
    failure = Unavailable(f"the call was cancelled after call_timeout={seconds:g} s", maybe_written=True)
    failure.timed_out = True
    raise failure
