"""Sets of whole numbers that come in runs."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence


class Ranges:
    """A set whose size in memory follows its number of runs. Each change is one step, safe from Ctrl-C."""

    __slots__ = ("edges",)

    def __init__(self, edges: Iterable[int] = ()) -> None:
        self.edges = list(edges)  # start, stop, start, stop...

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.edges, number) % 2 == 1

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            low, high = bisect_left(self.edges, start), bisect_right(self.edges, stop)
            self.edges[low:high] = [start] * (1 - low % 2) + [stop] * (1 - high % 2)

    def first_missing(self, start: int) -> int:
        """The lowest number from `start` up that is not in the set."""
        index = bisect_right(self.edges, start)
        return self.edges[index] if index % 2 else start


def runs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """Strictly ascending numbers as (start, stop) pairs."""
    if not numbers:
        return []
    start = stop = numbers[0]
    if numbers[-1] - start == len(numbers) - 1:
        return [(start, numbers[-1] + 1)]
    found = []
    for number in numbers:
        if number > stop:
            found.append((start, stop))
            start = number
        stop = number + 1
    return [*found, (start, stop)]
