"""Decides each worker's next job, or when it should wake.

Everything that delays a sink call meets here and nowhere else: `max_wait`, backoff, `Retry-After`, the
rate and the limit on concurrency. `_pick` asks whether a call may begin now, and `_next_event` says when that
could change. The two must agree, or a worker would spin or oversleep.

A call is either for a lane that is already in flight (a retry, a part of a split batch, or a suspect), or for
a new batch. Lanes wait in a heap, by when they are due, so that thousands of failing keys cost little.
"""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_right
from collections.abc import Hashable

from forebay.engine.core.pending.fast_path import MEASURED_WINDOW_SECONDS, MeasuredWindow
from forebay.engine.core.pending.lifecycle import RUNNING, STOPPED, SinkState
from forebay.engine.core.pending.state import State
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.scheduling.jobs import (
    AskRate,
    CloseSink,
    ForgetStreams,
    Job,
    Load,
    LookForPeers,
    OpenSink,
    Send,
    StoreDeadLetters,
)
from forebay.engine.core.scheduling.replay import Replay
from forebay.engine.core.scheduling.waiting_callers import WaitingCallers
from forebay.engine.core.sending.concurrency import ConcurrencyLimit
from forebay.engine.core.sending.delivery import AT_ONCE, Call, SinkHistory
from forebay.engine.core.sending.lane import Lane
from forebay.engine.core.sending.rate import SharedRate, rate_counter
from forebay.engine.core.sending.retry import Backoff
from forebay.engine.core.sending.suspects import SharedBySearches, Situation
from forebay.waiting import Waiter

MOST_STORED_AT_ONCE = 1000


