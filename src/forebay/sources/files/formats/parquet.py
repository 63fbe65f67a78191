"""Parquet files, which pyarrow reads a few rows at a time.

A Parquet file is read from its end, so `feed` only counts the bytes, and `finish` gives all the rows. Rows
have no offsets: a place has the row's number, and the offset 0 until the last row.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from forebay.model.parcel import Unreadable
from forebay.rows.frames import arrow_rows
from forebay.sinks.connections import driver
from forebay.sources.files.content import Changed, CutShort
from forebay.sources.files.formats.base import FIRST_RECORD_BYTES, Parser, ReadOptions
from forebay.sources.files.records import Chunk, FlagNeeded, InputError, Place, Row, Sample

_MAGIC = b"PAR1"
_CHUNK_BYTES = 2**20
_BUFFER_BYTES = 2**16
"""For each column. Without a buffer, pyarrow reads a row group whole, which may be the whole file."""


class ParquetParser(Parser):
    format = "parquet"

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        super().__init__(sample, options)
        if sample.file is None or (
            sample.head.startswith(_MAGIC) and not _has_magic(sample.file.fileno(), 0)
        ):
            raise InputError(
                f"{sample.name} is a pipe or is compressed, but Parquet is read from its end; "
                "save it as a plain file, and name that"
            )
        self._descriptor = sample.file.fileno()
        self._version = self._size_and_time()
        self._offset = 0

    def start_at(self, place: Place, last_byte: bytes) -> None:
        self.place, self._offset = place, place.offset

    def can_check(self) -> bool:
        return True

    def check(self) -> None:
        name = self.sample.name
        if not _MAGIC.startswith(os.pread(self._descriptor, len(_MAGIC), 0)):
            raise FlagNeeded(f"{name} is not Parquet; name its format with --format")
        if not self._is_complete():
            raise CutShort(f"{name} is cut short: it lacks the end of a Parquet file; copy it again")
        with self._opened() as file:
            names = file.schema_arrow.names
        if len(set(names)) < len(names):
            raise InputError(f"{name} has two columns of the same name; rename one")

    def first_record(self) -> bytes:
        return self.sample.head[:FIRST_RECORD_BYTES]

    def feed(self, text: bytes) -> list[Chunk]:
        self._offset += len(text)
        return []

    def finish(self) -> Iterator[Chunk]:
        with self._opened() as file:
            total = file.metadata.num_rows
            for batch in _batches(file, self.place.number, self.options.chunk_records):
                if self._size_and_time() != self._version:
                    raise Changed
                numbers = range(self.place.number + 1, self.place.number + 1 + len(batch))
                self.place = Place(self._offset if numbers[-1] == total else 0, numbers[-1])
                size = batch.nbytes + 16 * len(batch) * batch.num_columns
                yield Chunk(_rows(batch), numbers, size, self.place)

    def holds_a_record(self) -> bool:
        return False

    def holds_a_whole_record(self) -> bool:
        return self._is_complete()

    def _size_and_time(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _is_complete(self) -> bool:
        end = self._version[0] - len(_MAGIC)
        return end > 0 and _has_magic(self._descriptor, end)

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            pyarrow, parquet = driver("pyarrow", "files"), driver("pyarrow.parquet", "files")
        except ImportError as error:
            raise InputError(f"{self.sample.name} is Parquet: {error}") from None
        try:
            with open(self._descriptor, "rb", closefd=False) as raw:
                yield parquet.ParquetFile(
                    raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                )
        except (pyarrow.ArrowException, OSError) as error:
            if self._size_and_time() != self._version:
                raise Changed from None
            raise InputError(f"{self.sample.name} is damaged ({str(error).strip()}); copy it again") from None


def _has_magic(descriptor: int, offset: int) -> bool:
    return os.pread(descriptor, len(_MAGIC), offset) == _MAGIC


def _batches(file: Any, skipped: int, most_rows: int) -> Iterator[Any]:
    """The rows after the first `skipped`."""
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if skipped >= group.num_rows:
            skipped -= group.num_rows
            continue
        rows = min(most_rows, _CHUNK_BYTES * group.num_rows // (group.total_byte_size + 1) + 1)
        for batch in file.iter_batches(rows, [index], use_threads=False):
            if skipped < len(batch):
                yield batch.slice(skipped)
            skipped = max(skipped - len(batch), 0)


def _rows(batch: Any) -> Sequence[Row | Unreadable]:
    try:
        return arrow_rows(batch)
    except (ValueError, OverflowError):
        if len(batch) > 1:
            return [row for index in range(len(batch)) for row in _rows(batch.slice(index, 1))]
        error = "a date is outside the years 1 to 9999, or some text is not UTF-8"
        return [Unreadable(batch.to_string(preview_cols=batch.num_columns), error)]
