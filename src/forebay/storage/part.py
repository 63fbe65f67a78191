"""The segments of one stream: reading them, settling them and deleting them."""

from __future__ import annotations

from _thread import RLock
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from operator import attrgetter, itemgetter
from typing import NamedTuple

from forebay.model.ranges import runs
from forebay.storage.disk import FileLock
from forebay.storage.frames import Damage, Record, read_records, read_segment
from forebay.storage.layout import NEW, Layout, PartName
from forebay.storage.segment import Segment
from forebay.waiting import InterruptSafeLock

_MOST_REPORTS = 10


class _Window(NamedTuple):
    """The records of one segment from number `start` to `stop`, which end at offset `end`."""

    segment: Segment
    start: int
    stop: int
    end: int
    records: list[Record]


class Part:
    """Each method takes `lock` to look at or change the state, and leaves it for I/O.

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
        self.lock = lock
        self.fsync = fsync
        self.codec = codec
        self.file_lock: FileLock | None = None
        self.segments: list[Segment] = []
        self.size = 0
        self.next = 0
        self.removed: list[int] = []
        self._window: _Window | None = None
        self._marking = InterruptSafeLock()

    def recover(self) -> int:
        """Take stock of a part whose owner has ended, and count the records to replay."""
        self.disk.check_private(self.path)
        self.disk.check_private(f"{self.path}/lock")
        self.codec = self.layout.codec(self.name) or self.codec
        count = 0
        for shape in self.layout.shapes(self.name):
            segment = Segment(self.path, shape)
            self.disk.check_private(segment.path)
            records, damage = read_segment(shape, self.disk.read(segment.path))
            self._report(segment, damage)
            following = records[-1][0] + 1 if records else shape.first
            segment.at = (following, shape.size, shape.size)
            segment.keep_only(records, shape.first, following)
            self.segments.append(segment)
            self.size += shape.size
            count += len(records)
        if self.fsync:
            self.removed.append(0)  # its owner may not have synced what it deleted
        for name in self.layout.names(self.path):
            if name.endswith(NEW):
                self.disk.remove(f"{self.path}/{name}")
        self.reap(self.segments)
        return count

    def floor(self) -> int:
        with self.lock:
            floor = self.next
            if self.segments:
                floor = self.segments[0].durable_floor if self.fsync else self.segments[0].floor
            return min([floor, *self.removed])

    def read(self, start: int, limit: int) -> list[Record]:
        while True:
            with self.lock:
                segment, start = self._first_unsettled(start)
                if segment is None:
                    return []
                window = self._window
                if window and window.segment is segment and window.start <= start < window.stop:
                    index = bisect_left(window.records, start, key=itemgetter(0))
                    rest = map(window.records.__getitem__, range(index, len(window.records)))
                    return list(islice((each for each in rest if each[0] not in segment.gone), limit))
                stop, end = segment.next, segment.look()
                if not (window and window.segment is segment and window.stop <= start):
                    window = _Window(segment, segment.first, segment.first, segment.shape.body, [])
                self._window = None
            self._load(segment, window.stop, stop, window.end, end)

    def settle(self, numbers: Sequence[int]) -> None:
        work = []
        with self.lock:
            for segment in self.segments[self._index(numbers[0]) : self._index(numbers[-1]) + 1]:
                some = numbers[bisect_left(numbers, segment.first) : bisect_left(numbers, segment.next)]
                if some:
                    work.append((segment, runs(some)))
        for segment, settled in work:
            # Marks come first, or the floor could pass a record that a kill would have replayed.
            marked = False
            with suppress(OSError):
                self._marking.run(segment.mark, self.disk, settled)
                marked = True
            with self.lock:
                if not marked:
                    segment.unmarked = min(segment.unmarked, settled[0][0])
                for start, stop in settled:
                    segment.gone.add(start, stop)
        self.reap([segment for segment, _ in work])

    def reap(self, candidates: Sequence[Segment]) -> None:
        """Delete those that are settled. One that will not go is tried again with the next."""
        with self.lock:
            done = [each for each in dict.fromkeys([*self.segments[:1], *candidates]) if each.settled]
            for segment in done:
                self.seal(segment)
        for segment in done:
            with suppress(OSError):
                self.disk.remove(segment.path)
                self._forget(segment)

    def seal(self, segment: Segment) -> None:
        """Make sure that nothing more is appended to `segment`."""

    def sync_removals(self) -> None:
        if covered := len(self.removed):
            self.disk.sync(self.path)
            with self.lock:
                del self.removed[:covered]

    def retire(self) -> bool:
        """Remove the part if it is empty. True if no power cut can bring back a record of it."""
        self.reap(self.segments)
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

    def release(self) -> None:
        if self.file_lock is not None:
            self.file_lock.release()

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
        del records[bisect_left(records, stop, key=itemgetter(0)) :]  # settled before it was adopted
        found = {number for number, _ in records}
        with self.lock:
            # Whatever was wrong at adoption has been reported, so only a record that has gone since is news.
            lost = [
                number for number in range(start, stop) if number not in found and number not in segment.gone
            ]
            segment.unmarked = min([segment.unmarked, *lost[:1]])
            segment.keep_only(records, start, stop)
            self._window = _Window(segment, start, stop, end, records)
        if lost:
            self._report(segment, damage or [Damage(offset + len(data), "records missing")])
            self.reap([segment])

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
            if self._window and self._window.segment is segment:
                self._window = None
