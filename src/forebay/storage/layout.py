"""The names in a batcher's `dir`, and whose it is."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import time
from contextlib import suppress
from typing import NamedTuple

from forebay.errors import StorageError
from forebay.storage.disk import Disk
from forebay.storage.frames import Damage, Shape
from forebay.storage.moves import moved_together

VERSION = 1
NEW = ".new"
MOST_DAMAGED_FILES = 1000
MOST_DAMAGED_BYTES = 64 * 2**20

_PART = re.compile(r"([0-9]{20})-([0-9a-f]{32})-([0-9a-f]{16})")
_DAMAGED = re.compile(r"[0-9a-f]{32}-[0-9]{20}-[0-9]+\.bin")

log = logging.getLogger("forebay")


class PartName(NamedTuple):
    started: int
    stream: str
    check: str

    @classmethod
    def parse(cls, name: str) -> PartName | None:
        found = _PART.fullmatch(name)
        return cls(int(found[1]), found[2], found[3]) if found else None

    def __str__(self) -> str:
        return f"{self.started:020}-{self.stream}-{self.check}"


def check_of(name: str, version: int = VERSION) -> str:
    return hashlib.sha256(f"{version}:{name}".encode(errors="surrogatepass")).hexdigest()[:16]


class Layout:
    def __init__(self, disk: Disk, folder: str) -> None:
        self.disk = disk
        self.folder = folder
        self.manifest = f"{folder}/forebay.json"
        self.spool = f"{folder}/spool"
        self.damaged = f"{folder}/damaged"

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

    def shapes(self, part: PartName) -> list[Shape]:
        return [shape for name in self.names(self.path(part)) if (shape := Shape.parse(name))]

    def codec(self, part: PartName) -> str | None:
        try:
            return self.disk.read(f"{self.path(part)}/lock").decode(errors="replace") or None
        except FileNotFoundError:
            return None

    def new_part(self, name: str, stream: str) -> PartName:
        """A name that sorts after every part there is, even if the clock was set back."""
        started = max([time.time_ns(), *(part.started + 1 for part in self.parts())])
        return PartName(started, stream, check_of(name))

    def owner(self) -> str | None:
        """The name of the batcher whose folder this is, or None if that is missing or damaged."""
        try:
            found = json.loads(self.disk.read(self.manifest))
            version, name = int(found["format"]), str(found["name"])
        except (FileNotFoundError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return None
        if version > VERSION and found.get("check") != check_of(name):
            raise StorageError(f"{self.folder} has format {version}, from a newer release; upgrade forebay")
        return name if found.get("check") == check_of(name) else None

    def signed_as(self, name: str) -> str:
        """The name by which this folder knows the batcher `name`: its old one, if they have been moved."""
        if (owner := self.owner()) is None or owner == name:
            return name
        signed_in = str(json.loads(self.disk.read(self.manifest)).get("folder"))
        return owner if moved_together(owner, signed_in, name, self.folder) else name

    def check_owner(self, name: str) -> bool:
        """Refuse the folder of another batcher. False if it has yet to be signed."""
        owner = self.owner()
        if owner is None and any(part.check != check_of(name) for part in self.parts()):
            raise StorageError(
                f"{self.folder} holds the items of a batcher that is not named {name!r}; "
                "give each batcher a dir of its own"
            )
        if owner not in (None, name):
            raise StorageError(
                f"{self.folder} belongs to the batcher named {owner!r}, not {name!r}; give each batcher a "
                f"dir of its own or, if the destination is the same or has moved, pass name={owner!r}"
            )
        return owner is not None

    def sign(self, name: str, scratch: str) -> None:
        """Record whose folder this is, by way of a file in `scratch`, unless another gets there first."""
        if self.check_owner(name):
            return
        draft = f"{scratch}/forebay.json{NEW}"
        text = json.dumps({"format": VERSION, "name": name, "check": check_of(name), "folder": self.folder})
        self.disk.create(draft, f"{text}\n".encode())
        try:
            self.disk.link(draft, self.manifest)
        except FileExistsError:
            if not self.check_owner(name):
                self.disk.rename(draft, self.manifest)
                log.warning("%s was damaged, and has been written again", self.manifest)
        with suppress(OSError):
            self.disk.remove(draft)

    def remove_part(self, path: str) -> None:
        """Remove a part that has no segments. Whatever is left does no harm, and is tried again later."""
        with suppress(OSError):
            for name in self.names(path):
                if name == "lock" or name.endswith(NEW):
                    self.disk.remove(f"{path}/{name}")
            self.disk.remove_folder(path)

    def sweep(self) -> None:
        """Remove the parts whose makers were killed before they had named them."""
        long_ago = time.time_ns() - 3600 * 10**9
        for name in self.names(self.spool):
            part = PartName.parse(name.removesuffix(NEW)) if name.endswith(NEW) else None
            if part and part.started < long_ago and not self.disk.is_locked(f"{self.spool}/{name}/lock"):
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
            self._make_way(len(data))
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

    def _make_way(self, size: int) -> None:
        """Delete the oldest copies of damage, until the bounds allow another of `size` bytes."""
        copies = []
        for name in filter(_DAMAGED.fullmatch, self.disk.names(self.damaged)):
            with suppress(FileNotFoundError):  # another process makes way too
                copies.append((*self.disk.time_and_size(path := f"{self.damaged}/{name}"), path))
        for count, (_, length, path) in enumerate(sorted(copies, reverse=True), 2):
            size += length
            if count > MOST_DAMAGED_FILES or size > MOST_DAMAGED_BYTES:
                self.disk.remove(path)
