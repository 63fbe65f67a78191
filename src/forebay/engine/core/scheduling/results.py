"""Records what came of each job: counts the items, frees their room, and schedules what must be retried."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from forebay.engine.core.pending.lifecycle import STOPPED, SinkState
from forebay.engine.core.pending.state import State, resolve_receipts
from forebay.engine.core.pending_batch import FailedItems, PendingBatch
from forebay.engine.core.scheduling.jobs import OpenSink, Send
from forebay.engine.core.scheduling.replay import Replay
from forebay.engine.core.scheduling.scheduler import Scheduler
from forebay.engine.core.sending.delivery import Call
from forebay.engine.core.sending.failure import Answer, Failure
from forebay.engine.core.sending.retry import SEVERAL_KEYS
from forebay.engine.core.sending.suspects import LONGEST_SUSPECT_DELAY, PROBE_SHARE, SHORTEST_CALL
from forebay.model.deadlines import DEADLINES
from forebay.model.limits import RateReply
from forebay.waiting import Waiter


class Report(NamedTuple):
    """What the worker should do, without the lock, after a sink call."""

    unreported: list[PendingBatch]
    retry_cause: Failure | None = None
    """To be logged."""
    recovered: bool = False


class ResultRecorder:
    """Owns the times of the last success and failure. Every method needs the lock.

    Methods give the settled batches that hold parcels. The caller tells those parcels without the lock, and
    then calls `parcels_notified`.
    """

    def __init__(self, state: State, scheduler: Scheduler, replay: Replay) -> None:
        self.state = state
        self.unreported: list[PendingBatch] = []
        """Settled batches whose parcels have not been told yet. `flush` waits for them too."""
        self.failing_since: float | None = None
        self.last_success = self.last_isolated = -math.inf
        self.retry_after_ends = -math.inf
        """The end of the last `Retry-After` that `close` would wait for."""
        self._scheduler = scheduler
        self._replay = replay
        self._store_failures = 0

    def opened(self, failure: Failure | None, now: float) -> None:
        self.state.note_opened(worked=failure is None)
        self._before_call("open", failure, now)

    def rate_answered(self, reply: RateReply | None, failure: Failure | None, now: float) -> None:
        assert self._scheduler.shared_rate is not None
        self._scheduler.shared_rate.answered(reply, now)
        self._before_call("rate", failure, now)

    def sent(self, call: Call, answer: Answer, now: float) -> Report:
        state = self.state
        if state.phase in STOPPED or call.began_at is None:
            return Report([])  # the call was abandoned, and its items have been accounted for
        state.counters.histograms.write_seconds.observe(now - call.began_at)
        if failure := answer.failure or (answer.failures and next(iter(answer.failures.values()))):
            state.note_error(failure)
        if call.usage is not None and self._scheduler.rate is not None:
            self._scheduler.rate.end(call.usage, now)
        self._adapt_concurrency(call, answer, now)
        return self._record(call, answer, now)

    def stored(self, count: int, failure: Failure | None, now: float) -> list[PendingBatch]:
        state, scheduler = self.state, self._scheduler
        if state.phase in STOPPED:
            return []
        if failure is None:
            self._store_failures = 0
            if state.note_working("dead letters"):
                self.failing_since = None
        else:
            self._store_failures += 1
            scheduler.no_storing_until = now + scheduler.backoff.delay(self._store_failures, now)
            state.note_error(failure, "dead letters")
            self._note_failing(now)
        settled = self.settle_dead(count)
        self._reject_unstored(state.failed)
        return settled

    def settle_dead(self, count: int) -> list[PendingBatch]:
        """The first `count` failed items are stored as dead letters."""
        state, pins, settled = self.state, self._replay.pins, []
        state.gather()
        while count:
            batch = state.settle_dead(count)
            count -= len(batch)
            if batch.maybe_written:
                for stream, number in batch.identities():
                    pins[stream] = min(number, pins.get(stream, number))
            settled.append(batch)
        return self._with_parcels(settled)

    def parcels_notified(self, batches: Sequence[PendingBatch]) -> None:
        told = set(batches)
        self.unreported = [batch for batch in self.unreported if batch not in told]
        self.state.wake_watchers()

    def worker_stopped(self, worker: Waiter, failure: Failure, now: float) -> None:
        """Take back the job of a worker that will never finish it."""
        job = self._scheduler.forget_worker(worker)
        if isinstance(job, OpenSink) and self.state.sink is SinkState.OPENING:
            self.state.note_opened(worked=False)
        elif isinstance(job, Send):
            self.sent(job.call, Answer(failure), now)

    def _before_call(self, step: str, failure: Failure | None, now: float) -> None:
        """Record a step that must work before a sink call. If it failed, so has the call that waited."""
        state = self.state
        state.note_working(step)
        if failure and state.phase not in STOPPED:
            state.note_error(failure, step, "broken" if failure.kind == "broken" else "retrying")
            if (call := self._scheduler.take_chosen_call()) is not None:
                self._record(call, Answer(failure), now)

    def _adapt_concurrency(self, call: Call, answer: Answer, now: float) -> None:
        concurrency = self._scheduler.concurrency
        if answer.failure is None and not answer.failures:
            concurrency.succeeded(call, now)
            return
        failures = [answer.failure] if answer.failure else (answer.failures or {}).values()
        if failure := next((each for each in failures if each.pushes_back), None):
            concurrency.pushed_back(call, failure, now)
        elif answer.failure is None and len(failures) < len(call.batch):
            concurrency.succeeded(call, now)

    def _record(self, call: Call, answer: Answer, now: float) -> Report:
        state, scheduler, lane = self.state, self._scheduler, self.state.lane_of(call)
        state.gather()
        seconds = 0 if call.began_at is None else now - call.began_at
        outcome = lane.record(call, answer, now, scheduler.situation)
        call.began_at = None
        for each in outcome.failed:
            # The process that a recovered item came from may have committed it just before it died.
            each.batch.maybe_written |= each.cause != "bad_item" and each.batch.stream != state.stream
        if scheduler.callers is None:
            if outcome.failed:
                state.failed.extend(outcome.failed)
                self._reject_unstored(outcome.failed)
        else:
            scheduler.callers.raise_to_callers(outcome.failed)
            if outcome.written and call.success_before:  # the first calls are not usual
                scheduler.callers.call_succeeded(seconds, len(call.batch))
        written = []
        for batch, results in outcome.written:
            state.settle_written(batch, results)
            written.append(batch)
        if outcome.written and state.options.keyed:
            scheduler.backoff.key_succeeded()
            state.failing_keys.note_written(lane.key, now)
        if (retry_cause := outcome.retry_cause) is not None:
            self._hold_back(call, retry_cause, seconds, now)
        scheduler.reschedule(lane)

        failing = bool(state.failing_lanes)
        if outcome.written or any(each.cause == "bad_item" for each in outcome.failed):
            self.failing_since, self.last_success = None, now
        if failing or (retry_cause is not None and state.accumulator.batches):
            self._note_failing(now)
        elif retry_cause is not None:
            self.failing_since = None
        if lane.is_searching(answer.failure, scheduler.situation):
            self.last_isolated = now
        unreported = self._with_parcels(written)
        return Report(unreported, retry_cause, recovered=bool(outcome.written) and not failing)

    def _hold_back(self, call: Call, retry_cause: Failure, seconds: float, now: float) -> None:
        """Apply a failure to the calls of other batches."""
        options, scheduler = self.state.options, self._scheduler
        limit = options.retry.give_up_after
        until = now + (retry_cause.retry_after if limit is None else min(retry_cause.retry_after, limit))
        if options.key is not None:
            self.state.lane_of(call).retry_after = until if retry_cause.retry_after else -math.inf
        else:
            scheduler.retry_after = max(scheduler.retry_after, until)
        if 0 < retry_cause.retry_after <= DEADLINES.retry_after:
            self.retry_after_ends = max(self.retry_after_ends, until)
        if options.keyed:
            longest = math.inf
            if not retry_cause.is_outage:  # the next keys are probes, and wait only to earn their time
                longest = SEVERAL_KEYS * max(seconds, SHORTEST_CALL) / PROBE_SHARE
            if call.is_test and (retry_cause.server_error or not retry_cause.is_outage):
                longest = min(longest, LONGEST_SUSPECT_DELAY)
            scheduler.backoff.key_failed(call.batch.key, now, longest)

    def _reject_unstored(self, failed: Sequence[FailedItems]) -> None:
        """While dead letters cannot be stored, tell callers at once that their items will not be written."""
        for batch, cause, _, error in failed if self._store_failures else ():
            outcome = f"was set aside ({cause}), and is held until its dead letter can be stored"
            resolve_receipts(batch, outcome, [error] * len(batch))

    def _with_parcels(self, settled: list[PendingBatch]) -> list[PendingBatch]:
        batches = list(filter(PendingBatch.parcels, settled))
        self.unreported += batches
        return batches

    def _note_failing(self, now: float) -> None:
        if self.failing_since is None:
            self.failing_since = now
