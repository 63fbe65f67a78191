"""Keeps keys that are failing from filling the capacity that the other keys need."""

from __future__ import annotations

from collections.abc import Hashable

WRITING_FOR = 60.0
"""A key counts as being written for this many seconds after a success, unless it fails."""
_KEYS_REMEMBERED = 8


class FailingKeys:
    """Owns the count of items that each failing key has in memory. It needs the lock."""

    def __init__(self, capacity: int) -> None:
        self.held: dict[Hashable, int] = {}
        self._total = 0
        self._share = max(capacity // 2, 1)
        self._written_at: dict[Hashable, float] = {}
        """The last few keys that had a success, oldest first."""

    def add(self, key: Hashable, count: int) -> None:
        """`key` has begun to fail, with `count` items in memory."""
        self.held[key] = 0
        self.change(key, count)

    def discard(self, key: Hashable) -> None:
        self._total -= self.held.pop(key, 0)

    def change(self, key: Hashable, count: int) -> None:
        """Items have been added or settled. It does nothing unless `key` is failing."""
        if key in self.held:
            self.held[key] += count
            self._total += count

    def note_written(self, key: Hashable, now: float) -> None:
        self._written_at.pop(key, None)
        self._written_at[key] = now
        if len(self._written_at) > _KEYS_REMEMBERED:
            del self._written_at[next(iter(self._written_at))]

    def has_no_room(self, key: Hashable, now: float) -> bool:
        """When no other key is being written, there is nothing to keep room for."""
        if key not in self.held or self._total < self._share:
            return False
        return any(each not in self.held and now < at + WRITING_FOR for each, at in self._written_at.items())
