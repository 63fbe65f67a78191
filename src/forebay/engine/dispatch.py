"""Gives workers their next job, and books what came of it.

Nothing here waits or calls users' code. Each public method is one step under the state's lock.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from forebay.engine.failure import Failure
from forebay.engine.flight import Flight, Outcome
from forebay.engine.loading import Load, Loader
from forebay.engine.lot import Doom, Lot, is_kept
from forebay.engine.state import State
from forebay.model.options import DEFAULT_RETRY, PATIENT_RETRY
from forebay.waiting import Waiter

CLOSING_DELAY = 0.5
"""The longest backoff while someone waits to shut down, unless the sink asked for more."""
BURIAL_SIZE = 1000


class Open(NamedTuple):
    flight: Flight | None


class Send(NamedTuple):
    flight: Flight
    lot: Lot
    floor: int


class Bury(NamedTuple):
    dooms: list[Doom]


class Forget(NamedTuple):
    streams: list[str]


Job: TypeAlias = Open | Send | Bury | Forget | Load


class Dispatch:
    def __init__(self, state: State, loader: Loader, *, sink_opens: bool) -> None:
        self.state = state
        self.loader = loader
        self.sink_opens = sink_opens
        self.sink: Literal["untried", "opening", "failed", "open"] = "untried" if sink_opens else "open"
        self.busy: dict[Waiter, tuple[float, Job | None]] = {}
        """Each worker that is not idle, with when its job began."""
        self.reporting: list[Lot] = []
        """Settled lots whose parcels have not been told yet."""
        self.obsolete: list[str] = []
        """Adopted streams that are gone from the spool, which the sink may forget."""
        self.pins: dict[str, int] = {}
        """Per stream, the first dead letter that may have been written: the ledger must remember it."""
        self.failing_since: float | None = None
        self.last_success = -math.inf
        self.hurry_until = -math.inf
        self._hold_until = -math.inf
        self._bury_at = -math.inf
        self._burial_failures = 0
        self._pauses = 0

    def next_job(self, worker: Waiter) -> Job | float | None:
        """A job, or the seconds to sleep unless woken, or None when there will be no more."""
        state = self.state
        state.idle.pop(worker, None)
        self.busy.pop(worker, None)
        state.gather()
        if state.phase != "open" and (state.phase == "ended" or not (state.held or state.backlog.count)):
            state.nudge()
            return None
        now = state.clock()
        job = None if self._pauses else self._pick(now)
        if job is None:
            state.idle[worker] = None
            return math.inf if self._pauses else self._next_event(now) - now
        self.busy[worker] = (now, job)
        if state.idle and (state.queue.lots or state.doomed or len(state.flights) > 1):
            state.nudge()
        return job

    def opened(self, job: Open, failure: Failure | None) -> list[Lot]:
        state = self.state
        self.sink = "failed" if failure else "open"
        state.troubles.pop("open", None)
        if failure and state.phase != "ended":
            state.last_error = failure.text
            state.troubles["open"] = "broken" if failure.kind == "broken" else "retrying"
            if (flight := job.flight) is not None:
                return self._book(flight, lambda now: flight.failed(failure, now))
        return []

    def sent(
        self, flight: Flight, conclude: Callable[[float], Outcome], failure: Failure | None
    ) -> list[Lot]:
        """Book one call. Gives the lots whose parcels must now be told, after which call `reported`."""
        state = self.state
        if state.phase == "ended" or flight.called_at is None:
            return []  # it was abandoned, and its items have been accounted for
        state.books.histograms.write_seconds.observe(state.clock() - flight.called_at)
        if failure is not None:
            state.last_error = failure.text
        return self._book(flight, conclude)

    def buried(self, job: Bury, count: int, failure: Failure | None) -> list[Lot]:
        state = self.state
        if state.phase == "ended":
            return []
        now = state.clock()
        if failure is None:
            self._burial_failures = 0
            if state.troubles.pop("dead letters", None):
                self.failing_since = None
        else:
            self._burial_failures += 1
            self._bury_at = self._hurried(now + state.experience.delay(self._burial_failures), now)
            state.troubles["dead letters"], state.last_error = "broken", failure.text
            self._note_failing(now)
        return self.settle_dead(count)

    def settle_dead(self, count: int) -> list[Lot]:
        """The first `count` doomed items are safely stored."""
        state, settled = self.state, []
        state.gather()
        while count:
            state.split_doom(count)
            doom = state.doomed.pop(0)
            lot = doom.lot
            count -= len(lot)
            if lot.maybe_written:
                for stream, number in lot.identities():
                    self.pins[stream] = min(number, self.pins.get(stream, number))
            state.books.dead += len(lot)
            state.release(lot, f"became a dead letter ({doom.cause})", [doom.error] * len(lot))
            settled.append(lot)
        return self._to_report(settled)

    def reported(self, lots: Sequence[Lot]) -> None:
        told = set(lots)
        self.reporting = [lot for lot in self.reporting if lot not in told]
        self.state.tell_watchers()

    def hurry(self, until: float) -> None:
        """Cut backoffs short from now on, since someone waits to shut down."""
        self.hurry_until = max(self.hurry_until, until)
        self._bury_at = -math.inf
        for flight in self.state.flights:
            flight.resume_at = -math.inf
        self.state.nudge()

    def pause(self, change: int) -> None:
        self._pauses += change
        self.state.nudge()

    def reclaim(self, worker: Waiter, failure: Failure) -> None:
        """Take back the job of a worker that will never finish it."""
        self.state.idle.pop(worker, None)
        _, job = self.busy.pop(worker, (0, None))
        if isinstance(job, Open) and self.sink == "opening":
            self.sink = "failed"
        elif isinstance(job, Send) and job.flight in self.state.flights:
            self.sent(job.flight, lambda now: job.flight.failed(failure, now), failure)

    def doing(self, kind: type[Job]) -> bool:
        return any(isinstance(job, kind) for _, job in self.busy.values())

    def _pick(self, now: float) -> Job | None:
        state = self.state
        may_send = now >= self._hold_until and self.sink != "opening"
        flight = self._due_flight(now) if may_send else None
        if flight is None:
            if (chore := self._chore(now)) is not None:
                return chore
            flight = self._launch(now) if may_send else None
        if self.sink == "untried" or (self.sink == "failed" and flight is not None):
            self.sink = "opening"
            return Open(flight)
        if flight is None:
            return None
        lot = flight.begin(now)
        floor = state.spool.floors().get(lot.stream, 0) if state.spool is not None else math.inf
        if lot.stream == state.stream:
            floor = min(floor, *(each.floor for each in state.oldest_lots()))
        return Send(flight, lot, int(floor))

    def _due_flight(self, now: float) -> Flight | None:
        for flight in self.state.flights:
            if flight.called_at is None and flight.resume_at <= now:
                return flight
        return None

    def _chore(self, now: float) -> Job | None:
        state = self.state
        if state.doomed and now >= self._bury_at and not self.doing(Bury):
            if state.options.dead_letters is None:
                return Bury(state.doomed[:BURIAL_SIZE])
            state.split_doom(1)  # one call to the function a job, so that `close` knows which it has taken
            return Bury(state.doomed[:1])
        if state.backlog.count and not self.doing(Load) and (load := self.loader.wanted()) is not None:
            return load
        if self.obsolete and self.sink == "open":
            streams, self.obsolete = self.obsolete, []
            return Forget(streams)
        return None

    def _launch(self, now: float) -> Flight | None:
        state, queue = self.state, self.state.queue
        if len(state.flights) >= state.options.concurrency:
            return None
        lot = queue.next_ready(now)
        if lot is None and state.pressed and not state.flights:
            queue.ripen_all("size" if state.held + state.backlog.count >= state.options.capacity else "bytes")
            lot = queue.next_ready(now)
        if lot is None:
            return None
        lot, retry = self._cut(lot, state.experience.batch_limit), state.options.retry
        if retry is DEFAULT_RETRY and is_kept(lot.tags.get(lot.numbers[0])):
            retry = PATIENT_RETRY
        state.flights.append(Flight(lot, state.experience, retry))
        return state.flights[-1]

    def _cut(self, lot: Lot, limit: int) -> Lot:
        state = self.state
        lot = state.queue.take(lot, limit)
        lot.trigger = lot.trigger or "flush"
        state.books.triggers[lot.trigger] += 1
        state.books.histograms.batch_size.observe(len(lot))
        return lot

    def _book(self, flight: Flight, conclude: Callable[[float], Outcome]) -> list[Lot]:
        state, now = self.state, self.state.clock()
        state.gather()
        setbacks = flight.setbacks
        outcome = conclude(now)
        if flight.wants_probe:
            if not flight.only_guesses and (probe := state.queue.next_probe(flight.keys)) is not None:
                flight.borrow(self._cut(probe, 1))
            else:
                outcome.doomed += flight.rest(now).doomed
        for doom in outcome.doomed:
            # The process that a recovered item came from may have committed it just before it died.
            doom.lot.maybe_written |= doom.cause == "gave_up" and doom.lot.stream != state.stream
        state.doomed += outcome.doomed
        if not flight.lots:
            state.flights.remove(flight)
            for key in flight.keys:
                state.queue.release(key)
        for lot, results in outcome.written:
            state.books.written += len(lot)
            state.release(lot, "written", results)
        if outcome.written or any(doom.cause == "bad_item" for doom in outcome.doomed):
            self.failing_since, self.last_success = None, now
        if flight.setbacks > setbacks and flight.failure is not None:
            if flight.lots or state.queue.lots:
                self._note_failing(now)
            else:
                self.failing_since = None
            flight.resume_at = self._hurried(flight.resume_at, now)
            pause = min(flight.failure.retry_after, state.options.retry.give_up_after or math.inf)
            self._hold_until = max(self._hold_until, now + pause)
        return self._to_report([lot for lot, _ in outcome.written])

    def _to_report(self, settled: list[Lot]) -> list[Lot]:
        lots = [lot for lot in settled if lot.parcels()]
        self.reporting += lots
        return lots

    def _note_failing(self, now: float) -> None:
        if self.failing_since is None:
            self.failing_since = now

    def _hurried(self, moment: float, now: float) -> float:
        return min(moment, now + CLOSING_DELAY) if now < self.hurry_until else moment

    def _next_event(self, now: float) -> float:
        state = self.state
        moments = [flight.resume_at for flight in state.flights if flight.called_at is None]
        if len(state.flights) < state.options.concurrency and state.queue.lots:
            moments.append(now if state.queue.next_ready(now) is not None else state.queue.next_due())
        soonest = max(min(moments, default=math.inf), self._hold_until)
        if self.sink == "opening":
            soonest = math.inf  # the worker that opens it wakes the others
        if state.doomed and not self.doing(Bury):
            soonest = min(soonest, self._bury_at)
        return soonest
