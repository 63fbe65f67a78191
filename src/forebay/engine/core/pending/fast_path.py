"""The lock-free way in: a *window* of slots that producers fill without going through admission.

Admission reserves room and opens a window on a batch. A producer pops a ticket, which is a slot's index, and
stores its item in that slot. The item is accepted the moment it is stored. Closing the window pops the
slots, so a store either lands before its slot is popped, or raises IndexError, which sends the producer to
admission.

What must stay true: each of those steps is a single call into C. Then neither an interrupt nor the lack of a
GIL can come between its parts, and no lock is needed.

Nothing measures an item as it is stored, so the window counts each at the estimate of the item that opened
it. Every so often a ticket is a *checkpoint*: an object that gives its index only if items are still coming
too fast to be large (`engine.memory`), and otherwise raises IndexError. It is asked before the store begins.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from operator import index, is_, itemgetter, setitem
from typing import Any, Protocol, SupportsIndex

from forebay.engine.core.pending.accumulator import Accumulator
from forebay.engine.core.pending_batch import PendingBatch
from forebay.model.options import Options
from forebay.waiting.receipt import Receipt

LARGEST = 1024
"""Closing early costs time for every slot, used or not."""

CHECK_EVERY = 48
MEASURED_WINDOW_SECONDS = 0.002

TICKETS: list[SupportsIndex] = list(reversed(range(LARGEST)))


@dataclass(slots=True)
class Opening:
    size: int
    """How many slots."""
    tickets: list[SupportsIndex]
    """One for each, the first slot's last."""
    first: int
    """The number that the first item stored will get."""
    accepted_before: int
    estimate: float
    """Of each item's memory, or 0 if the default bound in bytes does not apply."""


@dataclass(slots=True)
class Stored:
    items: Sequence[Any]
    numbers_used: int
    bytes: float


class Slots(Protocol):
    def __setitem__(self, ticket: SupportsIndex, item: Any, /) -> None: ...


class _Empty:
    __slots__ = ("__weakref__",)


class Window:
    """Owns the items stored since it opened. Storing needs no lock; opening and closing do."""

    __slots__ = (
        "_empty",
        "_items",
        "_popped",
        "_receipts",
        "_start",
        "batch",
        "opening",
        "slots",
        "tickets",
    )

    def __init__(self, batch: PendingBatch, opening: Opening) -> None:
        self._items: list[Any] = [_Empty()] * opening.size
        self._empty = weakref.ref(self._items[0])
        self._popped: list[Any] = []
        self._receipts: dict[int, Receipt[Any]] = {}
        self.slots: Slots = self._items
        self.tickets = opening.tickets
        self.batch = batch
        self.opening = opening
        self._start = len(batch.items), batch.estimate

    def store_many(self, items: Sequence[Any], stored: list[None]) -> None:
        """Take items, from the place `len(stored)` on, for as long as there are slots.

        `stored` grows in the same call into C that stores each item, so no interrupt can make it wrong.
        """
        some = items[len(stored) : len(stored) + len(self.tickets)]
        tickets = map(list.pop, repeat(self.tickets, len(some)))
        with suppress(IndexError):
            stored.extend(map(setitem, repeat(self.slots), tickets, some))  # type: ignore[arg-type]

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        """Take an item that has a receipt, if there is a slot for it."""
        try:
            ticket = index(self.tickets.pop())
            self._receipts[ticket] = receipt  # the receipt counts only if the item is stored too
            self._items[ticket] = item
        except IndexError:
            return False
        return True

    def close(self) -> Stored:
        """Queue what was stored. Doing it twice is harmless."""
        slots, items = self._take_items()
        if self._receipts:
            filled = (
                range(len(slots))
                if slots is items
                else [at for at, item in enumerate(slots) if type(item) is not _Empty]
            )
            found = enumerate(map(self._receipts.get, filled), self.opening.first)
            self.batch.tags.update(filter(itemgetter(1), found))  # type: ignore[arg-type]
        self._move_to_batch(items, estimate := self.opening.estimate * len(items))
        return Stored(items, len(items), estimate)

    def _take_items(self) -> tuple[list[Any], list[Any]]:
        """The slots that may have been used, and the items in them."""
        items = slots = self._items
        if (empty := self._empty()) is not None:  # only unfilled slots keep the placeholder alive
            self._popped.extend(map(list.pop, repeat(slots, len(slots))))
        if self._popped:
            slots = self._popped[len(self.tickets) :][::-1]
            if empty is not None and any(map(is_, slots, repeat(empty))):
                return slots, [item for item in slots if item is not empty]
            items = slots
        return slots, items

    def _move_to_batch(self, items: list[Any], estimate: float) -> None:
        count_before, estimate_before = self._start
        self.batch.number_from(count_before, self.opening.first, len(items))
        self.batch.estimate = estimate_before + estimate
        self.batch.items[count_before:] = items


