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
from forebay.waiting import Guard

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
        self.slots: Slots = self._row
        self.tickets = _TICKETS[-size:]
        self.lot = lot
        self.size = size
        self.start = len(lot.items)
        self.first = first
        self.accepted_before = accepted_before

    def close(self) -> int:
        """Move what was stored into the lot, and say how many numbers that took. Twice is harmless."""
        blank = self._blank()
        if blank is None and not self._popped:
            return self._hand_over(self._row)  # only unfilled slots keep the blank alive, so none is left
        self._popped.extend(map(list.pop, repeat(self._row, len(self._row))))
        return self._hand_over([item for item in reversed(self._popped) if item is not blank])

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
        guard: Guard,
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
