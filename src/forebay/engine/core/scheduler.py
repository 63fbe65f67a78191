"""Decides each worker's next job, or when it should wake.

Everything that delays a sink call meets here and nowhere else: `max_wait`, backoff, `Retry-After` and the
shorter backoff of a shutdown. `_pick` asks whether a call may begin now, and `_next_event` says when that
could change. The two must agree, or a worker would spin or oversleep.
"""

from __future__ import annotations

import math

from forebay.engine.core.delivery import Delivery, SinkHistory
from forebay.engine.core.jobs import CloseSink, ForgetStreams, Job, Load, OpenSink, Send, StoreDeadLetters
from forebay.engine.core.lifecycle import RUNNING, STOPPED, SinkState
from forebay.engine.core.pending_batch import PendingBatch, is_kept
from forebay.engine.core.replay import Replay
from forebay.engine.core.state import State
from forebay.model.deadlines import DEADLINES
from forebay.model.options import DEFAULT_RETRY, PATIENT_RETRY
from forebay.waiting import Waiter

MOST_STORED_AT_ONCE = 1000


class Scheduler:
    """Owns the record of who is doing which job, and of what must wait. Every method needs the lock."""

    def __init__(self, state: State, replay: Replay, history: SinkHistory) -> None:
        self.state = state
        self.history = history
        self.running: dict[Waiter, tuple[float, Job]] = {}
        """Each worker that is not idle, with when its job began."""
        self.no_calls_until = -math.inf
        self.no_storing_until = -math.inf
        self._replay = replay
        self._hurry_until = -math.inf
        self._pauses = 0

    def next_job(self, worker: Waiter, now: float) -> Job | float | None:
        """A job, or the seconds to sleep unless woken, or None when there will be no more."""
        state = self.state
        self.forget_worker(worker)
        state.gather()
        if state.phase not in RUNNING and (
            state.phase in STOPPED or not (state.pending or state.backlog.counting)
        ):
            state.wake_worker()
            return None
        job = None if self._pauses else self._pick(now)
        if job is None:
            state.idle_workers[worker] = None
            return math.inf if self._pauses else self._next_event(now) - now
        self.running[worker] = (now, job)
        if state.idle_workers and (state.accumulator.batches or state.failed or len(state.deliveries) > 1):
            state.wake_worker()
        return job

    def forget_worker(self, worker: Waiter) -> Job | None:
        """Note that a worker is neither idle nor running a job. Gives the job that it had."""
        self.state.idle_workers.pop(worker, None)
        return self.running.pop(worker, (0, None))[1]

    def begin_closing_sink(self, worker: Waiter, now: float) -> None:
        if self.state.phase not in STOPPED:
            self.running[worker] = (now, CloseSink())

    def reopen_sink(self) -> None:
        """What its `open` made belongs to a thread or an event loop that is gone."""
        self.state.sink = SinkState.UNOPENED

    def hurry(self, until: float) -> None:
        """Cut backoffs short from now on, since someone waits to shut down."""
        self._hurry_until = max(self._hurry_until, until)
        self.no_storing_until = -math.inf
        for delivery in self.state.deliveries:
            delivery.resume_at = -math.inf
        self.state.wake_worker()

    def hurried(self, moment: float, now: float) -> float:
        return min(moment, now + DEADLINES.longest_backoff) if now < self._hurry_until else moment

    def pause(self, change: int) -> None:
        """Add or remove a reason to start no job."""
        self._pauses += change
        self.state.wake_worker()

    def is_running(self, kind: type[Job]) -> bool:
        return any(isinstance(job, kind) for _, job in self.running.values())

    def take(self, batch: PendingBatch, limit: int) -> PendingBatch:
        counters = self.state.counters
        batch = self.state.accumulator.take(batch, limit)
        batch.trigger = batch.trigger or "flush"
        counters.triggers[batch.trigger] += 1
        counters.histograms.batch_size.observe(len(batch))
        return batch

    def _pick(self, now: float) -> Job | None:
        state = self.state
        may_send = now >= self.no_calls_until and state.sink is not SinkState.OPENING
        delivery = self._due_delivery(now) if may_send else None
        if delivery is None:
            if (job := self._housekeeping(now)) is not None:
                return job
            delivery = self._new_delivery(now) if may_send else None
        if state.sink is SinkState.UNOPENED or (state.sink is SinkState.OPEN_FAILED and delivery is not None):
            state.sink = SinkState.OPENING
            return OpenSink(delivery)
        if delivery is None:
            return None
        batch = delivery.begin(now)
        own = batch.stream == state.stream
        return Send(delivery, batch, min(each.floor for each in state.oldest_batches()) if own else math.inf)

    def _due_delivery(self, now: float) -> Delivery | None:
        for delivery in self.state.deliveries:
            if delivery.called_at is None and delivery.resume_at <= now:
                return delivery
        return None

    def _housekeeping(self, now: float) -> Job | None:
        state, replay = self.state, self._replay
        if state.failed and now >= self.no_storing_until and not self.is_running(StoreDeadLetters):
            if state.options.dead_letters is None:
                return StoreDeadLetters(state.failed[:MOST_STORED_AT_ONCE])
            state.split_failed(1)  # one call to the function a job, so that `close` knows which it has taken
            return StoreDeadLetters(state.failed[:1])
        if state.backlog.count and not self.is_running(Load) and (load := replay.next_load()) is not None:
            return load
        if replay.finished_streams and state.sink is SinkState.OPEN:
            streams, replay.finished_streams = replay.finished_streams, []
            return ForgetStreams(streams)
        return None

    def _new_delivery(self, now: float) -> Delivery | None:
        state, accumulator = self.state, self.state.accumulator
        if len(state.deliveries) >= state.options.concurrency:
            return None
        batch = accumulator.next_ready(now)
        if batch is None and state.producer_blocked and not state.deliveries:
            accumulator.mark_all_ready("size" if state.pending >= state.options.capacity else "bytes")
            batch = accumulator.next_ready(now)
        if batch is None:
            return None
        batch, retry = self.take(batch, self.history.batch_limit), state.options.retry
        if retry is DEFAULT_RETRY and is_kept(batch.tags.get(batch.numbers[0])):
            retry = PATIENT_RETRY
        state.deliveries.append(Delivery(batch, self.history, retry))
        return state.deliveries[-1]

    def _next_event(self, now: float) -> float:
        state, accumulator = self.state, self.state.accumulator
        moments = [delivery.resume_at for delivery in state.deliveries if delivery.called_at is None]
        if len(state.deliveries) < state.options.concurrency and accumulator.batches:
            moments.append(now if accumulator.next_ready(now) is not None else accumulator.next_due())
        soonest = max(min(moments, default=math.inf), self.no_calls_until)
        if state.sink is SinkState.OPENING:
            soonest = math.inf  # the worker that opens it wakes the others
        if state.failed and not self.is_running(StoreDeadLetters):
            soonest = min(soonest, self.no_storing_until)
        return soonest
