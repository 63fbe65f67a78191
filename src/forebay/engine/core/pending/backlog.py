"""A count of the items that are held on disk alone. The spool has the items themselves."""

from __future__ import annotations

import math
from bisect import insort
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from forebay.engine.core.pending_batch import Tag

_AGE_RESOLUTION = 1.0


@dataclass(eq=False, slots=True)
class StreamBacklog:
    """One stream's items on disk: `stored - loaded` of them, from number `start` on. It needs the lock."""

    stream: str
    start: int = 0
    stored: int = 0
    loaded: int = 0
    already_dead: set[int] = field(default_factory=set)
    """Items that became dead letters just before their process died. They are skipped when read back."""
    times: deque[tuple[int, float]] = field(default_factory=deque)
    """When the item with each count was stored, about one a second."""
    crashed_below: int = 0
    """An item numbered below this may have killed a process."""
    order: float = math.inf
    """Of the adopted streams, the one with the lowest is loaded first."""

    def note_time(self, now: float) -> None:
        if self.stored == self.loaded:
            self.times.clear()
        if not self.times or now - self.times[-1][1] >= _AGE_RESOLUTION:
            self.times.append((self.stored, now))

    def oldest_time(self) -> float:
        while len(self.times) > 1 and self.times[1][0] <= self.loaded:
            self.times.popleft()
        return self.times[0][1]


class Backlog:
    """Owns the counts for adopted streams, in their `order`, then this process's. It needs the lock."""

    def __init__(self, stream: str) -> None:
        self.own = StreamBacklog(stream)
        self.count = 0
        self.loaded = 0
        """How many items have been loaded, from all streams."""
        self.tags: dict[int, Tag] = {}
        """Those of this process's items, by number."""
        self.counting = False
        """What earlier processes left is still being counted. It goes before this process's items."""
        self.elsewhere_since = math.inf
        """Since when another process has held items that must go before this one's. Infinite if none does."""
        self._adopted: list[StreamBacklog] = []

    @property
    def comes_first(self) -> bool:
        """Whether a new item must wait on disk for its turn."""
        return self.count > 0 or self.counting

    def streams(self) -> list[StreamBacklog]:
        self._adopted = [each for each in self._adopted if each.loaded < each.stored]
        return [*self._adopted, self.own] if self.own.loaded < self.own.stored else self._adopted[:]

    @property
    def has_adopted(self) -> bool:
        return self.count > self.own.stored - self.own.loaded

    def adopt(
        self,
        stream: str,
        count: int,
        already_dead: set[int],
        now: float,
        order: float = math.inf,
        crashed_below: int = 0,
    ) -> None:
        times = deque([(0, now)])
        adopted = StreamBacklog(
            stream,
            stored=count,
            already_dead=already_dead,
            times=times,
            crashed_below=crashed_below,
            order=order,
        )
        insort(self._adopted, adopted, key=attrgetter("order"))
        self.count += count

    def set_counting(self, counting: bool) -> None:
        self.counting = counting

    def set_held_elsewhere(self, is_held: bool, now: float) -> None:
        self.elsewhere_since = min(self.elsewhere_since, now) if is_held else math.inf

    def advance(self, backlog: StreamBacklog, count: int, start: int) -> None:
        """Note that `count` items of a stream have left the backlog, and that the rest begin at `start`."""
        backlog.start = start
        backlog.loaded += count
        self.count -= count
        self.loaded += count

    def spill(self, number: int, tag: Tag | None, now: float) -> None:
        own = self.own
        if tag is not None:
            self.tags[number] = tag
        if own.stored == own.loaded:
            own.start = number
        own.note_time(now)
        own.stored += 1
        self.count += 1

    def recount(self) -> None:
        self.count = sum(each.stored - each.loaded for each in self.streams())
