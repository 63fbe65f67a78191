"""The segments of one stream: reading them, settling them and deleting them.

A part's *floor* is the number below which nothing of it can be replayed, so a ledger may forget those.
The floor must therefore never pass a record that a crash could bring back: not before its mark is written or
its segment is deleted, and with `fsync`, not before that is synced.
"""

from __future__ import annotations

from _thread import RLock
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from forebay.model.ranges import Ranges, runs
from forebay.storage.frames import Damage, Record, read_records, read_segment
from forebay.storage.layout import NEW, Layout, PartName
from forebay.storage.spool.segment import Segment

_MOST_REPORTS = 10


class _Loaded(NamedTuple):
    """The records of one segment from number `start` to `stop`, which end at offset `end`."""

    segment: Segment
    start: int
    stop: int
    end: int
    records: list[Record]


class Part:
    """Owns one part's segments. Each method takes `lock` to use the state, and leaves it for I/O.

    Attributes:
        codec: The name of the codec that wrote its records.
        next: The number after the last record of the segments that are deleted.
        removed: With `fsync`, the floors of deleted segments that a power cut could still bring back.
    """

    def __init__(self, layout: Layout, name: PartName, lock: RLock, fsync: bool, codec: str) -> None:
        self.layout = layout
        self.disk = layout.disk
        self.name = name
        self.path = layout.path(name)
        self.lock_path = layout.lock_path(name)
        self.lock = lock
        self.fsync = fsync
        self.codec = codec
        self.segments: list[Segment] = []
        self.size = 0
        self.next = 0
        self.removed: list[int] = []
        self._loaded: _Loaded | None = None

    def recover(self, cancelled: Callable[[], bool]) -> int | None:
        """Read a part whose process has ended, and count the records to replay. None if cancelled."""
        self.disk.check_private(self.path)
        self.disk.check_private(self.lock_path)
        self.codec = self.layout.codec(self.name) or self.codec
        count = 0
        for shape in self.layout.shapes(self.name):
            if cancelled():
                return None
            segment = Segment(self.path, shape)
            self.disk.check_private(segment.path)
            records, damage = read_segment(shape, self.disk.read(segment.path))
            self._report(segment, damage)
            following = records[-1][0] + 1 if records else shape.first
            segment.end = (following, shape.size, shape.size)
            segment.keep_only(records, shape.first, following)
            self.segments.append(segment)
            self.size += shape.size
            count += len(records)
        if self.fsync:
            self.removed.append(0)  # the part's last holder may not have synced what it deleted
        for name in self.layout.names(self.path):
            if name.endswith(NEW):
                self.disk.remove(f"{self.path}/{name}")
        self.delete_settled(self.segments)
        return count

    def floor(self) -> int:
        with self.lock:
            floor = self.next
            if self.segments:
                floor = self.segments[0].durable_floor if self.fsync else self.segments[0].floor
            return min([floor, *self.removed])

    def has_unsettled(self, first: int, last: int) -> bool:
        with self.lock:
            segment, number = self._first_unsettled(first)
        return segment is not None and number <= last

    def read(self, start: int, limit: int) -> list[Record]:
        while True:
            with self.lock:
                segment, start = self._first_unsettled(start)
                if segment is None:
                    return []
                loaded = self._loaded
                if loaded and loaded.segment is segment and loaded.start <= start < loaded.stop:
                    index = bisect_left(loaded.records, start, key=itemgetter(0))
                    rest = map(loaded.records.__getitem__, range(index, len(loaded.records)))
                    return list(islice((each for each in rest if each[0] not in segment.gone), limit))
                stop, end = segment.next, segment.expose()
                if not (loaded and loaded.segment is segment and loaded.stop <= start):
                    loaded = _Loaded(segment, segment.first, segment.first, segment.shape.body, [])
                self._loaded = None
            self._load(segment, loaded.stop, stop, loaded.end, end)

    def settle(self, numbers: Sequence[int]) -> list[Segment]:
        """With the lock held, note `numbers` in memory. Gives the segments to pass to `write_marks`."""
        touched = []
        for segment in self.segments[self._index(numbers[0]) : self._index(numbers[-1]) + 1]:
            some = numbers[bisect_left(numbers, segment.first) : bisect_left(numbers, segment.next)]
            for start, stop in runs(some):
                segment.to_mark.add(start, stop)  # first, since `to_mark` holds the floor back
                segment.gone.add(start, stop)
            touched.append(segment)
        return touched

    def write_marks(self, segment: Segment) -> None:
        """Write the marks that are due. Calls must not overlap."""
        with self.lock:
            for start, stop in _pairs(segment.to_mark):
                segment.marking.add(start, stop)
            segment.to_mark = Ranges()
        if due := _pairs(segment.marking):
            try:
                segment.mark(self.disk, due)
            except OSError:
                with self.lock:
                    segment.unmarked = min(segment.unmarked, due[0][0])
            segment.marking = Ranges()

    def delete_settled(self, candidates: Sequence[Segment]) -> None:
        """Delete those that are settled. One that cannot be deleted is tried again with the next."""
        with self.lock:
            segments = dict.fromkeys([*self.segments[:1], *candidates])
            done = [each for each in segments if each.settled and not self._is_open(each)]
        for segment in done:
            segment.unmap()
            with suppress(OSError):
                self.disk.remove(segment.path)
                self._forget(segment)

    def sync_removals(self) -> None:
        if covered := len(self.removed):
            self.disk.sync(self.path)
            with self.lock:
                del self.removed[:covered]

    def remove_if_empty(self) -> bool:
        """Remove the part if it is empty. True if no power cut can bring back a record of it."""
        self.delete_settled(self.segments)
        if self.segments:
            return False
        try:
            self.disk.sync(self.path)
        except FileNotFoundError:
            pass
        except OSError:
            return False
        self.layout.remove_part(self.path)
        return True

    def _is_open(self, segment: Segment) -> bool:
        """Whether records may yet be appended to `segment`."""
        return False

    def _index(self, number: int) -> int:
        return max(bisect_right(self.segments, number, key=attrgetter("first")) - 1, 0)

    def _first_unsettled(self, start: int) -> tuple[Segment | None, int]:
        for index in range(self._index(start), len(self.segments)):
            segment = self.segments[index]
            number = segment.gone.first_missing(max(start, segment.first))
            if number < segment.next:
                return segment, number
        return None, start

    def _load(self, segment: Segment, start: int, stop: int, offset: int, end: int) -> None:
        try:
            data = segment.read(self.disk, offset, end)
        except FileNotFoundError:
            data = b""
        records, damage = read_records(segment.shape, data, offset)
        del records[bisect_left(records, stop, key=itemgetter(0)) :]  # settled before the adoption
        found = {number for number, _ in records}
        with self.lock:
            # Whatever was wrong at adoption has been reported, so report only records lost since then.
            lost = [
                number for number in range(start, stop) if number not in found and number not in segment.gone
            ]
            segment.unmarked = min([segment.unmarked, *lost[:1]])
            segment.keep_only(records, start, stop)
            self._loaded = _Loaded(segment, start, stop, end, records)
        if lost:
            self._report(segment, damage or [Damage(offset + len(data), "records missing")])
            self.delete_settled([segment])

    def _report(self, segment: Segment, damage: Sequence[Damage]) -> None:
        if len(damage) > _MOST_REPORTS:
            damage = [Damage(damage[0].offset, "much damage, starting", b"".join(d.data for d in damage))]
        for each in damage:
            self.layout.keep_aside(self.name, segment.shape, each)

    def _forget(self, segment: Segment) -> None:
        with self.lock:
            if segment in self.segments:
                if self.fsync:
                    self.removed.append(segment.durable_floor)
                self.next = max(self.next, segment.next)
                self.segments.remove(segment)
                self.size = self.size - segment.shape.size if self.segments else 0
            if self._loaded and self._loaded.segment is segment:
                self._loaded = None


def _pairs(ranges: Ranges) -> list[tuple[int, int]]:
    return list(zip(ranges.edges[::2], ranges.edges[1::2], strict=True))
