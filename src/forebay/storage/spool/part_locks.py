"""Holds the locks of any number of adopted parts with a few file descriptors.

An `flock` belongs to a file, under whatever names. So once a few locks are held, the next part's `lock` is
replaced with a hard link to one of them, and its own descriptor is closed. The part is locked throughout. The
file's text names the part's codec, so only files with the same text are joined.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field

from forebay.storage.disk import Disk, FileLock
from forebay.storage.layout import NEW

MOST_SEPARATE_LOCKS = 4


@dataclass(eq=False)
class _Held:
    lock: FileLock
    text: bytes = b""
    paths: dict[str, None] = field(default_factory=dict)
    """The names of the file, in the order in which they were added."""


class PartLocks:
    """Owns the descriptors. Calls must not overlap, except for `abandon`."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._by_file: dict[object, _Held] = {}

    def acquire(self, path: str) -> bool:
        """Lock the file at `path`. False if another spool holds it."""
        with suppress(FileNotFoundError):
            if held := self._by_file.get(self._disk.identity(path)):
                held.paths[path] = None  # An earlier adopter linked this lock to one that is held.
                return True
        if (lock := self._disk.lock(path)) is None:
            return False
        self._by_file[lock.identity] = held = _Held(lock, paths={path: None})
        held.text = self._disk.read(path)
        if len(self._by_file) > MOST_SEPARATE_LOCKS:
            with suppress(OSError):  # On failure the lock keeps its descriptor, and later parts join it.
                self._join(path, held)
        return True

    def release(self, path: str) -> None:
        """Stop holding `path`, if it is held. The file is unlocked with its last name."""
        for identity, held in list(self._by_file.items()):
            held.paths.pop(path, None)
            if not held.paths:
                del self._by_file[identity]
                held.lock.release()

    def abandon(self) -> None:
        """Close the descriptors in a forked child, which leaves the parent's locks held."""
        for held in list(self._by_file.values()):
            held.lock.abandon()

    def _join(self, path: str, own: _Held) -> None:
        for other in reversed(self._by_file.values()):
            if other is not own and other.text == own.text:
                self._disk.remove(path + NEW)
                self._disk.link(next(reversed(other.paths)), path + NEW)
                self._disk.rename(path + NEW, path)
                other.paths[path] = None
                del self._by_file[own.lock.identity]
                own.lock.release()
                return
