"""One file of the spool, and which of its records are settled.

Those are kept as ranges of numbers, so memory grows with the gaps between them and not with the records.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

from forebay.model.ranges import Ranges, runs
from forebay.storage.disk import Disk
from forebay.storage.frames import END, MAGIC, MARK, Record, Shape
from forebay.storage.layout import NEW


class Segment:
    """Owns the file's memory map. Its `Part` sets the other fields, under the spool's lock.

    `unmap` and the methods that take a `Disk` are called without that lock.

    Attributes:
        end: The number after its last record, the offset after that record, and the offset of that record.
            They are one value so that an append takes effect in one step.
        exposed: The offset up to which a reader or a sync may have read it.
        gone: Numbers that are settled, skipped or lost.
        to_mark, marking: Settled numbers whose marks are yet to be written, and are being written.
        unmarked: The lowest number whose mark could not be written, or may have been lost.
        durable_floor: `floor`, as of the last sync.
    """

    def __init__(self, folder: str, shape: Shape) -> None:
        self.path = f"{folder}/{shape.name}"
        self.shape = shape
        self.first = shape.first
        self.end = (shape.first, shape.body, shape.body)
        self.exposed = shape.body
        self.gone = Ranges()
        self.to_mark = Ranges()
        self.marking = Ranges()
        self.unmarked = math.inf
        self.durable_floor = shape.first
        self.map: mmap.mmap | None = None
        self._unsynced = (shape.body, b"")  # the offset that is synced up to, and a copy of what follows

    @property
    def next(self) -> int:
        return self.end[0]

    @property
    def empty(self) -> bool:
        return self.next == self.first

    @property
    def synced(self) -> bool:
        return self._unsynced[0] >= self.end[1]

    @property
    def settled(self) -> bool:
        return self.gone.first_missing(self.first) >= self.next

    @property
    def floor(self) -> int:
        """The number below which nothing in the file would be replayed."""
        waiting = self.to_mark.edges[:1] + self.marking.edges[:1]
        return int(min(self.gone.first_missing(self.first), self.unmarked, *waiting))

    def expose(self) -> int:
        """The offset after the last record, all of which may now be read without the lock."""
        self.exposed = self.end[1]
        return self.exposed

    def keep_only(self, records: Sequence[Record], start: int, stop: int) -> None:
        """Note that from `start` to `stop` there is nothing but `records`."""
        for low, high in runs([number for number, _ in records]):
            self.gone.add(start, low)
            start = high
        self.gone.add(start, stop)

    def allocate(self, disk: Disk) -> mmap.mmap:
        body = self.shape.body
        self.map = mapped = disk.allocate(self.path + NEW, self.shape.size)
        mapped[: len(MAGIC)] = MAGIC
        mapped[body : body + len(END)] = END
        disk.rename(self.path + NEW, self.path)
        return mapped

    def erase_last(self, number: int) -> None:
        """Erase what an interrupted append of `number` left, unless it is whole and may have been read."""
        following, end, last = self.end
        if following == number + 1 and self.exposed <= last < end:
            self.end = (number, last, last)
        if self.map is not None:
            end = self.end[1]
            self.map[end:] = END.ljust(self.shape.size - end, b"\0")

    def unmap(self) -> None:
        mapped, self.map = self.map, None
        if mapped is not None:
            mapped.close()

    def mark(self, disk: Disk, settled: Sequence[tuple[int, int]]) -> None:
        """Record runs of numbers as settled, in the map or else in one write. Calls must not overlap."""
        offset = self.shape.mark_offset
        if (mapped := self.map) is not None:
            with suppress(ValueError):  # Another thread has just unmapped the segment.
                for low, high in settled:
                    mapped[offset(low) : offset(high)] = MARK * (high - low)
                return
        start, stop = offset(settled[0][0]), offset(settled[-1][1])
        marks = bytearray(stop - start)
        if len(settled) > 1:
            old = disk.read(self.path, start, stop)
            marks[: len(old)] = old
        for low, high in settled:
            marks[offset(low) - start : offset(high) - start] = MARK * (high - low)
        disk.write(self.path, start, bytes(marks))

    def read(self, disk: Disk, start: int, stop: int) -> bytes:
        """The bytes between two offsets. Until a sync succeeds, its copy is trusted over the file."""
        synced, copy = self._unsynced
        data = disk.read(self.path, start, stop)
        low, high = max(start, synced), min(stop, synced + len(copy))
        if low >= high:
            return data
        return data[: low - start] + copy[low - synced : high - synced] + data[high - start :]

    def sync(self, disk: Disk, end: int) -> None:
        """Make the records before offset `end` durable.

        A system that fails to write pages may drop them, or call them clean, and then report success. So
        they are copied first, and after a failure they are written again: at once, in case this process is
        killed, and before the next sync.
        """
        synced, failed_before = self._unsynced
        self._unsynced = (synced, self.read(disk, synced, end))
        try:
            if failed_before:
                self._rewrite(disk)
            disk.sync(self.path)
        except OSError:
            with suppress(OSError):
                self._rewrite(disk)
            raise
        self._unsynced = (end, b"")

    def _rewrite(self, disk: Disk) -> None:
        disk.write(self.path, 0, MAGIC)
        disk.write(self.path, *self._unsynced)
