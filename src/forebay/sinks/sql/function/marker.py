"""Rows of the ledger that say which items the user's `write` is being called with.

They are added before the call and deleted after it, in the same transaction. So they remain only if `write`
has committed, and they then keep those items from being written again, however a later batch is cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any

from forebay.model.batch import spans_of
from forebay.sinks.sql.ledger import RANGES_PER_PAGE, Claim, Ledger
from forebay.sinks.sql.ranges import Recorded


class Marker:
    """The statements for the marker of a batch's items, but for those at the places `skip`.

    Each row holds some of the batch's numbers, and its `low` is the highest of them. So concurrent batches
    lock different rows, and a new batch reads none of the markers that older batches have left.
    """

    def __init__(self, ledger: Ledger, claim: Claim, skip: frozenset[int]) -> None:
        self._ledger, self._retry_id = ledger, claim.retry_id
        every = ((stream, number) for stream, first, last in claim.spans for number in range(first, last + 1))
        self._items = [item for place, item in enumerate(every) if place not in skip]
        self._numbers = defaultdict[str, Recorded](Recorded)
        for stream, first, last in spans_of(sorted(self._items)):
            self._numbers[stream].record(first, last)
        self._rows = {
            marker_stream(stream, claim.retry_id): {
                part.edges[-1] - 1: part.dumps() for part in numbers.split(RANGES_PER_PAGE)
            }
            for stream, numbers in self._numbers.items()
        }

    def add(self) -> list[str]:
        rows = ((stream, *row) for stream, rows in self._rows.items() for row in rows.items())
        return [self._ledger.put_pages(rows)]

    def delete(self) -> list[str]:
        return [self._ledger.delete_pages(stream, rows) for stream, rows in self._rows.items()]

    def read(self) -> list[str]:
        """Queries for the markers that may hold any of the batch's numbers."""
        return [
            f"SELECT {index}, ranges {self._ledger.pages(marker_stream(stream, self._retry_id))} "
            f"AND low >= {numbers.edges[0]}"
            for index, (stream, numbers) in enumerate(self._numbers.items())
        ]

    def count_marked(self, answer: Iterable[Sequence[Any]]) -> int:
        """How many of the items are in the rows that `read` gave."""
        streams, found = list(self._numbers), defaultdict[str, Recorded](Recorded)
        for index, text in answer:
            edges = Recorded.loads([text]).edges
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                found[streams[index]].add(start, end)
        return sum(number in found[stream] for stream, number in self._items) if found else 0


def marker_stream(stream: str, retry_id: str = "") -> str:
    """Each retry of dead letters has markers of its own, since it is meant to write items that are marked."""
    return "forebay.open:" + blake2b(f"{retry_id}:{stream}".encode(), digest_size=16).hexdigest()
