"""Whether an item is accepted, and where it goes: to memory, to disk alone, or nowhere.

What must stay true: the items in memory never exceed `capacity`, counting the slots of an open window.
Blocked producers get free room first, in the order they arrived. While any item is on disk alone, new items
go behind it. With `key`, the keys that are failing have only a share of the capacity (`failing_keys`).

Nothing here waits. A producer that must wait joins `State.producers`, and offers its item again when woken.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import chain, repeat
from typing import Any, TypeAlias

from forebay.engine.core.intake.window_opener import WindowOpener
from forebay.engine.core.pending.accumulator import OldestItemFinder
from forebay.engine.core.pending.fast_path import Slots, SpoolAppender, SpooledWindow
from forebay.engine.core.pending.lifecycle import OPEN
from forebay.engine.core.pending.state import NestedPut, State, resolve_receipts
from forebay.engine.core.pending_batch import ParcelTag, PendingBatch, Tag, is_kept
from forebay.model.parcel import Parcel
from forebay.storage.spool.spool import SpoolFull
from forebay.waiting import Waiter

AT_MAX_DISK = str(SpoolFull())

Entry: TypeAlias = tuple[Any, Hashable, int, bytes | str | None, Tag | None, float]
"""An item with its key, size, encoded form, tag and estimated memory, worked out before the lock is taken.

