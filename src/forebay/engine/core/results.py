"""Records what came of each job: counts the items, frees their room, and schedules what must be retried."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from forebay.engine.core.delivery import Delivery, Outcome
from forebay.engine.core.failure import Failure
from forebay.engine.core.jobs import OpenSink, Send
from forebay.engine.core.lifecycle import STOPPED, SinkState
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.replay import Replay
from forebay.engine.core.scheduler import Scheduler
from forebay.engine.core.state import State
from forebay.waiting import Waiter


class ResultRecorder:
    """Owns the times of the last success and failure. Every method needs the lock.

    Methods give the settled batches that hold parcels. The caller tells those parcels without the lock, and
    then calls `parcels_told`.
    """

    def __init__(self, state: State, scheduler: Scheduler, replay: Replay) -> None:
        self.state = state
        self.untold: list[PendingBatch] = []
        """Settled batches whose parcels have not been told yet. `flush` waits for them too."""
        self.failing_since: float | None = None
        self.last_success = -math.inf
        self._scheduler = scheduler
        self._replay = replay
        self._store_failures = 0

    def opened(self, job: OpenSink, failure: Failure | None, now: float) -> None:
        state = self.state
        state.sink = SinkState.OPEN_FAILED if failure else SinkState.OPEN
        state.note_working("open")
        if failure and state.phase not in STOPPED:
            state.note_error(failure, "open", "broken" if failure.kind == "broken" else "retrying")
            if (delivery := job.delivery) is not None:
                self._record(delivery, lambda now: delivery.failed(failure, now), now)

    def sent(
        self, delivery: Delivery, conclude: Callable[[float], Outcome], failure: Failure | None, now: float
    ) -> list[PendingBatch]:
        state = self.state
        if state.phase in STOPPED or delivery.called_at is None:
            return []  # it was abandoned, and its items have been accounted for
        state.counters.histograms.write_seconds.observe(now - delivery.called_at)
        if failure is not None:
            state.note_error(failure)
        return self._record(delivery, conclude, now)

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
            delay = scheduler.history.delay(self._store_failures)
            scheduler.no_storing_until = scheduler.hurried(now + delay, now)
            state.note_error(failure, "dead letters")
            self._note_failing(now)
        return self.settle_dead(count)

    def settle_dead(self, count: int) -> list[PendingBatch]:
        """The first `count` failed items are stored as dead letters."""
        state, pins, settled = self.state, self._replay.pins, []
        state.gather()
        while count:
            state.split_failed(count)
            batch, cause, _, error = state.failed.pop(0)
            count -= len(batch)
            if batch.maybe_written:
                for stream, number in batch.identities():
                    pins[stream] = min(number, pins.get(stream, number))
            state.counters.dead += len(batch)
            state.release(batch, f"became a dead letter ({cause})", [error] * len(batch))
            settled.append(batch)
        return self._with_parcels(settled)

    def parcels_told(self, batches: Sequence[PendingBatch]) -> None:
        told = set(batches)
        self.untold = [batch for batch in self.untold if batch not in told]
        self.state.wake_watchers()

    def worker_stopped(self, worker: Waiter, failure: Failure, now: float) -> None:
        """Take back the job of a worker that will never finish it."""
        job = self._scheduler.forget_worker(worker)
        if isinstance(job, OpenSink) and self.state.sink is SinkState.OPENING:
            self.state.sink = SinkState.OPEN_FAILED
        elif isinstance(job, Send) and job.delivery in self.state.deliveries:
            self.sent(job.delivery, lambda now: job.delivery.failed(failure, now), failure, now)

    def _record(
        self, delivery: Delivery, conclude: Callable[[float], Outcome], now: float
    ) -> list[PendingBatch]:
        state, scheduler = self.state, self._scheduler
        state.gather()
        setbacks = delivery.setbacks
        outcome = conclude(now)
        if delivery.wants_probe:
            if (
                not delivery.only_guesses
                and (probe := state.accumulator.next_probe(delivery.keys)) is not None
            ):
                delivery.borrow(scheduler.take(probe, 1))
            else:
                outcome.failed += delivery.rest(now).failed
        for each in outcome.failed:
            # The process that a recovered item came from may have committed it just before it died.
            each.batch.maybe_written |= each.cause == "gave_up" and each.batch.stream != state.stream
        state.failed += outcome.failed
        if not delivery.batches:
            state.deliveries.remove(delivery)
            for key in delivery.keys:
                state.accumulator.release(key)
        for batch, results in outcome.written:
            state.counters.written += len(batch)
            state.release(batch, "written", results)
        if outcome.written or any(each.cause == "bad_item" for each in outcome.failed):
            self.failing_since, self.last_success = None, now
        if delivery.setbacks > setbacks and delivery.failure is not None:
            if delivery.batches or state.accumulator.batches:
                self._note_failing(now)
            else:
                self.failing_since = None
            delivery.resume_at = scheduler.hurried(delivery.resume_at, now)
            pause = min(delivery.failure.retry_after, state.options.retry.give_up_after or math.inf)
            scheduler.no_calls_until = max(scheduler.no_calls_until, now + pause)
        return self._with_parcels([batch for batch, _ in outcome.written])

    def _with_parcels(self, settled: list[PendingBatch]) -> list[PendingBatch]:
        batches = [batch for batch in settled if batch.parcels()]
        self.untold += batches
        return batches

    def _note_failing(self, now: float) -> None:
        if self.failing_since is None:
            self.failing_since = now
