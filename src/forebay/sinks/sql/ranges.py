"""The numbers that the ledger has recorded for a stream, and their stored form."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import sub

from forebay.model.ranges import Ranges


class Recorded(Ranges):
    """The numbers of one stream's items that have been written."""

    __slots__ = ()

    def __len__(self) -> int:
        """The number of ranges."""
        return len(self.edges) // 2

    def record(self, first: int, last: int) -> Sequence[int]:
        """Add `first` to `last`, inclusive, and give those of them that were there already."""
        edges = self.edges
        if not edges or first > edges[-1]:
            edges += first, last + 1
            return ()
        # The edges alternate between starts and ends, so an odd index is inside a range.
        at = bisect_right(edges, first)
        overlaps = at % 2 or (at < len(edges) and edges[at] <= last)
        there = [number for number in range(first, last + 1) if number in self] if overlaps else ()
        self.add(first, last + 1)
        return there

    def split(self, most: int) -> list[Recorded]:
        """Parts of up to `most` ranges. They are equal in size, or a full page would split at each write."""
        count = len(self)
        parts = max(-(-count // most), 1)
        cuts = [2 * (count * part // parts) for part in range(parts + 1)]
        return [Recorded(self.edges[cuts[part] : cuts[part + 1]]) for part in range(parts)]

    def dumps(self) -> str:
        """A JSON array: the first number, then by turns the length of a range and of the gap after it."""
        return json.dumps(list(map(sub, self.edges, [0, *self.edges])), separators=(",", ":"))

    @classmethod
    def loads(cls, texts: Iterable[str | bytes]) -> Recorded:
        """Join what `dumps` gave for each part of a `split`."""
        joined = cls()
        for text in texts:
            joined.edges += accumulate(json.loads(text))
        return joined