Text in place of the encoded form says why the item must go straight to the dead letters.
"""


class Decision(Enum):
    ACCEPTED = "accepted"
    DROPPED = "accepted, at the cost of dropping it or older items"
    NO_ROOM = "no room"
    KEY_IS_FULL = "there is room, but not for a key that is failing"
    OFFER_AGAIN = "there may be room once the items that were dropped are settled in the spool"
    NEEDS_SEGMENT = "there is room once the spool has a new segment, which is too slow to make under the lock"
    CLOSED = "closed"


ACCEPTED, DROPPED, NO_ROOM, KEY_IS_FULL, OFFER_AGAIN, NEEDS_SEGMENT, CLOSED = Decision


class Admission:
    """Owns the capacity and overflow rules. It needs the lock, but for `offer_nested` and `take_dropped`."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.options = options = state.options
        self._dropped: deque[PendingBatch] = deque()
        """Dropped items wait here for the producer to release them, which may run users' code or do I/O."""
        self.disk_error: str | None = None
        """Why the spool refused the last item, if it did."""
        self.segment_wanted = (0, 0)
        """The number and the length of the last record that needed a new segment."""
        self._no_segment: str | None = None
        self.windows = WindowOpener(state)
        self._spool: SpoolAppender | None = None
        self._most_bytes = options.most_bytes
        self._oldest = OldestItemFinder(state.accumulator, state.stream)

    def use_spool(self, spool: SpoolAppender, make_slots: Callable[[SpooledWindow], Slots]) -> None:
        self._spool = spool
        self.windows.use_spool(spool, make_slots)

    def note_no_segment(self, why: str) -> None:
        """Have the next item that needs a segment find the spool full."""
        self._no_segment = why

    def forbid_windows(self) -> None:
        self.windows.forbid()
        self.state.close_window()

    def offer(self, entry: Entry, now: float, waiter: Waiter | None = None, urgent: bool = False) -> Decision:
        """Accept an item if the policy allows it now. `waiter` is None for a caller that cannot wait."""
        state = self.state
        if state.window is not None or state.nested:
            state.gather()
        if state.phase is not OPEN:
            return CLOSED
        state.reserved = 1
        ahead = state.producers.ahead_of(waiter) if state.producers.waiters else 0
        decision = self._place(entry, now, ahead, urgent, may_open_window=True)
        state.reserved = 0
        return decision

    def offer_parcel(
        self,
        parcel: Parcel[Any],
        entries: Sequence[Entry] | None,
        estimate: float,
        now: float,
        waiter: Waiter | None,
    ) -> Decision:
        """Accept as much of `parcel` as fits. `entries` is None if its items need no working out."""
        state = self.state
        state.gather()
        if state.phase is not OPEN:
            return CLOSED
        if parcel.kept and state.backlog.comes_first:
            return NO_ROOM  # a kept parcel is not spooled, so it cannot queue behind the items on disk
        ahead = state.producers.ahead_of(waiter)
        state.reserved = len(parcel.items) - parcel.accepted
        if entries is None:
            self._place_many(parcel, estimate, now, ahead)
        decision = ACCEPTED
        while parcel.accepted < len(parcel.items) and decision in (ACCEPTED, DROPPED):
            at = parcel.accepted
            entry = (
                entries[at]
                if entries
                else (parcel.items[at], None, 0, None, ParcelTag(parcel, [parcel.positions[at]]), estimate)
            )
            decision = self._place(entry, now, ahead, urgent=False, may_open_window=False)
            parcel.accepted += decision in (ACCEPTED, DROPPED)
        state.reserved = 0
        return decision

    def offer_nested(self, entry: Entry, now: float) -> Decision:
        """Accept an item while the state is half changed, by leaving it for the interrupted lock holder."""
        state = self.state
        if state.phase is not OPEN:
            return CLOSED
        if self.options.dir is not None or self.options.capacity_bytes is not None:
            return NO_ROOM
        window = state.window
        taken = state.held + state.reserved + len(state.nested) + (window.opening.size if window else 0)
        if taken + len(state.producers) >= self.options.capacity:
            return NO_ROOM
        item, key, size, _, tag, estimate = entry
        self.windows.withdraw_tickets()  # or a later item in the window would pass this one
        state.nested.append(NestedPut(item, key, size, tag, estimate, now))
        return ACCEPTED

    def start_waiting(self, waiter: Waiter, size: float) -> None:
        state = self.state
        state.producers_of_failing_keys.discard(waiter)
        state.producers.join(waiter, size)
        if not state.producer_blocked and not state.producers.ahead_of(waiter):
            state.producer_blocked = True
            if not state.lanes or self.options.keyed:
                state.wake_worker()

    def wait_for_key(self, waiter: Waiter) -> None:
        """Nothing wakes such a producer. It offers its item again after a short wait."""
        state = self.state
        state.producers_of_failing_keys.add(waiter)
        state.producers.leave(waiter)
        state.producers.wake_first()

    def stop_waiting(self, waiter: Waiter, waited: float, served: bool) -> None:
        state = self.state
        if waiter in state.producers.waiters or waiter in state.producers_of_failing_keys:
            state.producers_of_failing_keys.discard(waiter)
            state.counters.put_wait_max = max(state.counters.put_wait_max, waited)
            state.counters.histograms.put_wait_seconds.observe(waited)
            state.producers.leave(waiter, served=served)
            state.producer_blocked &= bool(state.producers.waiters)
            state.producers.wake_first()

    def batches_before(self, time: float) -> list[tuple[PendingBatch, Sequence[int]]]:
        """The pending batches that were opened by then, each with a copy of its numbers."""
        return [(batch, batch.numbers[:]) for batch in self._pending_batches() if batch.opened_at <= time]

    def correct_estimates(self, measured: Mapping[PendingBatch, tuple[int, float]]) -> None:
        """Take, for each batch, how many of its first items were measured, and their average bytes."""
        for batch in filter(measured.__contains__, self._pending_batches()):
            count, each = measured[batch]
            unmeasured = batch.estimate * (1 - count / max(len(batch), count))
            self.state.correct_estimate(batch, each * min(count, len(batch)) + unmeasured)
        self.state.producers.wake_first()

    def take_dropped(self) -> PendingBatch | None:
        try:
            return self._dropped.popleft() if self._dropped else None
        except IndexError:
            return None  # another producer took the last dropped batch

    def count_rejected(self) -> None:
        self.state.counters.rejected += 1

    def count_timed_out(self) -> None:
        self.state.counters.timed_out += 1

    def _pending_batches(self) -> Iterator[PendingBatch]:
        self.state.gather()
        return chain(self.state.in_flight(), self.state.accumulator.batches)

    def _room(self, ahead: float) -> float:
        state = self.state
        return self.options.capacity - state.held - state.backlog.count - len(state.nested) - ahead

    def _free_bytes(self, ahead: float) -> float:
        state = self.state
        return self._most_bytes - state.held_bytes - (sum(state.producers.waiters.values()) if ahead else 0)

    def _bytes_fit(self, size: float, ahead: float) -> bool:
        """An item that is over the default bound by itself is taken when nothing else is held."""
        return size <= self._free_bytes(ahead) or not (self.state.held or ahead)

    def _place(self, entry: Entry, now: float, ahead: float, urgent: bool, may_open_window: bool) -> Decision:
        state = self.state
        item, key, size, payload, tag, estimate = entry
        needed = size if self.options.capacity_bytes else estimate
        decision = ACCEPTED
        # A source that keeps its items gives them in order, so to refuse one would hold up every key.
        if state.failing_keys.held and state.failing_keys.has_no_room(key, needed, now) and not is_kept(tag):
            if not self.options.overflow.startswith("drop"):
                return KEY_IS_FULL
            if self.options.overflow == "drop_newest" or not self._evict_of_key(key, needed, now):
                return self._drop(item, tag)
            decision = DROPPED
        fits = self._room(ahead) >= 1 and self._bytes_fit(needed, ahead)
        if not fits:
            state.out_of_room = True
            policy = "block" if is_kept(tag) or isinstance(payload, str) else self.options.overflow
            if policy == "drop_newest" or (policy == "drop_oldest" and not self._evict_for(needed)):
                return self._drop(item, tag)
            if policy == "drop_oldest":
                decision, fits = DROPPED, True
            elif policy != "spill" or ahead == math.inf:
                return NO_ROOM
        number = state.next_number
        state.next_number = number + 1
        numbered = tag._replace(first=number) if type(tag) is ParcelTag else tag
        if isinstance(payload, bytes) and not self._append(number, payload, ahead):
            state.next_number = number  # a small segment has few slots, so none is wasted
            if self.disk_error is None:
                return NEEDS_SEGMENT
            state.out_of_room = True
            policy = self.options.overflow
            if policy == "drop_oldest" and self.disk_error == AT_MAX_DISK and self._evict_for(0):
                return OFFER_AGAIN
            return self._drop(item, tag) if policy.startswith("drop") else NO_ROOM
        batch = None
        if isinstance(payload, str):
            state.mark_dead(item, state.stream, number, numbered, "bad_item", payload, now)
        elif payload is not None and (state.backlog.comes_first or not fits):
            state.backlog.spill(number, numbered, now)
            state.counters.spilled += 1
            state.producer_blocked = True
            if state.backlog.count == 1:
                state.wake_worker()
        else:
            batch = state.accumulator.open_batch(state.stream, key, size, now, number)
            state.hold(batch, item, number, size, numbered, estimate)
            if urgent and batch.trigger is None:
                state.accumulator.mark_ready(batch, "flush")
        state.counters.accepted += 1
        state.redo = None
        # With producers waiting, a window would let new producers pass them.
        if (
            may_open_window
            and batch is not None
            and (tag is None or payload is None)
            and (ahead or not state.producers.waiters)
        ):
            self.windows.open(batch, size, estimate, now, self._free_for_window)
        return decision

    def _append(self, number: int, payload: bytes, ahead: float) -> bool:
        """If it fails, `disk_error` says why, or is None when a new segment would do."""
        assert self._spool is not None
        state, spool = self.state, self._spool
        if ahead and self.disk_error:
            return False

        def discard_unless_held() -> None:
            last_numbers = (batch.numbers[: len(batch)][-1:] for batch in state.accumulator.batches)
            if state.backlog.own.stored == stored and not any(number in last for last in last_numbers):
                spool.discard(number)

        stored = state.backlog.own.stored
        state.redo = discard_unless_held
        no_segment, self._no_segment = self._no_segment, None
        if spool.try_append(number, payload):
            self.disk_error = None
            return True
        state.redo = None
        try:
            spool.check_room(len(payload))
            self.segment_wanted, self.disk_error = (number, len(payload)), no_segment
        except SpoolFull as full:
            self.disk_error = str(full)
        return False

    def _place_many(self, parcel: Parcel[Any], estimate: float, now: float, ahead: float) -> None:
        state = self.state
        fitting = self._free_bytes(ahead) / estimate if estimate else math.inf
        if (count := int(max(min(self._room(ahead), fitting, len(parcel.items) - parcel.accepted), 0))) < 1:
            return
        stop = parcel.accepted + count
        while parcel.accepted < stop:
            first = state.next_number
            batch = state.accumulator.open_batch(state.stream, None, 0, now, first)
            count = min(stop - parcel.accepted, state.accumulator.batch_size - len(batch))
            which = slice(parcel.accepted, parcel.accepted + count)
            state.next_number += count
            batch.number_from(len(batch), first, count)
            tag = ParcelTag(parcel, parcel.positions[which], first)
            batch.tags.update(zip(range(first, first + count), repeat(tag)))
            batch.estimate += estimate * count
            batch.items += parcel.items[which]
            parcel.accepted += count
            state.counters.accepted += count
            state.grow(count, estimate * count)
            state.accumulator.grew(batch)

    def _free_for_window(self) -> tuple[float, float]:
        waiting = len(self.state.producers.waiters)
        return self._room(waiting), self._free_bytes(waiting)

    def _drop(self, item: Any, tag: Tag | None) -> Decision:
        state = self.state
        batch = PendingBatch(0, "", None, 0, 0, [item], [0], tags={} if tag is None else {0: tag})
        state.counters.dropped += 1
        state.counters.accepted += 1
        resolve_receipts(batch, "was dropped")
        self._dropped.append(batch)
        return DROPPED

    def _evict_for(self, size: float) -> bool:
        """Drop the oldest queued items to make room, unless even that would not be enough."""
        state = self.state
        if size > self._free_bytes(0) and (state.lanes or state.failed):
            in_flight = sum(map(state.bytes_of, state.in_flight()))
            if in_flight + size > self._most_bytes:
                return False
        while (batch := self._oldest.find()) is not None and not batch.is_kept():
            self._evict(batch)
            if self._bytes_fit(size, 0):
                return True
        return False

    def _evict_of_key(self, key: Hashable, size: float, now: float) -> bool:
        """Drop a failing key's oldest items, to make up for an item of `size` or to fit its share."""
        state = self.state
        target = state.held_bytes - size
        while (batch := state.accumulator.first_of(key)) is not None and not batch.is_kept():
            self._evict(batch)
            if state.held_bytes <= target or not state.failing_keys.has_no_room(key, size, now):
                return True
        return False

    def _evict(self, batch: PendingBatch) -> None:
        state = self.state
        gone, keep, dropped = batch.part(slice(1)), len(batch) - 1, state.counters.dropped + 1
        gone.tags = {number: batch.tags[number] for number in gone.numbers if number in batch.tags}

        def evict() -> None:
            batch.keep_last(keep)
            batch.tags.pop(gone.numbers[0], None)
            state.counters.dropped = dropped
            state.release(gone, "was dropped")
            if gone not in self._dropped:
                self._dropped.append(gone)

        state.redo = evict
        evict()
        state.redo = None
        if not keep:
            state.accumulator.remove(batch)
