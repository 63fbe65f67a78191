"""The part that this process appends to.

Records are copied into the last segment, the tail, which is mapped into memory. `try_append` does only that,
so it may run under the engine's lock. When the tail is full, `add_segment` makes the next without the lock.
Both run on producers' threads, where Ctrl-C can land between any two bytecodes, so each step of either leaves
a state that is sound.

The tail is not deleted as soon as it is settled, or light traffic would make and delete a file per batch.
"""

from __future__ import annotations

import errno
from _thread import RLock
from contextlib import suppress
from mmap import mmap
from time import time_ns
from typing import Any
from zlib import crc32

from forebay.storage.disk import FileLock
from forebay.storage.frames import END, FRAME, Shape, size_for
from forebay.storage.layout import LAST_PUT, LOCK, NEW, RUNNING, Layout
from forebay.storage.manifest import claim, write_owner
from forebay.storage.spool.part import Part
from forebay.storage.spool.segment import Segment

_SMALLEST_SEGMENT = 2**15
_LARGEST_SEGMENT = 2**20
_PAGE = 4096
_MAPPED_SEGMENTS = 4
"""The latest segments stay mapped, so that marks need no system call while the sink keeps up."""
_EMPTY_STORE_AND_JOURNAL = 2**17
_HEADER = FRAME.size
_END = len(END)
_pack = FRAME.pack
_store_time = LAST_PUT.pack_into


