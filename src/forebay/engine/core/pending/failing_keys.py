"""Keeps keys that are failing from filling the capacity that the other keys need."""

from __future__ import annotations

from collections.abc import Hashable

WRITING_FOR = 60.0
"""A key counts as being written for this many seconds after a success, unless it fails."""
_KEYS_REMEMBERED = 8


class FailingKeys:
    """Owns the count of the items and bytes that each failing key has in memory. It needs the lock."""

    def __init__(self, capacity: int, most_bytes: float) -> None:
        self.held: dict[Hashable, tuple[int, float]] = {}
        self._items, self._bytes = 0, 0.0
        self._most_items, self._most_bytes = max(capacity // 2, 1), most_bytes / 2
        self._written_at: dict[Hashable, float] = {}
        """The last few keys that had a success, oldest first."""

    def add(self, key: Hashable, count: int, size: float) -> None:
        """`key` has begun to fail, with `count` items of `size` bytes in memory."""
        self.held[key] = 0, 0
        self.change(key, count, size)

    def discard(self, key: Hashable) -> None:
        if key in self.held:
            count, size = self.held.pop(key)
            self._items -= count
            self._bytes = self._bytes - size if self.held else 0

    def change(self, key: Hashable, count: int, size: float) -> None:
        """Items have been added, settled or measured. It does nothing unless `key` is failing."""
        if key in self.held:
            count_before, size_before = self.held[key]
            self.held[key] = count_before + count, size_before + size
            self._items += count
            self._bytes += size

    def note_written(self, key: Hashable, now: float) -> None:
        self._written_at.pop(key, None)
        self._written_at[key] = now
        if len(self._written_at) > _KEYS_REMEMBERED:
            del self._written_at[next(iter(self._written_at))]

    def has_no_room(self, key: Hashable, size: float, now: float) -> bool:
        """For an item of `size` bytes. When no other key is being written, no room is kept for one."""
        if key not in self.held or (
            self._items < self._most_items and self._bytes + size <= self._most_bytes
        ):
            return False
        return any(each not in self.held and now < at + WRITING_FOR for each, at in self._written_at.items())
