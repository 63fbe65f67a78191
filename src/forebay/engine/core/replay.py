"""Brings items that are on disk alone back into memory, in order, as room allows."""

from __future__ import annotations

from forebay.engine.core.jobs import Load, Loaded
from forebay.engine.core.lifecycle import RUNNING, STOPPED
from forebay.engine.core.state import State

FEWEST_READ = 64


class Replay:
    """Owns what is known of adopted streams. Every method needs the lock."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.pins: dict[str, int] = {}
        """Per stream, the first dead letter that may have been written. The ledger must remember it."""
        self.finished_streams: list[str] = []
        """Adopted streams that are gone from the spool, which the sink may forget."""
        self._capacity_bytes = state.options.most_bytes
        self._next_size = 0

    def adopt(self, stream: str, count: int, pin: int | None, already_dead: set[int], now: float) -> None:
        """Take over the items that a process left in the spool."""
        state = self.state
        if pin is not None:
            self.pins[stream] = pin
        if count and (state.phase in RUNNING or (state.backlog.counting and state.phase not in STOPPED)):
            state.gather()  # or an open window would let new items past these
            state.backlog.adopt(stream, count, already_dead, now)
            state.counters.recovered += count
            state.wake_worker()

    def set_counting(self, counting: bool) -> None:
        """Say whether more is about to be adopted, which new items, `flush` and `close` must wait for."""
        state = self.state
        state.backlog.counting = counting
        state.wake_worker()
        state.producers.wake_first()
        state.wake_watchers()

    def note_finished(self, streams: list[str]) -> None:
        if streams:
            self.finished_streams += streams
            self.state.wake_worker()

    def next_load(self) -> Load | None:
        """What to read, if there is room for it."""
        state = self.state
        if not self._fits(self._next_size):
            return None
        backlog = state.backlog.streams()[0]
        if backlog is state.backlog.own and state.backlog.counting:
            return None
        room = min(state.options.capacity - state.held, max(state.options.batch_size, FEWEST_READ))
        limit = min(room, backlog.stored - backlog.loaded)
        return Load(backlog, limit, backlog.stored, self._capacity_bytes - state.held_bytes)

    def loaded(self, load: Load, found: list[Loaded], now: float) -> None:
        """Queue as many as fit."""
        state, backlog = self.state, load.backlog
        if state.phase in STOPPED:
            return
        before, self._next_size = backlog.loaded, 0
        for number, item, key, size, estimate, error in found:
            if not self._fits(needed := size if state.options.capacity_bytes else estimate):
                self._next_size = needed
                break
            tag = state.backlog.tags.pop(number, None) if backlog is state.backlog.own else None
            if number in backlog.already_dead:
                state.counters.dead += 1
            elif error is not None:
                state.mark_dead(item, backlog.stream, number, tag, error, now)
                # Its process may have committed it just before it died.
                state.failed[-1].batch.maybe_written = backlog is not state.backlog.own
            else:
                batch = state.accumulator.open_batch(backlog.stream, key, size, backlog.oldest_time(), number)
                state.hold(batch, item, number, size, tag, estimate)
                state.accumulator.mark_ready(batch, "time")
            backlog.start = number + 1
            backlog.loaded += 1
        if not found:
            # They were damaged after they were counted. The spool has reported them and kept them aside.
            state.counters.dropped += load.stored - backlog.loaded
            backlog.loaded = load.stored
        state.backlog.count -= backlog.loaded - before
        state.producers.wake_first()
        state.wake_watchers()

    def _fits(self, size: int) -> bool:
        state = self.state
        if state.held >= state.options.capacity:
            return False
        return not state.held or state.held_bytes + size <= self._capacity_bytes
