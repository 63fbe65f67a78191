"""Brings items that are on disk alone back into memory, in order, as room allows.

If the sink updates rows, a replayed item must not overwrite what was put after its process ended. So this
process's own items wait for two things: a look for ended peers that began after they were put, and the items
of any such peer, whichever process has adopted them. Adopted items wait likewise for those of a peer that
ended before their own process's last put, which `order` tells.
"""

from __future__ import annotations

import math
from itertools import chain

from forebay.engine.core.pending.lifecycle import RUNNING, STOPPED
from forebay.engine.core.pending.state import State
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.core.scheduling.jobs import Load, Loaded, LookForPeers

FEWEST_READ = 64


class Replay:
    """Owns what is known of adopted streams. Every method needs the lock."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.pins: dict[str, int] = {}
        """Per stream, the first dead letter that may have been written. The ledger must remember it."""
        self.finished_streams: list[str] = []
        """Adopted streams that are gone from the spool, which the sink may forget."""
        self._next_size = 0
        self._looked_below = math.inf
        """This process's items below this number need no further look for ended peers."""
        self._first_elsewhere = math.inf
        """The lowest `order` among ended peers whose items another process has yet to write."""
        self._loaded_crashed = False
        """The last load held an item that may have killed a process."""

    def put_ended_peers_first(self) -> None:
        self._looked_below = 0

    def adopt(
        self,
        stream: str,
        count: int,
        pin: int | None,
        already_dead: set[int],
        crashed_below: int,
        order: int,
        now: float,
    ) -> None:
        """Take over the items that a process left in the spool."""
        state = self.state
        if pin is not None:
            self.pins[stream] = pin
        is_awaited = state.backlog.counting or (self._peers_go_first and state.pending)
        if count and (state.phase in RUNNING or (is_awaited and state.phase not in STOPPED)):
            state.gather()  # or an open window would let new items past the adopted items
            state.backlog.adopt(stream, count, already_dead, now, order, crashed_below)
            state.counters.recovered += count
            self._update_waiting()
            state.wake_worker()

    def set_counting(self, counting: bool) -> None:
        """Say whether more is about to be adopted, which new items, `flush` and `close` must wait for."""
        state = self.state
        state.backlog.set_counting(counting)
        state.wake_worker()
        state.producers.wake_first()
        state.wake_watchers()

    def note_finished(self, streams: list[str]) -> None:
        if streams:
            self.finished_streams += streams
            self.state.wake_worker()

    def look_before(self, batch: PendingBatch) -> LookForPeers | None:
        """The look that must come before `batch` is sent, if any."""
        if batch.numbers[-1] < self._looked_below or batch.stream != self.state.stream:
            return None
        batch.sealed = True  # an item that joined the batch during the look would need another look
        return LookForPeers(self.state.next_number, again=False)

    def look_again(self) -> LookForPeers | None:
        return LookForPeers(self.state.next_number, again=True) if self._others_replaying else None

    def looked(self, below: int, first_elsewhere: float, now: float) -> None:
        """Record a look that began when this process's next item was numbered `below`."""
        self._first_elsewhere = first_elsewhere
        self.state.backlog.set_held_elsewhere(self._others_replaying, now)
        if not self._others_replaying:
            self._looked_below = max(self._looked_below, below)
        self._update_waiting()
        if self._others_replaying or self.state.backlog.count:
            self.state.wake_worker()  # to look again, or to load

    def next_load(self) -> Load | None:
        """What to read, if there is room for it."""
        state, backlog = self.state, self.state.backlog.streams()[0]
        if not self._fits(self._next_size) or (backlog is state.backlog.own and state.backlog.counting):
            return None
        if backlog is not state.backlog.own and backlog.order > self._first_elsewhere:
            return None
        # Only an item that is being written alone can be blamed for a crash.
        if (self._loaded_crashed or backlog.start < backlog.crashed_below) and self._is_replaying():
            return None
        items, size = self._room()
        limit = min(items, max(state.options.batch_size, FEWEST_READ), backlog.stored - backlog.loaded)
        return Load(backlog, limit, backlog.stored, size)

    def loaded(self, load: Load, found: list[Loaded], now: float) -> None:
        """Queue as many as fit."""
        state, backlog = self.state, load.backlog
        if state.phase in STOPPED:
            return
        state.gather()
        self._next_size = 0
        self._loaded_crashed = backlog.start < backlog.crashed_below
        for number, item, key, size, estimate, error, cause in found:
            if not self._fits(needed := size if state.options.capacity_bytes else estimate):
                self._next_size = needed
                break
            tag = state.backlog.tags.pop(number, None) if backlog is state.backlog.own else None
            if number in backlog.already_dead:
                state.counters.dead += 1
            elif error is not None:
                state.mark_dead(item, backlog.stream, number, tag, cause, error, now)
                # An adopted item's process may have committed it just before it died.
                state.failed[-1].batch.maybe_written = backlog is not state.backlog.own
            else:
                batch = state.accumulator.open_batch(backlog.stream, key, size, backlog.oldest_time(), number)
                state.hold(batch, item, number, size, tag, estimate)
                state.accumulator.mark_ready(batch, "time")
            state.backlog.advance(backlog, 1, number + 1)
        if not found:
            # The remaining records were damaged after the count. The spool has logged and kept them.
            state.counters.dropped += load.stored - backlog.loaded
            state.backlog.advance(backlog, load.stored - backlog.loaded, backlog.start)
        self._update_waiting()
        state.producers.wake_first()
        state.wake_watchers()

    @property
    def _others_replaying(self) -> bool:
        return self._first_elsewhere < math.inf

    @property
    def _peers_go_first(self) -> bool:
        return self._looked_below < math.inf

    def _update_waiting(self) -> None:
        if self._peers_go_first:
            self.state.accumulator.make_own_wait(self._others_replaying or self.state.backlog.has_adopted)

    def _is_replaying(self) -> bool:
        """Whether adopted items are in memory. Items that wait for a failing sink hold no load back."""
        state = self.state
        batches = chain(state.accumulator.batches, state.in_flight())
        return not state.failing_lanes and any(batch.stream != state.stream for batch in batches)

    def _room(self) -> tuple[int, float]:
        """The items and bytes that may be loaded."""
        state, options = self.state, self.state.options
        extra = min(options.batch_size, options.capacity) if self._own_items_block_loading() else 0
        most_bytes = options.most_bytes * (1 + extra / options.capacity)
        return options.capacity + extra - state.held, most_bytes - state.held_bytes

    def _own_items_block_loading(self) -> bool:
        """Whether queued items wait for adopted items, and so can never make room for them."""
        state = self.state
        if not (self._peers_go_first and state.backlog.has_adopted):
            return False
        return (oldest := state.accumulator.oldest()) is not None and oldest.stream == state.stream

    def _fits(self, size: int) -> bool:
        state, (items, free_bytes) = self.state, self._room()
        within_bound = state.held_bytes <= state.options.most_bytes and self._own_items_block_loading()
        return items > 0 and (size <= free_bytes or not state.held or within_bound)
