"""The names in a batcher's `dir`, and the files there that belong to no one part."""

from __future__ import annotations

import errno
import logging
import re
import struct
import time
from contextlib import suppress
from typing import NamedTuple

from forebay.errors import StorageError
from forebay.storage.disk import Disk
from forebay.storage.frames import Damage, Shape

VERSION = 3
"""The format of all that this package stores."""
NEW = ".new"
"""Ends the name of a file or folder that is still being made."""
LOCK = "lock"
RUNNING = "running"
NOTES = "notes"
HEARTBEAT = "heartbeat"
LAST_PUT = struct.Struct("<Q")
"""What `running` holds if the sink updates rows: the time of the run's last put, in nanoseconds."""
MOST_DAMAGED_FILES = 1000
MOST_DAMAGED_BYTES = 64 * 2**20

_PART = re.compile(r"([0-9]{20})-([0-9a-f]{32})-([0-9a-f]{16})")
_DAMAGED = re.compile(r"[0-9a-f]{32}-[0-9]{20}-[0-9]+\.bin")

log = logging.getLogger("forebay")


class PartName(NamedTuple):
    """When the part's run began, the run's stream, and the hash of its batcher's name."""

    started: int
    stream: str
    check: str

    @classmethod
    def parse(cls, name: str) -> PartName | None:
        found = _PART.fullmatch(name)
        return cls(int(found[1]), found[2], found[3]) if found else None

    def __str__(self) -> str:
        return f"{self.started:020}-{self.stream}-{self.check}"


class Layout:
    """Knows the paths in one `dir`. It holds no state, so any thread may use it."""

    def __init__(self, disk: Disk, folder: str) -> None:
        self.disk = disk
        self.folder = folder
        self.manifest = f"{folder}/forebay.json"
        self.spool = f"{folder}/spool"
        self.damaged = f"{folder}/damaged"
        self.reserve = f"{folder}/reserve"
        self.keyed = f"{folder}/keyed"
        self.polled = f"{folder}/polled"

    def names(self, folder: str) -> list[str]:
        try:
            return self.disk.names(folder)
        except FileNotFoundError:
            return []

    def parts(self) -> list[PartName]:
        """Oldest first."""
        return [part for name in self.names(self.spool) if (part := PartName.parse(name))]

    def path(self, part: PartName) -> str:
        return f"{self.spool}/{part}"

    def lock_path(self, part: PartName) -> str:
        return f"{self.path(part)}/{LOCK}"

    def is_held(self, part: PartName) -> bool:
        """Whether a running process has made or adopted the part."""
        return self.disk.is_locked(self.lock_path(part))

    def has_ended(self, part: PartName) -> bool:
        """Whether the run that made the part is over, whoever holds the part now."""
        return not self.disk.is_locked(f"{self.path(part)}/{RUNNING}")

    def order(self, part: PartName) -> int:
        """Parts are replayed in this order: by their last put if that is recorded, and else by their start.

        A run that put something after another run had ended has the later last put, whichever started first.
        """
        with suppress(OSError, struct.error):
            return max(part.started, *LAST_PUT.unpack(self.disk.read(f"{self.path(part)}/{RUNNING}")))
        return part.started

    def heartbeat(self, part: PartName) -> bytes:
        with suppress(OSError):
            return self.disk.read(f"{self.path(part)}/{HEARTBEAT}")
        return b""

    def take_turn_to_poll(self, seconds: float) -> bool:
        """False if some process has looked for parts to adopt within that time."""
        with suppress(OSError):
            if abs(time.time_ns() - self.disk.time_and_size(self.polled)[0]) < seconds * 10**9:
                return False
        with suppress(OSError):  # On a full disk every process polls.
            self.disk.create(self.polled, b"")
        return True

    def shapes(self, part: PartName) -> list[Shape]:
        return [shape for name in self.names(self.path(part)) if (shape := Shape.parse(name))]

    def codec(self, part: PartName) -> str | None:
        try:
            return self.disk.read(self.lock_path(part)).decode(errors="replace") or None
        except FileNotFoundError:
            return None

    def new_part(self, stream: str, check: str) -> PartName:
        """A name that sorts after every part there is, even if the clock was set back."""
        started = max([time.time_ns(), *(self.order(part) + 1 for part in self.parts())])
        return PartName(started, stream, check)

    def keep_reserve(self, size: int) -> None:
        """Set `size` bytes aside for dead letters, which must be stored before the spool can shrink."""
        try:
            self.disk.grow(self.reserve, size)
        except OSError as error:
            if error.errno != errno.EFBIG:  # A limit on one file's size does not mean that the disk is full.
                raise

    def free_reserve(self) -> bool:
        """Give back the space that was set aside. False if there was none."""
        try:
            _, size = self.disk.time_and_size(self.reserve)
            self.disk.remove(self.reserve)
        except OSError:
            return False
        return size > 0

    def remove_part(self, path: str) -> None:
        """Remove a part that has no segments. Whatever is left does no harm, and is tried again later."""
        with suppress(OSError):
            for name in self.names(path):
                if name in (LOCK, RUNNING, NOTES, HEARTBEAT) or name.endswith(NEW):
                    self.disk.remove(f"{path}/{name}")
            self.disk.remove_folder(path)

    def remove_old_drafts(self) -> None:
        """Remove the parts whose makers were killed before they had named them."""
        long_ago = time.time_ns() - 3600 * 10**9
        for name in self.names(self.spool):
            part = PartName.parse(name.removesuffix(NEW)) if name.endswith(NEW) else None
            if part and part.started < long_ago and not self.disk.is_locked(f"{self.spool}/{name}/{LOCK}"):
                self.remove_part(f"{self.spool}/{name}")

    def keep_aside(self, part: PartName, shape: Shape, damage: Damage) -> None:
        """Copy and log damage, unless an earlier run has."""
        name = f"{part.stream}-{shape.first:020}-{damage.offset}.bin"
        path = f"{self.damaged}/{name}"
        try:
            self.disk.make_private(self.damaged)
            if name in self.disk.names(self.damaged):
                return
            data = damage.data.rstrip(b"\0")
            which = "bytes" if len(data) <= MOST_DAMAGED_BYTES else f"first {MOST_DAMAGED_BYTES:,} bytes"
            data = data[:MOST_DAMAGED_BYTES]
            self._remove_oldest_damage(len(data))
            self.disk.create(path, data)
            kept = f"its {which} are kept in {path}"
        except (OSError, StorageError) as error:
            kept = f"its bytes could not be kept aside ({error})"
        where = f"{self.path(part)}/{shape.name}"
        log.error(
            "%s has %s at byte %d; intact records are unharmed, and %s",
            where,
            damage.what,
            damage.offset,
            kept,
        )

    def _remove_oldest_damage(self, size: int) -> None:
        """Delete the oldest copies of damage, until the bounds allow another of `size` bytes."""
        copies = []
        for name in filter(_DAMAGED.fullmatch, self.disk.names(self.damaged)):
            with suppress(FileNotFoundError):  # Another process is deleting old copies too.
                copies.append((*self.disk.time_and_size(path := f"{self.damaged}/{name}"), path))
        for count, (_, length, path) in enumerate(sorted(copies, reverse=True), 2):
            size += length
            if count > MOST_DAMAGED_FILES or size > MOST_DAMAGED_BYTES:
                self.disk.remove(path)
