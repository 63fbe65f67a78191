"""The fast way in: a row of slots that producers fill without taking a lock.

The locked path sets aside room and opens a window onto a lot. A producer draws a ticket and stores its
item in that slot, and the store is the acceptance. Closing pops the slots, so a store either lands before
its slot is popped or raises IndexError, which sends the producer down the locked path. Each of these steps
is a single call into C, so neither an interrupt nor the lack of a GIL can come between its parts.
"""

from __future__ import annotations

from itertools import count, repeat
from typing import Any

from forebay.engine.lot import Lot

LARGEST = 512
"""Closing costs time for every slot, used or not."""

_EMPTY = object()


class Window:
    __slots__ = ("_popped", "accepted_before", "first_number", "lot", "size", "slots", "start", "tickets")

    def __init__(self, lot: Lot, size: int, first_number: int, accepted_before: int) -> None:
        self.slots: list[Any] = [_EMPTY] * size
        self.tickets = count()
        self.lot = lot
        self.size = size
        self.start = len(lot)
        self.first_number = first_number
        self.accepted_before = accepted_before
        self._popped: list[Any] = []

    def close(self) -> int:
        """Move what was stored into the lot, and say how much. Doing it twice is harmless."""
        self._popped.extend(map(list.pop, repeat(self.slots, len(self.slots))))
        empty = _EMPTY
        items = [item for item in reversed(self._popped) if item is not empty]
        self.lot.numbers[self.start :] = range(self.first_number, self.first_number + len(items))
        self.lot.items[self.start :] = items
        return len(items)
