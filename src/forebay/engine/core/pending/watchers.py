"""The callers of `flush` and `close`, who are woken as items are settled."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from forebay.waiting import Waiter, wake_all

Goal: TypeAlias = tuple[Literal["loaded", "settled"], int]
"""That this many items have been loaded from disk, or that every batch up to this serial is settled."""


class Watchers:
    """Owns the waiters. Every method needs the lock.

    A waiter with a goal is not woken until the goal is reached. Otherwise each batch would wake every caller
    of `flush`, and the cost would grow with the square of their number.
    """

    def __init__(self) -> None:
        self._goals: dict[Waiter, Goal | None] = {}
        self._without_goal: dict[Waiter, None] = {}
        self._by_goal: dict[str, list[tuple[int, int, Waiter]]] = {"loaded": [], "settled": []}
        """Nearest goal first. The waiter's `id` breaks ties."""

    def __len__(self) -> int:
        return len(self._goals)

    def __iter__(self) -> Iterator[Waiter]:
        return iter(self._goals)

    def __contains__(self, waiter: Waiter) -> bool:
        return waiter in self._goals

    def add(self, waiter: Waiter, goal: Goal | None) -> None:
        self.remove(waiter)
        self._goals[waiter] = goal
        if goal is None:
            self._without_goal[waiter] = None
        else:
            insort(self._by_goal[goal[0]], (goal[1], id(waiter), waiter))

    def remove(self, waiter: Waiter) -> None:
        self._without_goal.pop(waiter, None)
        if (goal := self._goals.get(waiter)) is not None:
            line = self._by_goal[goal[0]]
            at = bisect_left(line, (goal[1], id(waiter)))
            if at < len(line) and line[at][2] is waiter:
                del line[at]
        self._goals.pop(waiter, None)

    def wake(self, is_reached: Callable[[Goal], bool]) -> None:
        for line in self._by_goal.values():
            while line and (goal := self._goals[waiter := line[0][2]]) is not None and is_reached(goal):
                self._without_goal[waiter] = None
                del line[0]
        wake_all(self._without_goal)
