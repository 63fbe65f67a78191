"""Whether an item is accepted, and where it goes: to memory, to disk alone, or nowhere.

Nothing here waits. Each method is one step under the state's lock, except `offer_nested`.
"""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias

from forebay.engine.cutting import Oldest
from forebay.engine.lot import Lot, Tag, is_kept
from forebay.engine.state import NestedPut, State
from forebay.engine.window import LARGEST, SpooledWindow, Window
from forebay.model.parcel import Parcel
from forebay.storage.codec import encode
from forebay.storage.spool import SpoolFull
from forebay.waiting import Waiter

AT_MAX_DISK = "max_disk is reached"
BUSY_AFTER = 16
"""Items in a lot after which a window pays for itself."""

Entry: TypeAlias = tuple[Any, Hashable, int, bytes | str | None, Tag | None]
"""An item with its key, size, encoded form and tag, all worked out before the lock is taken.

Text in place of the encoded form says why the item must go straight to the dead letters.
"""


class Verdict(Enum):
    ACCEPTED = "accepted"
    DROPPED = "accepted, at the cost of dropping it or older items"
    NO_ROOM = "no room"
    CLOSED = "closed"


ACCEPTED, DROPPED, NO_ROOM, CLOSED = Verdict


class Intake:
    def __init__(self, state: State, shelved_tags: dict[int, Tag]) -> None:
        self.state = state
        self.options = options = state.options
        self.dropped: deque[Lot] = deque()
        """Dropped items wait here, so that their last reference goes outside the lock."""
        self.shelved_tags = shelved_tags
        self.disk_error: str | None = None
        """Why the spool refused the last item, if it did."""
        self._capacity_bytes = options.capacity_bytes or math.inf
        plain = options.key is None and options.size is None
        # A child of uWSGI runs no fork hook, so nothing would shut a window that it inherits.
        self.windows_allowed = plain and not options.fsync and "uwsgi" not in sys.modules
        self.encode = partial(encode, options.codec)
        self._latest_floor = 0
        self._busy = False
        """The lot before the latest had enough items for a window."""
        self._tickets: list[int] = []
        """Those of the latest window."""
        self._oldest = Oldest(state.queue, state.stream)

    def offer(self, entry: Entry, waiter: Waiter | None = None, urgent: bool = False) -> Verdict:
        """Accept an item if the policy allows it now. `waiter` is None for a caller that cannot wait."""
        state = self.state
        if state.window is not None or state.nested:
            state.gather()
        if not state.accepting:
            return CLOSED
        state.claimed = 1
        ahead = state.line.ahead_of(waiter) if state.line.waiters else 0
        verdict = self._place(entry, ahead, urgent, may_open_window=True)
        state.claimed = 0
        return verdict

    def offer_parcel(
        self, parcel: Parcel[Any], entries: Sequence[Entry] | None, waiter: Waiter | None
    ) -> Verdict:
        """Accept as much of `parcel` as fits. `entries` is None if its items need no working out."""
        state = self.state
        state.gather()
        if not state.accepting:
            return CLOSED
        if parcel.kept and state.backlog.count:
            return NO_ROOM  # it is not spooled, so it cannot line up behind what is on disk
        ahead = state.line.ahead_of(waiter)
        state.claimed = len(parcel.items) - parcel.accepted
        if entries is None:
            self._place_many(parcel, ahead)
        verdict = ACCEPTED
        while parcel.accepted < len(parcel.items) and verdict is not NO_ROOM:
            at = parcel.accepted
            entry = (
                entries[at] if entries else (parcel.items[at], None, 0, None, (parcel, parcel.positions[at]))
            )
            verdict = self._place(entry, ahead, urgent=False, may_open_window=False)
            parcel.accepted += verdict is not NO_ROOM
        state.claimed = 0
        return verdict

    def offer_nested(self, entry: Entry) -> Verdict:
        """Accept an item while the state is half changed, by leaving it for the interrupted holder."""
        state = self.state
        if not state.accepting:
            return CLOSED
        if self.options.dir is not None or self.options.capacity_bytes is not None:
            return NO_ROOM
        opened = state.window
        taken = state.held + state.claimed + len(state.nested) + (opened.size if opened else 0)
        if taken + len(state.line) >= self.options.capacity:
            return NO_ROOM
        item, key, size, _, tag = entry
        self._tickets.clear()  # a window is gathered first, so a later item in it would pass this one
        state.nested.append(NestedPut(item, key, size, tag))
        return ACCEPTED

    def _room(self, ahead: float) -> float:
        state = self.state
        return self.options.capacity - state.held - state.backlog.count - len(state.nested) - ahead

    def _bytes_fit(self, size: int, ahead: float) -> bool:
        if ahead:
            size += sum(self.state.line.waiters.values())
        return self.state.held_bytes + size <= self._capacity_bytes

    def _place(self, entry: Entry, ahead: float, urgent: bool, may_open_window: bool) -> Verdict:
        state = self.state
        item, key, size, payload, tag = entry
        verdict = ACCEPTED
        fits = self._room(ahead) >= 1 and (not self.options.capacity_bytes or self._bytes_fit(size, ahead))
        if not fits:
            policy = "block" if is_kept(tag) or isinstance(payload, str) else self.options.overflow
            if policy == "drop_newest" or (policy == "drop_oldest" and not self._evict_for(size)):
                return self._drop(item, tag)
            if policy == "drop_oldest":
                verdict, fits = DROPPED, True
            elif policy != "spill" or ahead == math.inf:
                return NO_ROOM
        number = state.next_number
        state.next_number = number + 1
        while isinstance(payload, bytes) and not self._spool(number, payload, ahead):
            policy, verdict = self.options.overflow, DROPPED
            if policy != "drop_oldest" or self.disk_error != AT_MAX_DISK or not self._evict_for(0):
                return self._drop(item, tag) if policy.startswith("drop") else NO_ROOM
        if isinstance(payload, str):
            state.condemn(item, state.stream, number, tag, payload)
        elif payload is not None and (state.backlog.count or not fits):
            if tag is not None:
                self.shelved_tags[number] = tag
            state.backlog.spill(number, state.clock())
            state.books.spilled += 1
            state.pressed = True
            if state.backlog.count == 1:
                state.nudge()
        else:
            lot = state.queue.open_lot(state.stream, key, size, state.clock, number)
            state.hold(lot, item, number, size, tag)
            if urgent and lot.trigger is None:
                state.queue.ripen(lot, "flush")
            if may_open_window and self.windows_allowed and (tag is None or payload is None):
                state.books.accepted += 1
                state.redo = None
                self._open_window(lot, ahead)
                return verdict
        state.books.accepted += 1
        state.redo = None
        return verdict

    def _spool(self, number: int, payload: bytes, ahead: float) -> bool:
        state, spool = self.state, self.state.spool
        assert spool is not None
        if ahead and self.disk_error:
            return False

        def discard_unless_held() -> None:
            spilled = state.backlog.own.stored > stored
            if not spilled and not any(number in lot.numbers[: len(lot)][-1:] for lot in state.queue.lots):
                spool.discard(number)

        stored = state.backlog.own.stored
        state.redo = discard_unless_held
        try:
            spool.append(number, payload)
        except SpoolFull as full:
            self.disk_error = f"the spool cannot be written ({full.error})" if full.error else AT_MAX_DISK
            state.redo = None
            return False
        self.disk_error = None
        return True

    def _place_many(self, parcel: Parcel[Any], ahead: float) -> None:
        state = self.state
        while (count := min(self._room(ahead), len(parcel.items) - parcel.accepted)) >= 1:
            first = state.next_number
            lot = state.queue.open_lot(state.stream, None, 0, state.clock, first)
            count = min(int(count), self.options.batch_size - len(lot))
            numbers, which = range(first, first + count), slice(parcel.accepted, parcel.accepted + count)
            state.next_number += count
            lot.number_from(len(lot), first, count)
            lot.tags.update(zip(numbers, zip(repeat(parcel), parcel.positions[which]), strict=True))
            lot.items += parcel.items[which]
            parcel.accepted += count
            state.books.accepted += count
            state.grow(count, 0)
            state.queue.grew(lot)

    def _open_window(self, lot: Lot, ahead: float) -> None:
        state = self.state
        if lot.floor != self._latest_floor:
            self._busy = lot.floor - self._latest_floor >= min(BUSY_AFTER, self.options.batch_size)
            self._latest_floor = lot.floor
        if lot.sealed or (state.line.waiters and not ahead):
            return  # in the second case, newcomers would use it to pass those who wait
        if self._busy or len(lot.items) >= BUSY_AFTER:
            # The lot's last item takes the locked path, so that it is cut without delay.
            state.claimed = wanted = min(self.options.batch_size - len(lot.items) - 1, LARGEST)
            if (size := min(wanted, self._room(len(state.line)))) > 1:
                place = (lot, int(size), state.next_number, state.books.accepted)
                window = (
                    Window(*place)
                    if state.spool is None
                    else SpooledWindow(*place, state.guard, state.spool, self.encode)
                )
                self._tickets = window.tickets
                if not state.nested:
                    state.window = window

    def _drop(self, item: Any, tag: Tag | None) -> Verdict:
        state = self.state
        lot = Lot(0, state.stream, None, 0, 0, [item], [0], tags={} if tag is None else {0: tag})
        state.books.dropped += 1
        state.books.accepted += 1
        state.resolve(lot, "was dropped")
        self.dropped.append(lot)
        return DROPPED

    def _evict_for(self, size: int) -> bool:
        """Drop the oldest queued items to make room, unless even that would not be enough."""
        state = self.state
        if self.options.capacity_bytes:
            in_flight = sum(sum(lot.sizes) for lot in state.lots_out())
            if in_flight + size > self._capacity_bytes:
                return False
        while (lot := self._oldest.lot()) is not None and not is_kept(lot.tags.get(lot.numbers[0])):
            self._evict(lot)
            if state.held_bytes + size <= self._capacity_bytes:
                return True
        return False

    def _evict(self, lot: Lot) -> None:
        state = self.state
        gone, keep, dropped = lot.part(slice(1)), len(lot) - 1, state.books.dropped + 1
        gone.tags = {number: lot.tags[number] for number in gone.numbers if number in lot.tags}

        def evict() -> None:
            lot.keep_last(keep)
            lot.tags.pop(gone.numbers[0], None)
            state.books.dropped = dropped
            state.release(gone, "was dropped")

        self.dropped.append(gone)
        state.redo = evict
        evict()
        state.redo = None
        if not keep:
            state.queue.remove(lot)
