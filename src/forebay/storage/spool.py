"""Items on disk, from the moment they are accepted until they are settled.

The invariants:

- A record whose `append` returned is replayed after a kill, unless it was settled. Once `sync` has covered
  it, the same holds after a power cut.
- A part has one holder at a time, and only the process that made it appends to it.
- Nothing below a floor, and nothing of a finished stream, is ever replayed.
- Settling and deleting need no free space, and memory does not grow with the backlog.
"""

from __future__ import annotations

import errno
import os
from _thread import RLock
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from forebay.errors import StorageError
from forebay.model.options import Codec
from forebay.storage.codec import Encoded, codec_name
from forebay.storage.disk import Disk
from forebay.storage.frames import Record
from forebay.storage.layout import Layout, PartName, log
from forebay.storage.part import Part
from forebay.storage.writer import SpoolFull, Writer

__all__ = ["Spool", "SpoolFull"]

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Spool:
    """This process's part of `dir`, and the parts it has adopted.

    `append` is called with `lock` held. Every other method takes it, briefly, and leaves it for slow I/O.
    Only `sync`, `finished` and `close` wait for the disk to make something durable.

    Attributes:
        peers: How many other live parts the last `adopt` saw.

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
        disk: Disk | None = None,
    ) -> None:
        self.peers = 0
        self._lock = lock
        self._layout = layout = Layout(disk or Disk(), os.path.abspath(dir))
        self._adopted: dict[str, Part] = {}
        self._scanning: list[Part] = []
        self._complained: set[str] = set()
        self._spent: set[str] = set()  # finished, though a stray file may keep the folder there
        try:
            layout.disk.make_private(layout.folder)
            name = layout.signed_as(name)
            layout.check_owner(name)
            self._own = Writer(
                layout,
                lock,
                owner=name,
                stream=stream,
                codec=codec_name(codec),
                fsync=fsync,
                max_disk=max_disk,
                adopted_size=partial(_total_size, self._adopted),
            )
            self._establish()
        except OSError as error:
            raise StorageError(f"cannot use {dir}: {error}; mend that, or choose another dir") from error
        self.append = self._own.append

    @property
    def size(self) -> int:
        """The bytes in the segments that are held."""
        with self._lock:
            return self._own.size + _total_size(self._adopted)

    def discard(self, number: int) -> None:
        """After an `append` that was interrupted, see that its record is never read or replayed."""
        if not self._own.closed:
            self._own.discard(number)

    def settle(self, stream: str, numbers: Sequence[int]) -> None:
        """Note ascending `numbers` as never to be replayed, and delete the segments that this empties."""
        if numbers and (part := self._part(stream)):
            part.settle(numbers)

    def read(self, stream: str, start: int, limit: int) -> list[Record]:
        """Up to `limit` unsettled records from number `start`, in order. Empty only if there are no more.

        A damaged record is skipped, kept aside and logged.

        Raises:
            OSError: A file is there but cannot be read now. Nothing is skipped: try again.
        """
        if (part := self._part(stream)) is None:
            return []
        return [(number, Encoded.by(part.codec, data)) for number, data in part.read(start, limit)]

    def adopt(self) -> list[tuple[str, int]]:
        """Take over the parts of processes that have ended, oldest first: their streams and record counts."""
        adopted, peers = [], 0
        for name in self._others():
            part = Part(self._layout, name, self._lock, self._own.fsync, self._own.codec)
            self._scanning.append(part)  # so that a child forked meanwhile lets go of its lock
            try:
                part.file_lock = part.disk.lock(f"{part.path}/lock")
                if part.file_lock is None:
                    peers += 1
                    continue
                count = part.recover()
                with self._lock:
                    if not self._own.closed:
                        self._adopted[name.stream] = part
                        adopted.append((name.stream, count))
            except FileNotFoundError:
                pass  # its holder has just finished it
            except (OSError, StorageError) as error:
                self._complain(part.path, error)
                peers += 1  # it is worth another look
            finally:
                if not adopted or adopted[-1][0] != name.stream:
                    part.release()
                self._scanning.remove(part)
        self.peers = peers
        return adopted

    def sync(self) -> int:
        """Make all that was appended durable, and give a number below which every record is. One thread only.

        Raises:
            OSError: Some records may not be durable. The next call writes them again.
        """
        if self._own.closed:
            return self._own.durable
        durable = self._own.sync()
        for part in self._parts()[1:]:
            with suppress(OSError):  # it only holds back a floor
                part.sync_removals()
        return durable

    def floors(self) -> dict[str, int]:
        """For each stream held, the number below which nothing can ever be replayed."""
        return {part.name.stream: part.floor() for part in self._parts()}

    def finished(self) -> list[str]:
        """The adopted streams that are now gone for good, each given once."""
        gone = []
        for part in self._parts()[1:]:
            if all(segment.settled for segment in part.segments[:]) and part.retire():
                with self._lock:
                    if self._adopted.pop(part.name.stream, None):
                        gone.append(part.name.stream)
                        self._spent.add(part.name.stream)
                part.release()
        return gone

    def close(self) -> list[str]:
        """Let go of every part, remove the empty ones, and give their streams."""
        with self._lock:
            parts = self._parts()
            self._own.stop()
            self._adopted.clear()
        try:
            return [part.name.stream for part in parts if part.retire()]
        finally:
            for part in parts:
                part.release()

    def abandon(self) -> None:
        """Let go in a forked child. It takes no lock, writes nothing, and leaves the parent's locks held."""
        self._own.stop()
        for part in [self._own, *self._adopted.values(), *self._scanning]:
            if part.file_lock is not None:
                part.file_lock.abandon()
        self._adopted.clear()

    def _establish(self) -> None:
        try:
            self._layout.sweep()
            self._own.establish()
        except BaseException as error:
            # On a full disk the backlog must still drain. `append` makes the part once there is room.
            if not (isinstance(error, OSError) and error.errno in _NO_SPACE):
                self.close()
                raise

    def _part(self, stream: str) -> Part | None:
        if self._own.closed:
            return None
        return self._own if stream == self._own.name.stream else self._adopted.get(stream)

    def _parts(self) -> list[Part]:
        """Those held, this process's own first."""
        with self._lock:
            return [] if self._own.closed else [self._own, *self._adopted.values()]

    def _others(self) -> list[PartName]:
        own = self._own
        try:
            found = [] if own.closed else self._layout.parts()
        except OSError as error:
            self._complain(self._layout.spool, error)
            return []
        with self._lock:
            self._spent &= {name.stream for name in found}
            known = {own.name.stream, *self._adopted, *self._spent}
        return [name for name in found if name.check == own.name.check and name.stream not in known]

    def _complain(self, path: str, error: Exception) -> None:
        if path not in self._complained:
            self._complained.add(path)
            log.error("cannot replay %s for now, and its items stay there: %s", path, error)


def _total_size(parts: dict[str, Part]) -> int:
    return sum(part.size for part in parts.values())
