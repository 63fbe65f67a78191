"""Decides when a window is worth opening, of which kind, and how much room to reserve for it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex

from forebay.engine.core.pending.fast_path import (
    LARGEST,
    TICKETS,
    MeasuredWindow,
    Opening,
    Slots,
    SpoolAppender,
    SpooledWindow,
    Window,
)
from forebay.engine.core.pending.state import State
from forebay.engine.core.pending_batch import PendingBatch

BUSY_AFTER = 16
"""Items in a batch after which opening a window saves more time than it costs."""
BUSY_GAP = 0.0001
"""For a `MeasuredWindow`, the same as seconds between items."""
MOST_ESTIMATED = 8 * 2**20
LARGEST_ESTIMATED = MOST_ESTIMATED / BUSY_AFTER
"""The most for a window, and for its items. Larger ones are few enough to be measured one by one."""


class WindowOpener:
    """Owns what is known of how busy producers are. All but `withdraw_tickets` need the lock."""

    def __init__(self, state: State) -> None:
        options = state.options
        self._state = state
        self._measured = options.keyed or options.size is not None
        self._allowed = not options.fsync and not (self._measured and options.dir is not None)
        self._spool: tuple[SpoolAppender, Callable[[SpooledWindow], Slots]] | None = None
        self._measuring_slots: Callable[[list[Any], float], Slots] | None = None
        self._busy = False
        self._last_batch_length = 0
        self._marked_number, self._marked_at = 0, -math.inf
        self._with_checkpoints = TICKETS
        self._tickets: list[SupportsIndex] = []

    def use_spool(self, spool: SpoolAppender, make_slots: Callable[[SpooledWindow], Slots]) -> None:
        self._spool = spool, make_slots

    def use_measuring_slots(self, make_slots: Callable[[list[Any], float], Slots]) -> None:
        self._measuring_slots = make_slots

    def use_checkpoints(self, tickets: list[SupportsIndex]) -> None:
        self._with_checkpoints = tickets

    def forbid(self) -> None:
        self._allowed = False

    def withdraw_tickets(self) -> None:
        self._tickets.clear()

    def open(
        self,
        batch: PendingBatch,
        size: int,
        estimate: float,
        now: float,
        free: Callable[[], tuple[float, float]],
    ) -> None:
        """Perhaps open one, after an item was added to `batch`. `free` gives the room in items and bytes."""
        state, options = self._state, self._state.options
        # Items in a window would not be counted against the share of failing keys.
        if not self._allowed or state.failing_keys.held or not (wanted := self._slots_wanted(batch, now)):
            return
        state.reserved = wanted
        room, free_bytes = free()
        if options.capacity_bytes:
            room = min(room, free_bytes / (2 * size + 1))  # so that an item twice as large fits its slot
        elif estimate:
            room = min(room, min(free_bytes, MOST_ESTIMATED) / estimate)
        if (slots := int(min(wanted, room))) < 2 or estimate >= LARGEST_ESTIMATED:
            return
        if self._spool is not None:
            estimate = 0  # each item counts at its encoded length
        tickets = (self._with_checkpoints if estimate else TICKETS)[-slots:]
        opening = Opening(slots, tickets, state.next_number, state.counters.accepted, estimate)
        if self._spool is not None:
            window: Window = SpooledWindow(batch, opening, free_bytes, *self._spool)
        elif self._measured:
            assert self._measuring_slots is not None
            largest = free_bytes / slots if options.capacity_bytes else sys.maxsize
            window = MeasuredWindow(batch, opening, options, state.accumulator, now)
            window.measure_with(
                self._measuring_slots, min(largest, (options.rate and options.rate.size) or largest)
            )
            if now >= state.window_polled_until:
                state.wake_worker()
        else:
            window = Window(batch, opening)
        self._tickets = window.tickets
        if not state.nested:
            state.window = window

    def _slots_wanted(self, batch: PendingBatch, now: float) -> int:
        accumulator = self._state.accumulator
        batch_size = accumulator.batch_size
        if self._measured:
            if (count := self._state.next_number - self._marked_number) >= BUSY_AFTER:
                self._busy = now - self._marked_at < count * BUSY_GAP
                self._marked_number, self._marked_at = self._state.next_number, now
            elif now - self._marked_at > BUSY_AFTER * BUSY_GAP:
                self._busy = False
            return min(batch_size, LARGEST) if self._busy else 0
        if batch.floor != self._marked_number:
            self._last_batch_length, self._marked_number = batch.floor - self._marked_number, batch.floor
        expected = max(self._last_batch_length, len(batch.items))
        if batch.sealed or (expected < BUSY_AFTER and expected < batch_size):
            return 0
        # A batch that is next to leave must be sealed without delay, so its last item takes the locked path.
        # A later batch is sealed in time: a worker closes the window as it takes the batch ahead.
        is_next = accumulator.lanes[batch.key][0] is batch
        return min(batch_size - len(batch.items) - is_next, expected + BUSY_AFTER, LARGEST)
