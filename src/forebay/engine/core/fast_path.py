"""The lock-free way in: a *window* of slots that producers fill without going through admission.

Admission reserves room and opens a window on a batch. A producer pops a ticket, which is a slot's index, and
stores its item in that slot. The item is accepted the moment it is stored. Closing the window pops the
slots, so a store either lands before its slot is popped, or raises IndexError, which sends the producer to
admission.

What must stay true: each of those steps is a single call into C. Then neither an interrupt nor the lack of a
GIL can come between its parts, and no lock is needed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import repeat
from typing import Any, Protocol

from forebay.engine.core.pending_batch import PendingBatch
from forebay.waiting.receipt import Receipt

LARGEST = 1024
"""Closing early costs time for every slot, used or not."""

_TICKETS = list(reversed(range(LARGEST)))


class Slots(Protocol):
    def __setitem__(self, ticket: int, item: Any, /) -> None: ...


class _Empty:
    __slots__ = ("__weakref__",)


class Window:
    """Owns the items stored since it opened. Storing needs no lock; opening and closing do."""

    __slots__ = (
        "_empty",
        "_items",
        "_popped",
        "_receipts",
        "accepted_before",
        "batch",
        "first",
        "size",
        "slots",
        "start",
        "tickets",
    )

    def __init__(self, batch: PendingBatch, size: int, first: int, accepted_before: int) -> None:
        """`first` is the number that the first item stored will get."""
        self._items: list[Any] = [_Empty()] * size
        self._empty = weakref.ref(self._items[0])
        self._popped: list[Any] = []
        self._receipts: dict[int, Receipt[Any]] = {}
        self.slots: Slots = self._items
        self.tickets = _TICKETS[-size:]
        self.batch = batch
        self.size = size
        self.start = len(batch.items)
        self.first = first
        self.accepted_before = accepted_before

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        """Take an item that has a receipt, if there is a slot for it."""
        try:
            ticket = self.tickets.pop()
            self._receipts[ticket] = receipt  # it counts only if the store lands
            self._items[ticket] = item
        except IndexError:
            return False
        return True

    def close(self) -> int:
        """Move what was stored into the batch, and say how many numbers that took. Twice is harmless."""
        items = row = self._items
        if (empty := self._empty()) is not None:  # only unfilled slots keep it alive
            self._popped.extend(map(list.pop, repeat(row, len(row))))
        if self._popped:
            row = self._popped[::-1][: self.size - len(self.tickets)]
            items = row if empty is None else [item for item in row if item is not empty]
        if self._receipts:
            whole = len(items) == len(row)
            filled = range(len(row)) if whole else [at for at, item in enumerate(row) if item is not empty]
            found = enumerate(map(self._receipts.get, filled), self.first)
            self.batch.tags.update({number: receipt for number, receipt in found if receipt is not None})
        return self._move_to_batch(items)

    def _move_to_batch(self, items: list[Any]) -> int:
        self.batch.number_from(self.start, self.first, len(items))
        self.batch.items[self.start :] = items
        return len(items)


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

    __slots__ = ("_open", "_spool", "_trying")

    def __init__(
        self,
        batch: PendingBatch,
        size: int,
        first: int,
        accepted_before: int,
        spool: SpoolAppender,
        make_slots: Callable[[SpooledWindow], Slots],
    ) -> None:
        super().__init__(batch, size, first, accepted_before)
        self._items.clear()
        self.slots = make_slots(self)
        self._spool = spool
        self._open = True
        self._trying = -1

    def store(self, item: Any, payload: bytes) -> bool:
        if not self._open:
            return False
        self._trying = number = self.first + len(self._items)
        if not self._spool.try_append(number, payload):
            self._trying = -1
            return False
        self._items.append(item)
        return True

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        return False

    def close(self) -> int:
        self._open = False
        self.slots = []  # no cycle is left to keep the items alive
        taken = self._move_to_batch(self._items)
        if self._trying == self.first + taken:  # it was interrupted, so its number is used up
            self._spool.discard(self._trying)
            return taken + 1
        return taken
