"""Puts chunks into a batcher, no faster than a bound in bytes allows, and sees them settle."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from forebay.model.parcel import Parcel, Unreadable
from forebay.sources.files.decode import Row
from forebay.sources.files.lines import Chunk, Place

if TYPE_CHECKING:
    from forebay.batcher import Batcher

HELD_BYTES = 16 * 2**20
"""Bytes of input that may be pending, after which reading waits. A count alone would not bound long lines."""


@dataclass(slots=True)
class _Pending:
    chunk_end: Place
    size: int
    unsettled: int
    on_passed: Callable[[Place], object] | None


class Feed:
    """One thread puts, while the batcher's workers settle.

    Attributes:
        stop: Set when reading should end.
    """

    def __init__(self, batcher: Batcher[Any], stop: threading.Event) -> None:
        self.batcher = batcher
        self._offered: Parcel[Any] | None = None
        self.stop = stop
        self._changed = threading.Condition()
        self._pending: deque[_Pending] = deque()
        self._held = 0
        # A batcher with a bound in bytes needs no second one, which would keep it from dropping or spilling.
        self._meters = batcher.options.capacity_bytes is None

    def put(
        self, chunk: Chunk, name: str, on_passed: Callable[[Place], object] | None, **parcel: Any
    ) -> None:
        """Put `chunk`, waiting for room as long as it takes.

        Args:
            on_passed: Gets the chunk's end once it and all chunks before it are settled. It must be quick.
            parcel: Options of the `Parcel`.
        """
        pending = _Pending(chunk.end, chunk.size, len(chunk.rows), on_passed)
        if self._meters or on_passed:
            parcel["on_settled"] = lambda numbers: self._settle(pending, numbers)
            self._join(pending)
        if chunk.rows:
            self._offered = Parcel(chunk.rows, chunk.numbers, origin=lambda line: f"{name}:{line}", **parcel)
            self.batcher.put_parcel(self._offered, timeout=None)
            self._offered = None

    def unaccepted(self, chunks: Iterable[Chunk] = ()) -> Iterator[tuple[int, Row | Unreadable]]:
        """The numbered rows that the batcher refused, then those of `chunks`."""
        if (parcel := self._offered) is not None:
            yield from islice(zip(parcel.positions, parcel.items, strict=True), parcel.accepted, None)
        for chunk in chunks:
            yield from zip(chunk.numbers, chunk.rows, strict=True)

    def _join(self, pending: _Pending) -> None:
        with self._changed:
            while self._meters and self._held > HELD_BYTES and not self.stop.is_set():
                self._changed.wait(0.1)
            self._pending.append(pending)
            self._held += pending.size
        self._settle(pending, ())

    def _settle(self, pending: _Pending, numbers: Sequence[int]) -> None:
        with self._changed:
            pending.unsettled -= len(numbers)
            while self._pending and not self._pending[0].unsettled:
                passed = self._pending.popleft()
                self._held -= passed.size
                if passed.on_passed:
                    passed.on_passed(passed.chunk_end)
                self._changed.notify()
