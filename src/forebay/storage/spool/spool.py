"""Items on disk, from the moment they are accepted until they are settled.

A `dir` holds one part for each run of a process, and a part is a series of segment files. A process appends
to its own part, and adopts the parts of processes that have ended. Settling an item writes a mark beside its
record, and a segment is deleted once all its records are settled.

The spool shares the engine's lock, and does no I/O while that is held. So the steps that the engine takes
under it only change memory, and each leaves its I/O to a second call, made without the lock:

    try_append, check_room  ->  allocate
    note_settled, discard   ->  write_marks, then delete_settled

What must stay true:

- A record that was appended is replayed after a kill, unless its mark was written. Once `sync` has covered
  it, the same holds after a power cut.
- A part has one holder at a time, and only the process that made it appends to it.
- Nothing below a floor, and nothing of a finished stream, is ever replayed.
- Settling and deleting need no free space, and memory does not grow with the backlog.
"""

from __future__ import annotations

import errno
import math
import os
from _thread import RLock
from collections.abc import Iterable, Sequence
from contextlib import suppress

from forebay.errors import ForebayError, StorageError
from forebay.model.options import Codec
from forebay.storage.codec import Encoded, codec_name
from forebay.storage.disk import Disk
from forebay.storage.frames import LONGEST_PAYLOAD, Record, size_for
from forebay.storage.layout import HEARTBEAT, NOTES, Layout
from forebay.storage.spool.adoption import AdoptedParts
from forebay.storage.spool.notes import Note, read_notes, write_notes
from forebay.storage.spool.part import Part
from forebay.storage.spool.segment import Segment
from forebay.storage.spool.writer import PartWriter
from forebay.waiting import InterruptSafeLock

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class SpoolFull(ForebayError):
    """There is no room for a record now. `error` is what the disk said, or None if `max_disk` was reached."""

    def __init__(self, error: Exception | None = None) -> None:
        super().__init__(f"the spool cannot be written ({error})" if error else "max_disk is reached")
        self.error = error


