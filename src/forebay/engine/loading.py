"""Brings items that are on disk alone back into memory, in order, as room allows."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from forebay.engine.backlog import Shelf
from forebay.engine.failure import describe
from forebay.engine.lot import Tag
from forebay.engine.state import State
from forebay.model.options import Options
from forebay.model.parcel import Unreadable
from forebay.storage.codec import decode

FEWEST_READ = 64


class Load(NamedTuple):
    shelf: Shelf
    limit: int
    stored: int


class Loaded(NamedTuple):
    number: int
    item: Any
    key: Hashable = None
    size: int = 0
    error: str | None = None


def measure(options: Options, item: Any) -> tuple[Hashable, int]:
    """An item's key and size. This runs users' code, so never under the lock."""
    key = None
    if options.key is not None:
        hash(key := options.key(item))
    if options.size is None:
        return key, 0
    size = options.size(item)
    if not 0 <= size < math.inf:
        raise ValueError(f"size gave {size!r} for an item; it must give a number of bytes, 0 or more")
    return key, size


class Loader:
    def __init__(self, state: State) -> None:
        self.state = state
        self.tags: dict[int, Tag] = {}
        """Of this process's items that are on disk alone, by number."""
        self._capacity_bytes = state.options.capacity_bytes or math.inf
        self._next_size = 0

    def wanted(self) -> Load | None:
        """Under the lock: what to read, if there is room for it."""
        state = self.state
        if not self._fits(self._next_size):
            return None
        limit = min(state.options.capacity - state.held, max(state.options.batch_size, FEWEST_READ))
        shelf = state.backlog.shelves()[0]
        return Load(shelf, min(limit, shelf.stored - shelf.loaded), shelf.stored)

    def read(self, load: Load) -> list[Loaded]:
        """Without the lock: read and decode."""
        state, options = self.state, self.state.options
        assert state.spool is not None
        found, room = [], self._capacity_bytes - state.held_bytes
        for number, payload in state.spool.read(load.shelf.stream, load.shelf.start, load.limit):
            item: Any = Unreadable(payload, "")
            try:
                item = decode(options.codec, payload)
                found.append(Loaded(number, item, *measure(options, item)))
            except BaseException as error:
                found.append(Loaded(number, item, error=f"cannot be read back: {describe(error)}"))
            if (room := room - found[-1].size) < 0:
                break
        return found

    def admit(self, load: Load, found: list[Loaded]) -> None:
        """Under the lock: queue as many as fit."""
        state, shelf = self.state, load.shelf
        if state.phase == "ended":
            return
        assert state.spool is not None
        before, self._next_size = shelf.loaded, 0
        for number, item, key, size, error in found:
            if not self._fits(size):
                self._next_size = size
                break
            tag = self.tags.pop(number, None) if shelf is state.backlog.own else None
            if number in shelf.buried:
                state.spool.settle(shelf.stream, [number])
                state.books.dead += 1
            elif error is not None:
                state.condemn(item, shelf.stream, number, tag, error)
                # Its process may have committed it just before it died.
                state.doomed[-1].lot.maybe_written = shelf is not state.backlog.own
            else:
                lot = state.queue.open_lot(shelf.stream, key, size, shelf.born, number)
                state.hold(lot, item, number, size, tag)
                state.queue.ripen(lot, "time")
            shelf.start = number + 1
            shelf.loaded += 1
        if not found:
            # They were damaged after they were counted. The spool has reported them and kept them aside.
            state.books.dropped += load.stored - shelf.loaded
            shelf.loaded = load.stored
        state.backlog.count -= shelf.loaded - before
        state.line.wake_first()
        state.tell_watchers()

    def _fits(self, size: int) -> bool:
        state = self.state
        if state.held >= state.options.capacity:
            return False
        return not state.held or state.held_bytes + size <= self._capacity_bytes
