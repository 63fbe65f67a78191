"""Tells when everything accepted before a given moment is settled."""

from __future__ import annotations

from itertools import chain

from forebay.engine.core.pending.lifecycle import STOPPED
from forebay.engine.core.pending.watchers import Goal
from forebay.engine.core.scheduling.results import ResultRecorder


class Flush:
    """Remembers which items are pending when it is made, and has them sent at once. It needs the lock."""

    def __init__(self, results: ResultRecorder) -> None:
        self._results = results
        state = results.state
        state.gather()
        state.accumulator.mark_all_ready("flush")
        self._on_disk = [(backlog, backlog.stored) for backlog in state.backlog.streams()]
        self._counting = state.backlog.counting
        self._serial = state.accumulator.serial

    def is_done(self) -> bool:
        state = self._results.state
        if state.phase in STOPPED:
            return not state.pending
        if self._counting:
            if state.backlog.counting:
                return False
            self._on_disk = [(backlog, backlog.stored) for backlog in state.backlog.streams()]
            self._counting, self._serial = False, state.accumulator.serial
        if self._on_disk:
            if any(backlog.loaded < stored for backlog, stored in self._on_disk):
                return False
            self._on_disk, self._serial = [], state.accumulator.serial
            state.accumulator.mark_all_ready("flush")
        return all(
            batch.serial > self._serial for batch in chain(state.oldest_batches(), self._results.unreported)
        )

    def next_goal(self) -> Goal | None:
        """The least that must happen before `is_done` can become true. None if that is not known."""
        state = self._results.state
        to_load = sum(max(stored - backlog.loaded, 0) for backlog, stored in self._on_disk)
        goal: Goal = ("loaded", state.backlog.loaded + to_load) if to_load else ("settled", self._serial)
        return None if self._counting or state.has_reached(goal) else goal
