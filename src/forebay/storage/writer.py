"""The part that this process appends to."""

from __future__ import annotations

import errno
from _thread import RLock
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zlib import crc32

from forebay.errors import ForebayError, StorageError
from forebay.storage.frames import END, FRAME, LONGEST_PAYLOAD, Shape, size_for
from forebay.storage.layout import NEW, Layout
from forebay.storage.part import Part
from forebay.storage.segment import Segment

_SMALLEST_SEGMENT = 2**15
_LARGEST_SEGMENT = 2**20
_PAGE = 4096
_HEADER = FRAME.size
_END = len(END)
_pack = FRAME.pack


class SpoolFull(ForebayError):
    """Nothing was appended. `error` is what the disk said, or None if `max_disk` was reached."""

    def __init__(self, error: OSError | None = None) -> None:
        super().__init__(f"the spool cannot be written: {error}" if error else "the spool is at max_disk")
        self.error = error


class Writer(Part):
    """`append` runs on producers' threads, so Ctrl-C can land anywhere in it. Each step leaves a sound state.

    Args:
        adopted_size: Gives the bytes of `max_disk` that other parts take up.
    """

    def __init__(
        self,
        layout: Layout,
        lock: RLock,
        *,
        owner: str,
        stream: str,
        codec: str,
        fsync: bool,
        max_disk: int,
        adopted_size: Callable[[], int],
    ) -> None:
        super().__init__(layout, layout.new_part(owner, stream), lock, fsync, codec)
        self.closed = False
        self._owner = owner
        self._max_disk = max_disk
        self._adopted_size = adopted_size
        self._established = self._anchored = False
        self._durable = 0
        self._last_used = 0
        # The open segment, its map, marker, first number, slots and last usable offset: all in one load.
        self._no_tail = (Segment("", Shape(0, 0, b"")), None, b"", 0, 0, 0)
        self._tail: tuple[Segment, Any, bytes, int, int, int] = self._no_tail

    def establish(self) -> None:
        """Make and lock the part. It gets its name last, so nobody can adopt it first."""
        if self.name not in self.layout.parts():
            draft = self.path + NEW
            self.disk.make_private(self.layout.spool)
            self.disk.make_private(draft)
            self.layout.sign(self._owner, draft)
            self.file_lock = self.file_lock or self.disk.lock(f"{draft}/lock")
            if self.file_lock is None:
                raise BlockingIOError(errno.EAGAIN, "another process holds the lock", draft)
            self.disk.create(f"{draft}/lock", self.codec.encode())
            self.disk.rename(draft, self.path)
        self._established = True

    def append(self, number: int, payload: bytes) -> None:
        """Add a record, which then survives `kill -9`. The lock must be held. Numbers rise, and may skip.

        Raises:
            SpoolFull: There is no room now, and nothing was added.
            ValueError: There never will be.
        """
        segment, mapped, marker, first, slots, limit = self._tail
        following, start, _ = segment.at
        slot, length = number - first, len(payload)
        stop = start + _HEADER + length
        if stop > limit or slot >= slots:
            self._roll(number, length)
            self.append(number, payload)
            return
        if number != following:
            if number < following:
                raise ValueError(f"record {number} would follow record {following - 1}")
            segment.gone.add(following, number)
        mapped[start : stop + _END] = _pack(marker, slot, length, crc32(payload, slot + 1)) + payload + END
        segment.at = (number + 1, stop, start)

    def discard(self, number: int) -> None:
        with self.lock:
            if self.segments:
                self.segments[-1].take_back(number)
            self.size = sum(segment.shape.size for segment in self.segments)
        self.settle([number])
        self.reap(self.segments[-2:])

    def sync(self) -> int:
        with self.lock:
            following = max([self.next, *(segment.next for segment in self.segments[-2:])])
            recent = self.segments[self._index(self._durable) :]
            work = [(each, each.look(), each.floor) for each in recent if not each.synced]
            unnamed = any(each.next > self._durable <= each.first for each in recent)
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
        elif unnamed:
            self.disk.sync(self.path)
        if recent and not self._anchored:
            self.disk.sync(self.layout.manifest)
            self.disk.sync(f"{self.path}/lock")
            self.disk.sync_ancestors(self.path)
            self._anchored = True
        self._durable = following
        return following

    @property
    def durable(self) -> int:
        return self._durable

    def seal(self, segment: Segment) -> None:
        if self._tail[0] is segment:
            self._tail = self._no_tail
            self._last_used = segment.at[1]
        segment.seal()

    def stop(self) -> None:
        """Take no more records. It neither locks nor writes, so a forked child may call it."""
        self.closed = True
        for segment in self.segments[-2:]:
            self.seal(segment)

    def retire(self) -> bool:
        if not self._established:
            self.layout.remove_part(self.path + NEW)
        return super().retire()

    def _roll(self, number: int, length: int) -> None:
        least = size_for(length)
        if least > self._max_disk or length > LONGEST_PAYLOAD:
            raise ValueError(
                f"an item of {length:,} bytes can never fit the spool (max_disk is {self._max_disk:,}, and "
                "an item is under 4 GiB); raise max_disk, or put smaller items"
            )
        if self.closed:
            raise SpoolFull(OSError(errno.EBADF, "the spool is closed"))
        self.reap(self.segments[-2:])
        room = self._max_disk - self.size - self._adopted_size()
        if least > room:
            raise SpoolFull
        # Segments grow with the traffic, and stay a fraction of the bound, since space comes back in wholes.
        wanted = max(2 * max(self._last_used, self._tail[0].at[1]), _SMALLEST_SEGMENT)
        wanted = max(least, min(wanted, _LARGEST_SEGMENT, max(self._max_disk // 8, 512), room))
        modest = min(wanted, max(least, _PAGE))
        try:
            try:
                self._open(Shape.new(number, wanted))
            except OSError:
                if modest == wanted:
                    raise
                self._open(Shape.new(number, modest))
        except OSError as error:
            raise SpoolFull(error) from error
        except StorageError as error:
            raise SpoolFull(OSError(str(error))) from error

    def _open(self, shape: Shape) -> None:
        if not self._established:
            self.establish()
        if self.segments:
            self.seal(self.segments[-1])
        segment = Segment(self.path, shape)
        self.segments.append(segment)  # before its file, so that a file is never left unaccounted for
        self.size += shape.size
        try:
            mapped = segment.allocate(self.disk)
        except BaseException:
            with suppress(OSError):
                self.disk.remove(segment.path + NEW)
            self.reap([segment])
            raise
        self._tail = (segment, mapped, shape.marker, shape.first, shape.slots, shape.size - _END)
