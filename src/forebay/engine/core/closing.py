"""The decisions of closing: how long to keep draining, and what becomes of the items that are left."""

from __future__ import annotations

import math
from typing import Any

from forebay.engine.core.flush import Flush
from forebay.engine.core.jobs import StoreDeadLetters
from forebay.engine.core.lifecycle import Event, SinkState
from forebay.engine.core.pending_batch import FailedItems, PendingBatch, is_kept
from forebay.engine.core.results import ResultRecorder
from forebay.engine.core.scheduler import Scheduler
from forebay.engine.core.state import State, resolve_receipts
from forebay.model.deadlines import DEADLINES
from forebay.model.parcel import Unreadable
from forebay.waiting import wake_all
from forebay.waiting.receipt import Receipt

SAVING_RATE = 15_000
"""Items a second, on a slow machine. A large backlog must start to be saved that much before a kill."""
TRIAL_SECONDS = 1.0


class Closing:
    """Owns the changes of phase, and the list of items that `close` reports. Every method needs the lock."""

    def __init__(self, state: State, scheduler: Scheduler, results: ResultRecorder) -> None:
        self.state = state
        self._scheduler = scheduler
        self._results = results
        self._draining_since = math.inf
        self._written_before = 0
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
            self._note_draining(now)
            self._scheduler.hurry(math.inf)

    def begin_drain(self, now: float) -> Flush:
        """Flush with the time limits of closing. A `close` that follows counts the time as already spent."""
        self._note_draining(now)
        self._scheduler.hurry(now + DEADLINES.failing_sink)
        return Flush(self._results)

    def give_up_at(self, deadline: float, unsaved: int) -> float:
        """When a drain should stop, if nothing changes. `unsaved` counts the items of every batcher."""
        results, limits = self._results, [deadline]
        if results.failing_since is not None:
            since = max(results.failing_since, self._draining_since)
            waits = results.retry_after_ends, self._scheduler.rate_allows_at()
            excused = [until for until in waits if until <= since + DEADLINES.retry_after]
            isolating = min(results.last_isolated, since + DEADLINES.isolating)
            limits.append(max(since, isolating, *excused) + DEADLINES.failing_sink)
        for began, _ in self._scheduler.running.values():
            limits.append(max(began + DEADLINES.one_call, results.last_success + DEADLINES.failing_sink))
        # Early enough to save all that this process holds, unless writing is proving quicker than saving.
        written = self.state.counters.written - self._written_before
        start_saving = max(deadline - unsaved / SAVING_RATE, self._draining_since + written / SAVING_RATE)
        return min(*limits, start_saving + TRIAL_SECONDS)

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
        self._unwritten = []
        with_function = (
            self._scheduler.is_running(StoreDeadLetters) and state.options.dead_letters is not None
        )
        being_stored, state.failed = state.failed[:with_function], state.failed[with_function:]
        for call in self._scheduler.calls_running():
            call.batch.maybe_written = True
        self._scheduler.take_chosen_call()
        failures = {
            batch: next(lane.failures(), None) for lane in state.lanes.values() for batch in lane.batches()
        }
        batches = sorted(
            [*failures, *state.accumulator.batches], key=lambda batch: (batch.serial, batch.numbers[0])
        )
        state.lanes.clear()
        state.accumulator.batches.clear()
        text = "not written before close" + (f"; last error: {state.last_error}" if state.last_error else "")
        for batch in batches:
            self._leave(batch, text, failure.error if (failure := failures.get(batch)) else None)
        for tag in state.backlog.tags.values():
            if type(tag) is Receipt:
                wake_all(tag._resolve("left"))
        state.accumulator.rebuild()
        to_save = state.failed[:]
        state.failed += being_stored
        state.wake_worker()
        state.wake_watchers()
        return to_save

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

    def _note_draining(self, now: float) -> None:
        if self._draining_since == math.inf:
            self._draining_since, self._written_before = now, self.state.counters.written

    def _leave(self, batch: PendingBatch, text: str, error: BaseException | None) -> None:
        """Leave items with their source or in the spool if they are there. The rest become dead letters."""
        state = self.state
        kept = [is_kept(tag) for tag in batch.each_tag()]
        if any(kept):
            state.accumulator.batches[batch.part([index for index, each in enumerate(kept) if each])] = None
            batch = batch.part([index for index, each in enumerate(kept) if not each])
        if not batch.items:
            return
        if state.options.dir is None:
            state.failed.append(FailedItems(batch, "shutdown", text, error))
            assert self._unwritten is not None
            self._unwritten.append(batch)
        else:
            state.grow(-len(batch), -sum(batch.sizes))
            state.backlog.adopt(batch.stream, len(batch), set(), batch.opened_at)
            resolve_receipts(batch, "left")
