"""A tally of the items that are held on disk alone. The spool has the items themselves."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

_AGE_RESOLUTION = 1.0


@dataclass(eq=False, slots=True)
class Shelf:
    """One stream's items on disk: `stored - loaded` of them, from number `start` on."""

    stream: str
    start: int = 0
    stored: int = 0
    loaded: int = 0
    buried: set[int] = field(default_factory=set)
    """Items that became dead letters just before their process died."""
    marks: deque[tuple[int, float]] = field(default_factory=deque)
    """When the item with each count was stored, about one a second."""

    def note_time(self, now: float) -> None:
        if self.stored == self.loaded:
            self.marks.clear()
        if not self.marks or now - self.marks[-1][1] >= _AGE_RESOLUTION:
            self.marks.append((self.stored, now))

    def born(self) -> float:
        while len(self.marks) > 1 and self.marks[1][0] <= self.loaded:
            self.marks.popleft()
        return self.marks[0][1]


class Backlog:
    """Adopted streams in the order adopted, and then this process's own."""

    def __init__(self, stream: str) -> None:
        self.own = Shelf(stream)
        self.count = 0
        self._adopted: list[Shelf] = []

    def shelves(self) -> list[Shelf]:
        self._adopted = [shelf for shelf in self._adopted if shelf.loaded < shelf.stored]
        return [*self._adopted, self.own] if self.own.loaded < self.own.stored else self._adopted[:]

    def adopt(self, stream: str, count: int, buried: set[int], now: float) -> None:
        self._adopted.append(Shelf(stream, stored=count, buried=buried, marks=deque([(0, now)])))
        self.count += count

    def spill(self, number: int, now: float) -> None:
        own = self.own
        if own.stored == own.loaded:
            own.start = number
        own.note_time(now)
        own.stored += 1
        self.count += 1

    def recount(self) -> None:
        self.count = sum(shelf.stored - shelf.loaded for shelf in self.shelves())
