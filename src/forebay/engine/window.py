"""The fast way in: a row of slots that producers fill without going through the intake.

The intake sets aside room and opens a window onto a lot. A producer draws a ticket and stores its item in
that slot, and the store is the acceptance. Closing pops the slots, so a store either lands before its slot
is popped or raises IndexError, which sends the producer to the intake. Each of these steps is a single call
into C, so neither an interrupt nor the lack of a GIL can come between its parts, and no lock is needed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from itertools import repeat
from typing import Any, Protocol

from forebay.engine.lot import Lot
from forebay.storage.spool import Spool, SpoolFull
from forebay.waiting import InterruptSafeLock
from forebay.waiting.receipt import Receipt

LARGEST = 1024
"""Closing early costs time for every slot, used or not."""

_TICKETS = list(reversed(range(LARGEST)))


class Slots(Protocol):
    def __setitem__(self, ticket: int, item: Any, /) -> None: ...


class _Blank:
    __slots__ = ("__weakref__",)


class Window:
    __slots__ = (
        "_blank",
        "_popped",
        "_receipts",
        "_row",
        "accepted_before",
        "first",
        "lot",
        "size",
        "slots",
        "start",
        "tickets",
    )

    def __init__(self, lot: Lot, size: int, first: int, accepted_before: int) -> None:
        """`first` is the number that the first item stored will get."""
        self._row: list[Any] = [_Blank()] * size
        self._blank = weakref.ref(self._row[0])
        self._popped: list[Any] = []
        self._receipts: dict[int, Receipt[Any]] = {}
        self.slots: Slots = self._row
        self.tickets = _TICKETS[-size:]
        self.lot = lot
        self.size = size
        self.start = len(lot.items)
        self.first = first
        self.accepted_before = accepted_before

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        """Take an item that has a receipt, if there is a slot for it."""
        try:
            ticket = self.tickets.pop()
            self._receipts[ticket] = receipt  # it counts only if the store lands
            self._row[ticket] = item
        except IndexError:
            return False
        return True

    def close(self) -> int:
        """Move what was stored into the lot, and say how many numbers that took. Twice is harmless."""
        items = row = self._row
        if (blank := self._blank()) is not None:  # only unfilled slots keep it alive
            self._popped.extend(map(list.pop, repeat(row, len(row))))
        if self._popped:
            row = self._popped[::-1][: self.size - len(self.tickets)]
            items = row if blank is None else [item for item in row if item is not blank]
        if self._receipts:
            whole = len(items) == len(row)
            filled = range(len(row)) if whole else [at for at, item in enumerate(row) if item is not blank]
            found = enumerate(map(self._receipts.get, filled), self.first)
            self.lot.tags.update({number: receipt for number, receipt in found if receipt is not None})
        return self._hand_over(items)

    def _hand_over(self, items: list[Any]) -> int:
        self.lot.number_from(self.start, self.first, len(items))
        self.lot.items[self.start :] = items
        return len(items)


class SpooledWindow(Window):
    """With `dir`, a store also appends to the spool. That needs the lock, but none of the intake's sums."""

    __slots__ = ("_encode", "_guard", "_open", "_spool", "_trying")

    def __init__(
        self,
        lot: Lot,
        size: int,
        first: int,
        accepted_before: int,
        guard: InterruptSafeLock,
        spool: Spool,
        encode: Callable[[Any], bytes],
    ) -> None:
        super().__init__(lot, size, first, accepted_before)
        self._row.clear()
        self.slots = self
        self._guard = guard
        self._spool = spool
        self._encode = encode
        self._open = True
        self._trying = -1

    def __setitem__(self, ticket: int, item: Any) -> None:
        if self._guard.held_here() or not self._guard.run(self._store, item, self._encode(item)):
            raise IndexError

    def store_with(self, item: Any, receipt: Receipt[Any]) -> bool:
        return False

    def close(self) -> int:
        self._open = False
        self.slots = []  # no cycle is left to keep the items alive
        taken = self._hand_over(self._row)
        if self._trying == self.first + taken:  # it was refused or interrupted, so its number is spent
            self._spool.discard(self._trying)
            return taken + 1
        return taken

    def _store(self, item: Any, payload: bytes) -> bool:
        if not self._open:
            return False
        self._trying = number = self.first + len(self._row)
        try:
            self._spool.append(number, payload)
        except SpoolFull:
            return False
        self._row.append(item)
        return True