class PartWriter(Part):
    """Owns the tail, the part's own lock files, and what is known to be durable.

    Attributes:
        owner: The batcher, as the manifest should record it.
        durable: The number below which every record has been synced.
    """

    def __init__(
        self,
        layout: Layout,
        lock: RLock,
        *,
        name: str,
        former_name: str | None,
        stream: str,
        codec: str,
        fsync: bool,
        max_disk: int,
        records_last_put: bool,
    ) -> None:
        self.owner = claim(layout, name, former_name)
        super().__init__(layout, layout.new_part(stream, self.owner.check), lock, fsync, codec)
        self.closed = False
        self.durable = 0
        self.file_locks: dict[str, FileLock] = {}
        self._names = name, former_name
        self._max_disk = max_disk
        self._records_last_put = records_last_put
        self._last_put: mmap | None = None
        self._created = self._folders_synced = False
        self._last_used = 0
        self._largest = _LARGEST_SEGMENT
        self._allocating: Segment | None = None
        # The open segment, its map, marker, first number, slots and last usable offset: all in one load.
        self._no_tail = (Segment("", Shape(0, 0, b"")), None, b"", 0, 0, 0)
        self._tail: tuple[Segment, Any, bytes, int, int, int] = self._no_tail

    def create(self) -> None:
        """Make and lock the part. It gets its name last, so nobody can adopt it first."""
        if self.name not in self.layout.parts():
            draft = self.path + NEW
            self.disk.make_private(self.layout.spool)
            self.disk.make_private(draft)
            write_owner(self.layout, *self._names, scratch=draft)
            if self._records_last_put and self._last_put is None:
                self.disk.remove(f"{draft}/{RUNNING}")  # which an attempt on a full disk may have left
                self._last_put = self.disk.allocate(f"{draft}/{RUNNING}", LAST_PUT.size)
            for name in (RUNNING, LOCK):
                if (held := self.file_locks.get(name) or self.disk.lock(f"{draft}/{name}")) is None:
                    raise BlockingIOError(errno.EAGAIN, "another process holds the lock", draft)
                self.file_locks[name] = held
            self.disk.create(f"{draft}/{LOCK}", self.codec.encode())
            self.disk.rename(draft, self.path)
        self._created = True

    def try_append(self, number: int, payload: bytes) -> bool:
        """Add a record, which then survives `kill -9`. False if it needs a new segment, and is not added.

        The lock must be held. Numbers rise, and may skip.
        """
        segment, mapped, marker, first, slots, limit = self._tail
        following, start, _ = segment.end
        slot, length = number - first, len(payload)
        stop = start + _HEADER + length
        if stop > limit or slot >= slots:
            return False
        if number != following:
            if number < following:
                raise ValueError(f"record {number} would follow record {following - 1}")
            segment.gone.add(following, number)
        if self._last_put is not None:
            _store_time(self._last_put, 0, time_ns())
        mapped[start : stop + _END] = _pack(marker, slot, length, crc32(payload, slot + 1)) + payload + END
        segment.end = (number + 1, stop, start)
        return True

    def fits(self, number: int, length: int) -> bool:
        """Whether `try_append` would take such a record now."""
        segment, _, _, first, slots, limit = self._tail
        return segment.end[1] + _HEADER + length <= limit and number - first < slots

    @property
    def tail(self) -> Segment | None:
        return None if self._tail is self._no_tail else self._tail[0]

    @property
    def has_unused_segment(self) -> bool:
        """The tail holds nothing that is unsettled, or is still being made."""
        return self._allocating is not None or (self.tail is not None and self.tail.settled)

    def erase_last(self, number: int) -> None:
        """Erase what an interrupted `try_append` of `number` left. The lock must be held."""
        self._tail[0].erase_last(number)

    def delete_unused_segments(self) -> None:
        """Delete a settled tail, and what an interrupted `add_segment` left. Never during that call."""
        with self.lock:
            self._allocating = None
            if self._tail[0].settled:
                self._close_tail()
            self.size = sum(segment.shape.size for segment in self.segments)
        self.delete_settled(self.segments[-2:])

    def add_segment(self, number: int, length: int, held: int) -> None:
        """Make a tail for a record of `length` bytes, numbered `number` or higher.

        The lock must not be held, and calls must not overlap.

        Args:
            held: The bytes of `max_disk` that are in use, in this part and the adopted ones.
        """
        least, room = size_for(length), self._max_disk - held
        # Segments grow with the traffic, and stay a fraction of the bound, since space comes back in wholes.
        wanted = max(2 * max(self._last_used, self._tail[0].end[1]), _SMALLEST_SEGMENT)
        wanted = max(least, min(wanted, _LARGEST_SEGMENT, max(self._max_disk // 8, 512), room))
        smallest = min(wanted, max(least, _PAGE))
        if not self._created:
            self.create()
        try:
            self._open_segment(number, wanted, held)
        except OSError:
            if smallest == wanted:
                raise
            self._open_segment(number, smallest, held)

    def sync(self) -> int:
        with self.lock:
            following = max([self.next, *(segment.next for segment in self.segments[-2:])])
            recent = self.segments[self._index(self.durable) :]
            work = [(each, each.expose(), each.floor) for each in recent if not each.synced]
            has_new_file = any(each.next > each.first >= self.durable for each in recent)
        for segment, end, floor in work:
            try:
                segment.sync(self.disk, end)
            except FileNotFoundError:
                if not segment.settled:
                    raise
            except OSError:
                with self.lock:
                    segment.unmarked = min(segment.unmarked, segment.durable_floor)
                raise
            else:
                segment.durable_floor = floor
        if self.removed:
            self.sync_removals()
        elif has_new_file:
            self.disk.sync(self.path)
        if recent and not self._folders_synced:
            self.disk.sync(self.layout.manifest)
            self.disk.sync(self.lock_path)
            self.disk.sync_ancestors(self.path)
            self._folders_synced = True
        self.durable = following
        return following

    def stop(self) -> None:
        """Take no more records. It neither locks nor writes, so a forked child may call it."""
        self.closed = True
        self._tail = self._no_tail

    def remove_if_empty(self) -> bool:
        if not self._created:
            self.layout.remove_part(self.path + NEW)
        return super().remove_if_empty()

    def unmap(self) -> None:
        if self._last_put is not None:
            self._last_put.close()
        for segment in self.segments[:]:
            segment.unmap()

    def _is_open(self, segment: Segment) -> bool:
        return segment is self._allocating or segment is self._tail[0]

    def _close_tail(self) -> None:
        if self._tail is not self._no_tail:
            self._last_used = self._tail[0].end[1]
            self._tail = self._no_tail

    def _open_segment(self, number: int, size: int, held: int) -> None:
        # The dead letters of any one segment must fit somewhere before that segment can be deleted.
        largest = max(size, min(held, self._largest))
        self.layout.keep_reserve(min(2 * largest + _EMPTY_STORE_AND_JOURNAL, self._max_disk // 16))
        with self.lock:
            self._close_tail()
            earlier = self.segments[-_MAPPED_SEGMENTS:]
            shape = Shape.new(max([number, self.next, *(each.next for each in earlier)]), size)
            self._allocating = segment = Segment(self.path, shape)
            self.segments.append(segment)  # before its file, so that a file is never left unaccounted for
            self.size += size
            self._largest = max(self._largest, size)
        if len(earlier) == _MAPPED_SEGMENTS:
            earlier[0].unmap()
        try:
            mapped = segment.allocate(self.disk)
        except BaseException:
            with suppress(OSError):
                self.disk.remove(segment.path + NEW)
            self._allocating = None
            self.delete_settled([segment])
            raise
        with self.lock:
            if not self.closed:
                self._tail = (segment, mapped, shape.marker, shape.first, shape.slots, size - _END)
            self._allocating = None
