"""Appending to a JSON Lines file."""

from __future__ import annotations

import errno
import json
import logging
import mmap
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forebay.errors import Broken, Unavailable
from forebay.model.batch import Results
from forebay.model.traits import built_in
from forebay.rows import snapshot
from forebay.sinks import messages
from forebay.storage.disk import Disk, full_sync, locked_within

log = logging.getLogger("forebay")

_TEMPORARY = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}


@built_in
class JSONLines:
    """Appends each row to `path` as one line of JSON.

    Threads and processes may share the file: a batch goes in whole, under a lock, or not at all. The file is
    opened anew for each batch, so it can be rotated by renaming. Half a line left by a killed writer is
    moved to `<path>.torn` before the next batch.

    Args:
        fsync: Wait for the disk, so that a written row outlasts a power cut.
        timeout: How long to wait for another writer's lock, in seconds.
    """

    snapshot = staticmethod(snapshot)
    items_cause_server_errors = False

    def __init__(
        self, path: str | os.PathLike[str], *, fsync: bool = True, timeout: float = messages.TIMEOUT
    ) -> None:
        if "://" in os.fspath(path):
            raise ValueError("path is a URL; give the path of a file, or use from_url")
        self.path = Path(path).expanduser().absolute()
        self.name = f"jsonl:///{self.path}"
        self._fsync = fsync
        self._timeout = messages.check_timeout(timeout)

    def __repr__(self) -> str:
        return f"<JSONLines {self.path}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        return messages.deliver(batch, messages.encode, self._send)

    def _send(self, lines: list[bytes]) -> list[None]:
        try:
            with self._locked() as fd:
                self._repair_last_line(fd)
                self._append(fd, b"\n".join(lines) + b"\n")
        except OSError as error:
            kind = Unavailable if error.errno in _TEMPORARY else Broken
            hint = "; create its folder" if error.errno == errno.ENOENT else ""
            raise kind(f"cannot write {error.filename or self.path}: {error.strerror}{hint}") from error
        return [None] * len(lines)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                raise Broken(f"{self.path} is not a regular file, so a failed write could not be undone")
            with locked_within(fd, self._timeout):
                yield fd
        except BlockingIOError:
            raise Unavailable(f"another writer has kept {self.path} locked") from None
        finally:
            os.close(fd)

    def _repair_last_line(self, fd: int) -> None:
        """Make the file end in a line break: add one to a whole line, or move a torn line aside."""
        size = os.fstat(fd).st_size
        if size == 0 or os.pread(fd, 1, size - 1) == b"\n":
            return
        with mmap.mmap(fd, size, access=mmap.ACCESS_READ) as content:
            tail = content[content.rfind(b"\n") + 1 :]
        if not _is_torn(tail):
            os.write(fd, b"\n")
            return
        with open(f"{self.path}.torn", "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as aside:
            aside.write(tail + b"\n")
        os.ftruncate(fd, size - len(tail))
        log.warning("%s ended in half a line, which is now in %s", self.path, aside.name)

    def _append(self, fd: int, data: bytes) -> None:
        """Append all of `data`, or cut the file back to its former size."""
        size = os.fstat(fd).st_size
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[os.write(fd, rest) :]
            if self._fsync:
                full_sync(fd)
                if size == 0:
                    Disk().sync(str(self.path.resolve().parent))
        except BaseException:
            try:
                os.ftruncate(fd, size)
            except OSError as error:
                message = f"cannot undo a failed write to {self.path}: {error.strerror}"
                raise Unavailable(message, maybe_written=True) from error
            raise


def _is_torn(tail: bytes) -> bool:
    """Whether `tail` is part of a row, or the zeros that a power cut leaves, and not a whole line."""
    if not tail.startswith((b"{", b"\0")):
        return False
    try:
        json.loads(tail)
    except (ValueError, RecursionError):
        return True
    return False