class MeasuredWindow(Window):
    """With `key` or `size`, a slot holds an item with its key and size, and closing sorts them into batches.

    Until then nobody can see that a batch is full, so a worker closes it within `MEASURED_WINDOW_SECONDS`.
    """

    __slots__ = ("_accumulator", "_opened_at", "_options")

    def __init__(
        self, batch: PendingBatch, opening: Opening, options: Options, accumulator: Accumulator, now: float
    ) -> None:
        super().__init__(batch, opening)
        self._options, self._accumulator, self._opened_at = options, accumulator, now

    def measure_with(self, make_slots: Callable[[list[Any], float], Slots], largest: float) -> None:
        """The slots call the user's functions, and raise IndexError for a size over `largest`."""
        self.slots = make_slots(self._items, largest)

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        return False

    def close(self) -> Stored:
        if not (entries := self._take_items()[1]):
            return Stored([], 0, 0)
        items, keys, sizes = zip(*entries, strict=True)
        sizes = () if self._options.size is None else sizes
        first, estimate = self.opening.first, self.opening.estimate
        if not self._options.keyed:
            self._accumulator.extend(
                None, items, range(first, first + len(items)), sizes, estimate, first, self._opened_at
            )
        else:
            groups: defaultdict[Hashable, list[int]] = defaultdict(list)
            for number, key in enumerate(keys, first):
                groups[key].append(number)
            for key, numbers in groups.items():
                some = [items[number - first] for number in numbers]
                their_sizes = [sizes[number - first] for number in numbers] if sizes else ()
                self._accumulator.extend(key, some, numbers, their_sizes, estimate, first, self._opened_at)
        return Stored(
            items, len(items), sum(sizes) if self._options.capacity_bytes else estimate * len(items)
        )


class SpoolAppender(Protocol):
    """All that the core may do to the spool. None of it does I/O."""

    @property
    def try_append(self) -> Callable[[int, bytes], bool]: ...
    def check_room(self, length: int, /) -> None: ...
    def discard(self, number: int, /) -> None: ...


class SpooledWindow(Window):
    """With `dir`, a store also appends to the spool. That needs the lock, but skips admission's checks.

    `make_slots` gives the object that producers store into. It encodes the item, takes the lock and calls
    `store`.
    """

    __slots__ = ("_bytes", "_most_bytes", "_open", "_spool", "_trying")

    def __init__(
        self,
        batch: PendingBatch,
        opening: Opening,
        most_bytes: float,
        spool: SpoolAppender,
        make_slots: Callable[[SpooledWindow], Slots],
    ) -> None:
        super().__init__(batch, opening)
        self._bytes, self._most_bytes = 0, most_bytes
        self._items.clear()
        self.slots = make_slots(self)
        self._spool = spool
        self._open = True
        self._trying = -1

    def store(self, item: Any, payload: bytes) -> bool:
        if not self._open or (total := self._bytes + len(payload)) > self._most_bytes:
            return False
        self._trying = number = self.opening.first + len(self._items)
        if not self._spool.try_append(number, payload):
            self._trying = -1
            return False
        self._bytes = total
        self._items.append(item)
        return True

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        return False

    def close(self) -> Stored:
        self._open = False
        self.slots = []  # no cycle is left to keep the items alive
        self._move_to_batch(self._items, self._bytes)
        # An append that was interrupted has used up its number.
        if interrupted := self._trying == self.opening.first + len(self._items):
            self._spool.discard(self._trying)
        return Stored(self._items, len(self._items) + interrupted, self._bytes)
