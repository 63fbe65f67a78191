"""Every file operation of the spool, so that tests can substitute a disk that fails or loses writes."""

from __future__ import annotations

import errno
import fcntl
import io
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forebay.storage import private

_CANNOT_FALLOCATE = (errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)
"""What a file system without `posix_fallocate` gives. EINVAL comes from ZFS on FreeBSD."""


class FileLock:
    """An `flock`, which the system releases when the process ends, however it ends."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self.identity = _identity(os.fstat(file.fileno()))

    def release(self) -> None:
        if not self._file.closed:
            with self._file:
                fcntl.flock(self._file, fcntl.LOCK_UN)  # closing is not enough if a child has the descriptor

    def abandon(self) -> None:
        """Let go in a forked child, where unlocking would release the parent's lock."""
        self._file.close()


class Disk:
    """The real disk. Nothing is durable until `sync`, and no descriptor outlives a call but a map or lock."""

    def make_private(self, path: str) -> None:
        private.make_private(path)

    def check_private(self, path: str) -> None:
        private.check_private(path)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder))

    def time_and_size(self, path: str) -> tuple[int, int]:
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size

    def identity(self, path: str) -> object:
        """The same for all the names of one file."""
        return _identity(os.stat(path))

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        # Not `open`, which makes twice the system calls, and each waits its turn for the GIL.
        with _opened(path, os.O_RDONLY) as descriptor:
            size, data = (os.fstat(descriptor).st_size if stop is None else stop) - start, b""
            while len(data) < size and (more := os.pread(descriptor, size - len(data), start + len(data))):
                data += more
            return data

    def create(self, path: str, data: bytes) -> None:
        """Make or replace a file. If that fails, part of it may be left."""
        with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as descriptor:
            _write(descriptor, 0, data)

    def write(self, path: str, offset: int, data: bytes) -> None:
        with _opened(path, os.O_WRONLY) as descriptor:
            _write(descriptor, offset, data)

    def allocate(self, path: str, size: int) -> mmap.mmap:
        """Make and map a file of zeros. Its space is reserved, or a full disk would be a SIGBUS."""
        with _opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as descriptor:
            _reserve_space(descriptor, size)
            return mmap.mmap(descriptor, size)

    def grow(self, path: str, size: int) -> None:
        """See that a file of zeros is there, and takes up at least `size` bytes."""
        with suppress(FileNotFoundError):
            if os.stat(path).st_size >= size:
                return
        with _opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
            _reserve_space(descriptor, size)

    def rename(self, path: str, to: str) -> None:
        os.replace(path, to)

    def link(self, path: str, to: str) -> None:
        os.link(path, to)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)

    def remove_folder(self, path: str) -> None:
        os.rmdir(path)

    def sync(self, path: str) -> None:
        """Make a file's bytes durable, or a folder's names."""
        with _opened(path, os.O_RDONLY) as descriptor:
            full_sync(descriptor)

    def sync_ancestors(self, path: str) -> None:
        """Make durable the names that lead to `path`, whichever process made them."""
        device = os.stat(path).st_dev
        for folder in Path(path).resolve().parents:
            if folder.stat().st_dev == device and os.access(folder, os.R_OK | os.W_OK):
                self.sync(str(folder))

    def lock(self, path: str) -> FileLock | None:
        """Lock a file, made if need be. None if another holds it, even in this process."""
        file = io.FileIO(path, "a", opener=lambda path, flags: os.open(path, flags, 0o600))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock = FileLock(file)
            if lock.identity != self.identity(path):  # Its holder has moved the lock to another file.
                raise BlockingIOError
        except BaseException as error:
            file.close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return lock

    def is_locked(self, path: str) -> bool:
        try:
            with _opened(path, os.O_RDONLY) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


@contextmanager
def locked_within(descriptor: int, seconds: float) -> Iterator[None]:
    """Hold an open file's lock. Raises `BlockingIOError` if another has held it for `seconds`."""
    # The lock is polled, because a blocking flock has no timeout and would block every other greenlet.
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.002)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough: a forked child shares the lock


def full_sync(descriptor: int) -> None:
    """Make an open file durable. On macOS `fsync` stops at the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno != errno.ENOTSUP:  # which a network share gives
                raise
    os.fsync(descriptor)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _identity(status: os.stat_result) -> object:
    return status.st_dev, status.st_ino


def _reserve_space(descriptor: int, size: int) -> None:
    """Writing zeros comes second, since they are cached as huge pages that each sync must write whole."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
            return
        except OSError as error:
            if error.errno not in _CANNOT_FALLOCATE:
                raise
    _write(descriptor, 0, bytes(size))


def _write(descriptor: int, offset: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
