"""The decisions of closing: how long to keep draining, and what becomes of the items that are left."""

from __future__ import annotations

import math
from itertools import repeat
from typing import Any

from forebay.engine.core.draining.flush import Flush
from forebay.engine.core.pending.lifecycle import STOPPED, Event, SinkState
from forebay.engine.core.pending.state import State, resolve_receipts
from forebay.engine.core.pending_batch import FailedItems, PendingBatch, is_kept
from forebay.engine.core.scheduling.jobs import StoreDeadLetters
from forebay.engine.core.scheduling.results import ResultRecorder
from forebay.engine.core.scheduling.scheduler import Scheduler
from forebay.model.deadlines import DEADLINES
from forebay.model.parcel import Unreadable
from forebay.waiting.receipt import resolve_all

MANY_ITEMS = 50_000


class Closing:
    """Owns the changes of phase, and the list of items that `close` reports. Every method needs the lock."""

    def __init__(self, state: State, scheduler: Scheduler, results: ResultRecorder) -> None:
        self.state = state
        self._scheduler = scheduler
        self._results = results
        self._draining_since = math.inf
        self._unwritten: list[PendingBatch] | None = None

    def stop_intake(self) -> None:
        self.state.advance(Event.STOP_INTAKE)
        self.state.gather()
        self.state.producers.wake_all()

    def note_sigterm(self) -> None:
        """This alone needs no lock."""
        self.state.terminating = True

    def begin(self, now: float) -> None:
        """Stop intake, and have the workers drain and then close the sink."""
        self.stop_intake()
        if self.state.advance(Event.CLOSE):
            self.state.accumulator.mark_all_ready("close")
            self._draining_since = min(self._draining_since, now)
            self._scheduler.hurry(math.inf)

    def begin_drain(self, now: float) -> Flush:
        """Flush with the time limits of closing. A `close` that follows counts the time as already spent."""
        self._draining_since = min(self._draining_since, now)
        self._scheduler.hurry(now + DEADLINES.failing_sink)
        return Flush(self._results)

    def give_up_at(self, deadline: float) -> float:
        """When a drain should stop, if nothing changes."""
        results, limits = self._results, [deadline]
        if results.failing_since is not None:
            since = max(results.failing_since, self._draining_since)
            waits = results.retry_after_ends, self._scheduler.rate_allows_at()
            excused = [until for until in waits if until <= since + DEADLINES.retry_after]
            isolating = min(results.last_isolated, since + DEADLINES.isolating)
            limits.append(max(since, isolating, *excused) + DEADLINES.failing_sink)
            if deadline < math.inf and self.state.held > MANY_ITEMS:
                limits.append(since + DEADLINES.failing_with_many_items)
        limits.append(max(self.state.backlog.elsewhere_since, self._draining_since) + DEADLINES.peer)
        for began, _ in self._scheduler.running.values():
            limits.append(max(began + DEADLINES.one_call, results.last_success + DEADLINES.failing_sink))
        return min(limits)

    def sink_closed(self) -> None:
        self.state.sink = SinkState.CLOSED
        self.state.advance(Event.DRAINED)
        self.state.wake_watchers()

    def give_up(self) -> list[FailedItems] | None:
        """Account for all that is left. Gives the dead letters to save, or None if that is not needed."""
        state = self.state
        state.gather()
        if not state.advance(Event.GIVE_UP):
            return None
        with_function = (
            self._scheduler.is_running(StoreDeadLetters) and state.options.dead_letters is not None
        )
        being_stored, state.failed = state.failed[:with_function], state.failed[with_function:]
        self._unwritten = self._leave_all()
        resolve_all(state.backlog.tags.values(), "left", repeat(None))
        to_save = state.failed[:]
        state.failed += being_stored
        state.wake_worker()
        state.wake_watchers()
        return to_save

    def give_up_and_stay_open(self) -> None:
        """Hand what is pending to the workers, to be stored as dead letters. It is not for use with `dir`."""
        self.state.gather()
        if self.state.phase not in STOPPED:
            self._leave_all()
            self._draining_since, self._results.failing_since = math.inf, None
            self.state.wake_worker()

    def saved(self) -> None:
        self.state.advance(Event.SAVED)
        for each in self.state.failed:
            resolve_receipts(each.batch, "left")
        self.state.wake_watchers()

    def take_unwritten(self) -> list[Any]:
        """The items that were not written. Only the first caller gets them."""
        if self._unwritten is None:
            return []
        unsaved = [each.batch for each in self.state.failed if each.cause != "shutdown"]
        batches, self._unwritten = [*unsaved, *self._unwritten], None
        return [
            item.data if type(item) is Unreadable else item
            for batch in batches
            for item, tag in zip(batch.items, batch.each_tag(), strict=True)
            if not is_kept(tag)
        ]

    def _leave_all(self) -> list[PendingBatch]:
        """Stop writing what is queued or in flight. Gives the batches that are to become dead letters."""
        state, scheduler, first = self.state, self._scheduler, len(self.state.failed)
        for call in scheduler.calls_running():
            call.batch.maybe_written, call.began_at = True, None  # so the call's result will be ignored
        scheduler.take_chosen_call()
        failures = {
            batch: next(lane.failures(), None) for lane in state.lanes.values() for batch in lane.batches()
        }
        batches = sorted(
            [*failures, *state.accumulator.batches], key=lambda batch: (batch.serial, batch.numbers[0])
        )
        for lane in state.lanes.values():
            lane.clear()
        scheduler.reschedule_all()
        state.accumulator.batches.clear()
        text = "not written before close" + (f"; last error: {state.last_error}" if state.last_error else "")
        for batch in batches:
            self._leave(batch, text, failure.error if (failure := failures.get(batch)) else None)
        state.accumulator.rebuild()
        return [each.batch for each in state.failed[first:]]

    def _leave(self, batch: PendingBatch, text: str, error: BaseException | None) -> None:
        """Leave items with their source or in the spool if they are there. The rest become dead letters."""
        state = self.state
        if self._scheduler.callers is not None:  # callers of `batched` are told, and there is nothing to save
            state.counters.dropped += len(batch)
            state.release(batch, "closed", [error] * len(batch))
            return
        kept = [is_kept(tag) for tag in batch.each_tag()]
        if any(kept):
            state.accumulator.batches[batch.part([index for index, each in enumerate(kept) if each])] = None
            batch = batch.part([index for index, each in enumerate(kept) if not each])
        if not batch.items:
            return
        if state.options.dir is None:
            state.failed.append(FailedItems(batch, "shutdown", text, error))
        else:
            state.grow(-len(batch), -state.bytes_of(batch))
            state.backlog.adopt(batch.stream, len(batch), set(), batch.opened_at)
            resolve_receipts(batch, "left")