class Spool:
    """Owns this process's part of `dir`, and the parts that it has adopted.

    Only `sync`, `finished` and `close` wait for the disk to make something durable.

    Args:
        former_name: The batcher's name in format 1, if that was another.
        records_last_put: Record when this process last put an item, so that its part is replayed after the
            parts of processes that had ended by then.

    Raises:
        StorageError: `dir` is another batcher's or user's, is in a newer format, or cannot be used.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        name: str,
        stream: str,
        max_disk: int,
        fsync: bool,
        lock: RLock,
        codec: Codec | None = None,
        former_name: str | None = None,
        records_last_put: bool = False,
        disk: Disk | None = None,
    ) -> None:
        self._lock = lock
        self._max_disk = max_disk
        self._layout = layout = Layout(disk or Disk(), os.path.abspath(dir))
        self._to_mark: dict[Segment, Part] = {}
        self._to_delete: dict[Segment, Part] = {}
        self._allocating = InterruptSafeLock(self._release_lock)
        self._marking = InterruptSafeLock(self._release_lock)
        try:
            layout.disk.make_private(layout.folder)
            self._own = PartWriter(
                layout,
                lock,
                name=name,
                former_name=former_name,
                stream=stream,
                codec=codec_name(codec),
                fsync=fsync,
                max_disk=max_disk,
                records_last_put=records_last_put,
            )
            self._adopted = AdoptedParts(self._own)
            self._create_own_part()
        except OSError as error:
            raise StorageError(f"cannot use {dir}: {error}; mend that, or choose another dir") from error
        self.try_append = self._own.try_append

    # These do no I/O, so the lock may be held.

    @property
    def size(self) -> int:
        """The bytes in the segments that are held."""
        with self._lock:
            return self._own.size + sum(part.size for part in self._adopted.parts.values())

    @property
    def peers(self) -> int:
        """How many parts the last `adopt` left because they were in use."""
        return self._adopted.peers

    @property
    def more_to_adopt(self) -> bool:
        """The last `adopt` stopped at its `max_bytes`."""
        return self._adopted.stopped_early

    @property
    def marks_need_io(self) -> bool:
        """False if `write_marks` would only write to mapped memory."""
        return any(segment.map is None for segment in list(self._to_mark))

    def can_delete(self, *, tail: bool = False) -> bool:
        """Whether `delete_settled` has anything to do."""
        last = self._own.tail if tail else None
        return bool(self._to_delete) or (last is not None and last.settled and not last.empty)

    @property
    def busy_here(self) -> bool:
        """True in a signal handler or destructor that interrupted the spool's I/O."""
        return self._allocating.held_here() or self._marking.held_here()

    def check_room(self, length: int) -> None:
        """After `try_append` has failed, see whether `allocate` can help a payload of `length` bytes.

        Raises:
            SpoolFull: Not until more is settled.
            ValueError: Never.
        """
        if (least := size_for(length)) > self._max_disk or length > LONGEST_PAYLOAD:
            raise ValueError(
                f"an item of {length:,} bytes can never fit the spool (max_disk is {self._max_disk:,}, and "
                "an item is under 4 GiB); raise max_disk, or put smaller items"
            )
        if self._own.closed:
            raise SpoolFull(OSError(errno.EBADF, "the spool is closed"))
        with self._lock:
            waiting = (*self._to_mark, *self._to_delete)
            can_free = self._own.has_unused_segment or any(segment.settled for segment in waiting)
            if not can_free and self.size + least > self._max_disk:
                raise SpoolFull

    def discard(self, number: int) -> None:
        """After a `try_append` that was interrupted, see that its record is never read or replayed."""
        with self._lock:
            self._own.erase_last(number)
            self.note_settled(self._own.name.stream, [number])

    def note_settled(self, stream: str, numbers: Sequence[int]) -> None:
        """Note ascending `numbers` as never to be read again. A kill replays them until `write_marks`."""
        if numbers and (part := self._part(stream)):
            with self._lock:
                self._to_mark.update(dict.fromkeys(part.settle(numbers), part))

    def unsettled_adopted(self) -> list[str]:
        """The adopted streams that still have items."""
        parts = list(self._adopted.parts.items())
        return [stream for stream, part in parts if not all(each.settled for each in part.segments[:])]

    def floor(self, stream: str) -> int:
        """The number below which nothing of `stream` can ever be replayed. 0 if it is not held."""
        return part.floor() if (part := self._part(stream)) else 0

    # These do I/O, so the lock must not be held.

    def note_keyed(self) -> None:
        """Record that the items are batched by key, for whoever drains them without their batcher."""
        with suppress(OSError):  # On a full disk the backlog must still drain.
            self._layout.disk.create(self._layout.keyed, b"")

    def allocate(self, number: int, length: int) -> None:
        """Make a segment for a payload of `length` bytes, numbered `number` or higher, unless there is one.

        Another thread may take the room first, so `try_append` can still fail.

        Raises:
            SpoolFull: `max_disk` or the disk has no room.
        """
        if self._own.closed or self.busy_here:
            raise SpoolFull(OSError(errno.EAGAIN, "it is closed, or in use by the code that was interrupted"))
        if full := self._allocating.run(self._allocate, number, length):
            raise full

    def append(self, number: int, payload: bytes) -> None:
        """`try_append`, with `allocate` when that is needed."""
        while True:
            with self._lock:
                if self.try_append(number, payload):
                    return
            self.check_room(len(payload))
            self.allocate(number, len(payload))

    def write_marks(self) -> None:
        """Record all that has been settled so far."""
        if self._to_mark and not self._marking.held_here():
            self._marking.run(self._write_marks)

    def delete_settled(self, *, tail: bool = False) -> None:
        """Delete the segments that `write_marks` found settled and, if asked, the one being appended to."""
        if self.can_delete(tail=tail) and not self.busy_here:
            self._allocating.run(self._delete_settled, tail)

    def read(self, stream: str, start: int, limit: int) -> list[Record]:
        """Up to `limit` unsettled records from number `start`, in order. Empty only if there are no more.

        A damaged record is skipped, kept aside and logged.

        Raises:
            OSError: A file is there but cannot be read now. Nothing is skipped: try again.
        """
        if (part := self._part(stream)) is None:
            return []
        return [(number, Encoded.by(part.codec, data)) for number, data in part.read(start, limit)]

    def adopt(self, max_bytes: float = math.inf) -> list[tuple[str, int]]:
        """Take over the parts of processes that have ended, in `order`: their streams and record counts.

        Counting reads each part through. It stops before the part that would take that past `max_bytes`.
        """
        return self._adopted.adopt(max_bytes)

    def take_turn_to_poll(self, seconds: float) -> bool:
        """Whether to call `adopt` now. Peers take turns, or polling would cost the square of their number."""
        return not self.peers or self._layout.take_turn_to_poll(seconds)

    def order(self, stream: str) -> int:
        """An adopted stream's place among those that are to be replayed. The lowest goes first."""
        return self._layout.order(part.name) if (part := self._part(stream)) else 0

    def ended_elsewhere(self) -> list[tuple[str, int, bytes]]:
        """The stream, order and heartbeat of each ended run that has records and is not held here."""
        layout = self._layout
        return [
            (part.stream, layout.order(part), layout.heartbeat(part))
            for part in layout.parts()
            if part.check in self._own.owner.checks and self._part(part.stream) is None
            if layout.has_ended(part) and layout.shapes(part)
        ]

    def write_heartbeat(self, stream: str, heartbeat: bytes) -> None:
        if (part := self._part(stream)) is not None and heartbeat != self._layout.heartbeat(part.name):
            with suppress(OSError):  # On a full disk the other processes stop waiting, and log it.
                part.disk.create(f"{part.path}/{HEARTBEAT}", heartbeat)

    def notes(self, stream: str) -> list[Note]:
        """The notes that an adopted part's last holder left on items that are still unsettled."""
        if (part := self._part(stream)) is None:
            return []
        found = read_notes(part.disk, f"{part.path}/{NOTES}")
        return [note for note in found if part.has_unsettled(note.first, note.last)]

    def write_notes(self, stream: str, notes: Iterable[Note]) -> None:
        if (part := self._part(stream)) is not None:
            write_notes(part.disk, f"{part.path}/{NOTES}", notes)

    def stop_adopting(self) -> None:
        """Have an `adopt` on another thread return soon, and later ones do nothing."""
        self._adopted.cancelled = True

    def sync(self) -> int:
        """Make all that was appended durable, and give a number below which every record is. One thread only.

        Raises:
            OSError: Some records may not be durable. The next call writes them again.
        """
        if self._own.closed:
            return self._own.durable
        durable = self._own.sync()
        for part in list(self._adopted.parts.values()):
            with suppress(OSError):  # a failed sync only holds back a floor
                part.sync_removals()
        return durable

    def finished(self) -> list[str]:
        """The adopted streams that are now gone for good, each given once."""
        return self._adopted.remove_finished()

    def close(self) -> list[str]:
        """Let go of every part, remove the empty ones, and give their streams."""
        if self._own.closed:
            return []
        self.stop_adopting()
        with self._lock:
            self._own.stop()
        return self._close() if self._allocating.held_here() else self._allocating.run(self._close)

    def abandon(self) -> None:
        """Let go in a forked child. It takes no lock, writes nothing, and leaves the parent's locks held."""
        self._own.stop()
        self._own.unmap()
        self._to_mark.clear()
        self._to_delete.clear()
        self._adopted.abandon()
        for held in list(self._own.file_locks.values()):
            held.abandon()

    def _create_own_part(self) -> None:
        try:
            self._layout.remove_old_drafts()
            self._own.create()
        except BaseException as error:
            # On a full disk the backlog must still drain. `allocate` makes the part once there is room.
            if not (isinstance(error, OSError) and error.errno in _NO_SPACE):
                self.close()
                raise

    def _part(self, stream: str) -> Part | None:
        if self._own.closed:
            return None
        return self._own if stream == self._own.name.stream else self._adopted.parts.get(stream)

    def _allocate(self, number: int, length: int) -> SpoolFull | None:
        if self._own.closed or self._own.fits(number, length):
            return None
        self.write_marks()
        self._delete_settled(tail=True)
        if (held := self.size) + size_for(length) > self._max_disk:
            return SpoolFull()
        try:
            self._own.add_segment(number, length, held)
        except (OSError, StorageError) as error:
            return SpoolFull(error)
        return None

    def _write_marks(self) -> None:
        for segment, part in list(self._to_mark.items()):
            part.write_marks(segment)
            with self._lock:
                if segment.settled and segment is not self._own.tail:
                    self._to_delete[segment] = part
                if not segment.to_mark.edges:
                    self._to_mark.pop(segment, None)

    def _delete_settled(self, tail: bool) -> None:
        for segment, part in list(self._to_delete.items()):
            part.delete_settled([segment])
            with self._lock:
                self._to_delete.pop(segment, None)
        if tail:
            self._own.delete_unused_segments()

    def _close(self) -> list[str]:
        own, gone = self._own, []
        try:
            self.write_marks()
            own.unmap()
            self._delete_settled(tail=True)
            gone += [own.name.stream] if own.remove_if_empty() else []
        finally:
            for held in own.file_locks.values():
                held.release()
            gone += self._adopted.close()
        with suppress(OSError):
            if not self._layout.parts():
                self._layout.free_reserve()
        return gone

    def _release_lock(self) -> None:
        """Ctrl-C can land inside the entry or the exit of `with lock`, and leave it held."""
        while self._lock._is_owned():  # type: ignore[attr-defined]
            self._lock.release()
