"""Puts chunks into a batcher, no faster than a bound in bytes allows, and sees them settle."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import Any, TypeAlias

from forebay.batcher import Batcher
from forebay.errors import StillPending
from forebay.model.parcel import Parcel, Unreadable
from forebay.sources.files.records import Chunk, InputError, Place, Row

Transform: TypeAlias = Callable[[Sequence[Any]], list[Any]]
"""Gives an item for each row: another row, an `Unreadable`, or None to leave it out."""

HELD_BYTES = 16 * 2**20
"""Bytes of input that may be pending, after which reading waits. A count alone would not bound long lines."""

_POLL_SECONDS = 0.1


@dataclass(slots=True)
class _Pending:
    chunk_end: Place
    size: int
    unsettled: int
    on_passed: Callable[[Place], object] | None


class Feed:
    """Owns the chunks that are not settled. One thread puts, while the batcher's workers settle.

    Args:
        source_column: The key under which each row gets the name of its file.

    Attributes:
        stop: Set when reading should end.
        rows_offered, rows_kept: The rows that `put` has been given, counted before and after `transform`.
    """

    def __init__(
        self,
        batcher: Batcher[Any],
        stop: threading.Event,
        transform: Transform | None,
        source_column: str | None = None,
    ) -> None:
        self.batcher = batcher
        self.stop = stop
        self.rows_offered = self.rows_kept = 0
        self._transform, self._source_column = transform, source_column
        self._offered: Parcel[Any] | None = None
        self._changed = threading.Condition()
        self._pending: deque[_Pending] = deque()
        self._held = 0
        # A batcher that counts bytes needs no second bound, which would keep it from dropping or spilling.
        self._bounds_bytes = batcher.options.size is None or batcher.options.capacity_bytes is None

    def put(
        self, chunk: Chunk, name: str, on_passed: Callable[[Place], object] | None, **options: Any
    ) -> None:
        """Put `chunk`, waiting for room as long as it takes.

        Args:
            on_passed: Gets the chunk's end once it and all chunks before it are settled. It must be quick.
            options: For the `Parcel`.
        """
        self.rows_offered += len(chunk.rows)
        parcel = self._parcel(chunk, name, **options)
        self.rows_kept += len(parcel.items)
        pending = _Pending(chunk.end, chunk.size, len(parcel.items), on_passed)
        if self._bounds_bytes or on_passed:
            parcel.on_settled = lambda numbers: self._settle(pending, numbers)
            self._add_pending(pending)
        if parcel.items:
            self._offered = parcel
            self.batcher.put_parcel(parcel, timeout=None)
            self._offered = None

    def unaccepted(self, chunks: Iterable[Chunk], name: str) -> Iterator[tuple[int, str, Row | Unreadable]]:
        """The rows that the batcher refused, then those of `chunks`, each with its number and origin."""
        refused = [self._offered] if self._offered else []
        for parcel in (*refused, *(self._parcel(chunk, name) for chunk in chunks)):
            for number, row in islice(
                zip(parcel.positions, parcel.items, strict=True), parcel.accepted, None
            ):
                yield number, parcel.origin(number), row

    def _parcel(self, chunk: Chunk, name: str, **options: Any) -> Parcel[Any]:
        if column := self._source_column:
            if any(type(row) is dict and column in row for row in chunk.rows):
                raise InputError(f'{name} has a column "{column}" already; give --source-column another name')
            _add_source(chunk.rows, column, name)
        if self._transform:
            items = self._transform(chunk.rows)
            if column:  # the transform may have made new rows
                _add_source(items, column, name)
            kept = [item is not None for item in items]
            chunk = replace(
                chunk, rows=list(compress(items, kept)), numbers=list(compress(chunk.numbers, kept))
            )
        locate = chunk.locate
        return Parcel(chunk.rows, chunk.numbers, origin=lambda number: f"{name}:{locate(number)}", **options)

    def _is_full(self) -> bool:
        return self._held > HELD_BYTES

    def _add_pending(self, pending: _Pending) -> None:
        while self._bounds_bytes and not self.stop.is_set() and self._is_full():
            # Without a flush, the open batch could wait for all of `max_wait`.
            if not self.batcher.stats().in_flight:
                with suppress(StillPending):
                    self.batcher.flush(timeout=0)
            with self._changed:
                self._changed.wait_for(lambda: not self._is_full(), _POLL_SECONDS)
        with self._changed:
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


def _add_source(rows: Iterable[object], column: str, name: str) -> None:
    path = os.fsencode(os.path.normpath(name)).decode(errors="backslashreplace")
    for row in rows:
        if isinstance(row, dict):
            row.setdefault(column, path)