class Scheduler:
    """Owns the record of who is doing which job, and of what must wait. Every method needs the lock."""

    def __init__(self, state: State, replay: Replay, history: SinkHistory, backoff: Backoff) -> None:
        self.state = state
        self.history = history
        self.searches = SharedBySearches(history)
        self.backoff = backoff
        self.rate = rate_counter(state.options.rate)
        self.shared_rate = self.rate if isinstance(self.rate, SharedRate) else None
        self.concurrency = ConcurrencyLimit(state.options)
        self.callers = WaitingCallers(state) if history.sink.answers_callers else None
        self.running: dict[Waiter, tuple[float, Job]] = {}
        """Each worker that is not idle, with when its job began."""
        self.retry_after = self.no_storing_until = -math.inf
        self._sending: dict[Waiter, Call] = {}
        """The workers in `running` whose job is a sink call."""
        self._replay = replay
        self._keyed = state.options.keyed
        self._pauses = 0
        self._now = -math.inf
        self._heap: list[tuple[float, int, Lane]] = []
        self._entries: dict[Lane, int] = {}
        """The entry of each lane in the heap that counts. Older ones are skipped."""
        self._entry_numbers = itertools.count()
        self._chosen: Call | None = None
        """A call that waits only for the rate, or for the sink to open. Nothing may pass it."""
        self._new_work_first = False
        self._floor, self._sends_until_floor = 0, 0

    def next_job(self, worker: Waiter, now: float) -> Job | float | None:
        """A job, or the seconds to sleep unless woken, or None when there will be no more."""
        state = self.state
        self._now = now
        self.forget_worker(worker)
        windows_in_use = type(state.window) is MeasuredWindow
        state.gather()
        if state.phase not in RUNNING and (
            state.phase in STOPPED or not (state.pending or state.backlog.counting)
        ):
            state.wake_worker()
            return None
        dropped = state.counters.dropped
        job = None if self._pauses else self._pick(now)
        if job is None:
            if self.callers and self.backoff.is_hurried(now):
                for lane in self.callers.drop_abandoned(now):
                    self.reschedule(lane)
            if state.counters.dropped > dropped:
                return 0  # what was dropped may have been all that a drain waited for
            state.idle_workers[worker] = None
            if windows_in_use:  # another window is due soon, and waking a worker for each would cost more
                state.window_polled_until = now + MEASURED_WINDOW_SECONDS
                return (
                    MEASURED_WINDOW_SECONDS
                    if self._pauses
                    else min(self._next_event(now) - now, MEASURED_WINDOW_SECONDS)
                )
            return math.inf if self._pauses else self._next_event(now) - now
        self.running[worker] = (now, job)
        if isinstance(job, Send):
            self._sending[worker] = job.call
            self.concurrency.call_began(job.call, len(self._sending))
        if state.idle_workers and (
            state.accumulator.batches or state.failed or self._entries or self._chosen
        ):
            state.wake_worker()
        return job

    def forget_worker(self, worker: Waiter) -> Job | None:
        """Note that a worker is neither idle nor running a job. Gives the job that it had."""
        self.state.idle_workers.pop(worker, None)
        self.state.window_polled_until = -math.inf
        self._sending.pop(worker, None)
        return self.running.pop(worker, (0, None))[1]

    def begin_closing_sink(self, worker: Waiter, now: float) -> None:
        if self.state.phase not in STOPPED:
            self.running[worker] = (now, CloseSink())

    def reopen_sink(self) -> None:
        """What its `open` made belongs to a thread or an event loop that is gone."""
        self.state.sink = SinkState.UNOPENED

    def take_chosen_call(self) -> Call | None:
        call, self._chosen = self._chosen, None
        return call

    def hurry(self, until: float) -> None:
        """Cut backoffs short from now on, since someone waits to shut down."""
        self.backoff.hurry(until)
        self.no_storing_until = -math.inf
        for lane in self.state.lanes.values():
            lane.retry_now()
        self.reschedule_all()

    def pause(self, change: int) -> None:
        """Add or remove a reason to start no job."""
        self._pauses += change
        self.state.wake_worker()

    def is_running(self, kind: type[Job]) -> bool:
        return any(isinstance(job, kind) for _, job in self.running.values())

    def last_active(self, now: float) -> float:
        """A time that stops advancing if a job hangs, or if no worker comes for a job that is due."""
        if self.running:
            return min(began for began, _ in self.running.values())
        return now if now < self._next_event(now) < math.inf else self._now

    def calls_running(self) -> list[Call]:
        return [
            job.call
            for _, job in self.running.values()
            if isinstance(job, Send) and job.call.began_at is not None
        ]

    def situation(self, lane: Lane) -> Situation:
        state = self.state
        has_probe = lane.source_of_probes() is not None or state.accumulator.first_of(lane.key) is not None
        no_room = state.held >= state.options.capacity or state.out_of_room or bool(state.backlog.count)
        may_load = bool(state.backlog.count) and self._replay.next_load() is not None
        is_full = no_room and not (may_load or state.accumulator.batches)
        is_full |= bool(state.waiting_sources) or state.failing_keys.has_no_room(lane.key, 0, self._now)
        is_awaited = bool(state.watchers or state.waiting_sources) or state.phase not in RUNNING
        return Situation(has_probe, is_awaited and not may_load, is_full and not has_probe)

    def reschedule(self, lane: Lane) -> None:
        """Note when `lane` is next due, after anything about it has changed."""
        state = self.state
        self._entries.pop(lane, None)
        if self._keyed or lane.search or state.accumulator.isolated:
            state.accumulator.set_in_flight(lane.key, bool(lane.deliveries), isolated=bool(lane.search))
        if not (lane.deliveries or lane.search):
            state.set_failing(lane, False)
            del state.lanes[lane.key]
            return
        state.set_failing(lane, any(lane.failures()))
        due = lane.plan(self.situation).at
        if not lane.probe_is_next:
            due = max(due, self._now)  # so that lanes which are due take turns
        if due < math.inf:
            self._entries[lane] = number = next(self._entry_numbers)
            heapq.heappush(self._heap, (max(due, lane.retry_after), number, lane))

    def reschedule_all(self) -> None:
        self._heap.clear()
        for lane in list(self.state.lanes.values()):
            self.reschedule(lane)
        self.state.wake_worker()

    def repair(self) -> None:
        """After an interrupt, free what was chosen for a call that no worker has."""
        calls = [call for call in (*self.calls_running(), self._chosen) if call is not None]
        for lane in self.state.lanes.values():
            lane.keep_only(calls)
        self.reschedule_all()

    def rate_allows_at(self) -> float:
        """When the rate allows the call that is next in line."""
        if self.rate is None:
            return -math.inf
        if self._chosen is not None:
            return self.rate.allowed_at(len(self._chosen.batch), sum(self._chosen.batch.sizes))
        batch = self.state.accumulator.first_ready()
        return self.rate.allowed_at(1, sum(batch.sizes[:1]) if batch else 0)

    def _pick(self, now: float) -> Job | None:
        state, accumulator = self.state, self.state.accumulator
        if state.sink is SinkState.UNOPENED:
            state.sink = SinkState.OPENING
            return OpenSink()
        while accumulator.changed_keys:
            if (lane := state.lanes.get(accumulator.changed_keys.pop())) is not None:
                self.reschedule(lane)
        if state.producer_blocked and self._sink_is_free() and accumulator.next_ready(now) is None:
            accumulator.mark_all_ready("size" if state.pending >= state.options.capacity else "bytes")
        # A permit is for the call that asked for it, and soon lapses, so that call goes first.
        has_permit = self.shared_rate is not None and self.shared_rate.has_permit(now)
        if has_permit and (job := self._send_chosen(now) or self._send_new(now)):
            return job
        # With many lanes or suspects, retries alone could keep every worker busy. So new work takes turns.
        self._new_work_first = not self._new_work_first and (self._keyed or bool(accumulator.isolated))
        if self._new_work_first and not self._probe_is_next():
            return self._housekeeping(now) or self._send_new(now) or self._send_due(now)
        return self._send_due(now) or self._housekeeping(now) or self._send_new(now)

    def _housekeeping(self, now: float) -> Job | None:
        state, replay = self.state, self._replay
        if state.failed and now >= self.no_storing_until and not self.is_running(StoreDeadLetters):
            if state.options.dead_letters is None:
                return StoreDeadLetters(state.failed[:MOST_STORED_AT_ONCE])
            state.split_failed(1)  # one letter a job, so that `close` knows which the function has taken
            return StoreDeadLetters(state.failed[:1])
        if state.backlog.count and not self.is_running(Load) and (load := replay.next_load()) is not None:
            return load
        if replay.finished_streams and state.sink is SinkState.OPEN:
            streams, replay.finished_streams = replay.finished_streams, []
            return ForgetStreams(streams)
        return None

    def _calls_allowed_at(self) -> float:
        """The gates that every call must pass."""
        if self.state.sink is SinkState.OPENING:
            return math.inf  # the worker that opens the sink wakes the others
        if self.shared_rate and self.is_running(AskRate):
            return math.inf  # the worker that asks looks for the next job
        moment = self.retry_after
        if self.backoff.all_keys_until > moment and not self._probe_is_next():
            moment = self.backoff.all_keys_until
        return moment if self.rate is None else max(moment, self.rate_allows_at())

    def _send_due(self, now: float) -> Job | None:
        if not self.state.lanes:
            return None
        while self._chosen is None and self._next_retry_at() <= now and self._calls_allowed_at() <= now:
            lane = heapq.heappop(self._heap)[2]
            job = self._choose_in(lane, now)
            self.reschedule(lane)
            if job is not None:
                return job
        return self._send_chosen(now)

    def _choose_in(self, lane: Lane, now: float) -> LookForPeers | None:
        at, source = lane.plan(self.situation)
        if at > now:
            return None
        if source is None and (source := lane.source_of_probes()) is None:
            batch = self.state.accumulator.lanes[lane.key][0]
            if (look := self._replay.look_before(batch)) is not None:
                return look
            source = lane.add(self._take(batch, self.history.batch_limit.items))
        self._chosen = lane.call_for(source)
        return None

    def _send_new(self, now: float) -> Job | None:
        state = self.state
        batch = (
            state.accumulator.next_ready(now) if self._chosen is None and self._may_start_batch() else None
        )
        if batch is None or self._calls_allowed_at() > now:
            look = self._replay.look_again()
            return None if look is None or self.is_running(LookForPeers) else look
        if self.callers and (batch := self.callers.next_batch(now, is_idle=not self._sending)) is None:
            return None
        if (look := self._replay.look_before(batch)) is not None:
            return look
        limit: float = self.history.batch_limit.items
        # While a shared count is down, a call is chosen before asking, so that the retry limit applies.
        is_reachable = self.shared_rate is not None and self.shared_rate.is_reachable
        if is_reachable and (ask := self._ask_rate(batch, 1, int(min(limit, len(batch))), now)):
            return ask
        if self.rate is not None:
            items, size = self.rate.room(now)
            fitting = (
                bisect_right(list(itertools.accumulate(batch.sizes)), size) if batch.sizes else len(batch)
            )
            limit = max(min(limit, items, fitting), 1)
        lane = self._lane(batch.key)
        self._chosen = lane.call_for(lane.add(self._take(batch, limit)))
        if self._keyed:  # a key that was ready had no lane, so its only call is this one
            state.accumulator.set_in_flight(lane.key, True, isolated=False)
        return self._send_chosen(now)

    def _send_chosen(self, now: float) -> Job | None:
        state, call = self.state, self._chosen
        if call is None or self._calls_allowed_at() > now:
            return None
        if state.sink is SinkState.OPEN_FAILED:
            state.sink = SinkState.OPENING
            return OpenSink()
        may_have_waited = call.batch.calls or self.rate is not None
        if self.callers and may_have_waited and not self._trim_chosen(self.callers, call, now):
            return None
        if self.shared_rate and (ask := self._ask_rate(call.batch, len(call.batch), len(call.batch), now)):
            return ask
        batch, call.began_at, self._chosen = call.batch, now, None
        batch.attempt += 1
        batch.calls += 1
        self.history.begin_call(call)
        if self.rate is not None:
            call.usage = self.rate.begin(len(batch), sum(batch.sizes), now)
        return Send(call, self._own_floor() if batch.stream == state.stream else math.inf)

    def _trim_chosen(self, callers: WaitingCallers, call: Call, now: float) -> bool:
        """False if every input of the call was late, so that there is no call after all."""
        lane = self.state.lane_of(call)
        if not callers.trim_next_part(lane, call.source, now, is_idle=not self._sending):
            self._chosen = None
            self.reschedule(lane)
        return self._chosen is not None

    def _ask_rate(self, batch: PendingBatch, least: int, most: int, now: float) -> AskRate | None:
        request = self.shared_rate and self.shared_rate.request(batch.sizes, least, most, now)
        return AskRate(request) if request else None

    def _sink_is_free(self) -> bool:
        return not self.is_running(Send) if self._keyed else not self.state.lanes

    def _may_start_batch(self) -> bool:
        """Without keys, a batch that is backing off keeps its place in `concurrency`."""
        lane = self.state.lanes.get(None)
        has_place = self._keyed or lane is None or len(lane.deliveries) < self.state.options.concurrency
        return has_place and self.concurrency.has_room_for_new(self._sending.values())

    def _next_retry_at(self) -> float:
        """At the limit on concurrency it is never, since the worker whose call ends looks for the next."""
        return self._first_due() if len(self._sending) < self.concurrency.limit else math.inf

    def _lane(self, key: Hashable) -> Lane:
        if (lane := self.state.lanes.get(key)) is None:
            lane = self.state.lanes[key] = Lane(key, self.state.options, self.searches, self.backoff)
        return lane

    def _take(self, batch: PendingBatch, limit: float) -> PendingBatch:
        counters = self.state.counters
        batch = self.state.accumulator.take(batch, int(min(limit, len(batch.items))))
        batch.trigger = batch.trigger or "flush"
        counters.triggers[batch.trigger] += 1
        counters.histograms.batch_size.observe(len(batch.items))
        return batch

    def _first_due(self) -> float:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) != heap[0][1]:
            heapq.heappop(heap)
        return heap[0][0] if heap else math.inf

    def _probe_is_next(self) -> bool:
        """A probe must follow its oldest suspect at once, or an outage could end between the two."""
        if self._chosen is not None:
            return self.state.lane_of(self._chosen).probe_is_next
        return self._first_due() == AT_ONCE and self._heap[0][2].probe_is_next

    def _own_floor(self) -> int:
        """An older floor is still true, so with many batches in flight it is worked out less often."""
        self._sends_until_floor -= 1
        if self._sends_until_floor < 0:
            floors = [batch.floor for batch in self.state.oldest_batches()]
            self._floor, self._sends_until_floor = min(floors), len(floors) // 32
        return self._floor

    def _next_event(self, now: float) -> float:
        state, accumulator = self.state, self.state.accumulator
        soonest = now if self._chosen is not None else self._next_retry_at()
        if accumulator.batches and self._may_start_batch():
            soonest = min(soonest, now if accumulator.next_ready(now) is not None else accumulator.next_due())
        soonest = max(soonest, self._calls_allowed_at())
        if state.failed and not self.is_running(StoreDeadLetters):
            soonest = min(soonest, self.no_storing_until)
        return soonest
