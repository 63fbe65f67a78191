"""What a spool holds, found without changing it, adopting it or decoding anything."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from forebay.errors import StorageError
from forebay.storage.disk import Disk
from forebay.storage.frames import Shape, read_segment
from forebay.storage.layout import Layout, PartName
from forebay.storage.manifest import claim, read_owner


class Flaw(NamedTuple):
    file: str
    offset: int
    what: str


@dataclass(slots=True)
class PartSurvey:
    """One process's part. `live` means that a process holds it, so its figures are already out of date."""

    stream: str
    started: float
    live: bool
    codec: str | None
    segments: int = 0
    bytes: int = 0
    pending: int = 0
    damage: list[Flaw] = field(default_factory=list)


class Survey:
    """A batcher's `dir`, read only.

    Attributes:
        name: Its batcher's name, or None if the record of that is missing or damaged.
        kept_aside: The files that hold damage found earlier.
        keyed: A batcher with `key` has used it.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._layout = layout = Layout(Disk(), os.fspath(folder))
        owner = read_owner(layout)
        self.name = None if owner is None else owner.name
        if self.name is None and not layout.parts():
            raise StorageError(f"{layout.folder} holds no spool; give the folder that a batcher has as dir")
        self.kept_aside = [f"{layout.damaged}/{name}" for name in layout.names(layout.damaged)]
        self.keyed = os.path.exists(layout.keyed)

    def is_owned_by(self, name: str | None, former_name: str | None) -> bool:
        """Whether a batcher of that name could open the folder."""
        with suppress(StorageError):
            return name is not None and bool(claim(self._layout, name, former_name))
        return False

    def codecs(self) -> set[str]:
        """The names of the codecs that the records were written with, read only from private files."""
        layout = self._layout
        names = set()
        for part in filter(layout.shapes, layout.parts()):
            with suppress(FileNotFoundError):
                for path in (layout.folder, layout.spool, layout.path(part), layout.lock_path(part)):
                    layout.disk.check_private(path)
                names.add(layout.codec(part))
        return {name for name in names if name}

    def streams(self) -> dict[str, bool]:
        """The stream of each part, and whether a running process holds it. No record is read."""
        return {part.stream: self._layout.is_held(part) for part in self._layout.parts()}

    def parts(self) -> list[PartSurvey]:
        """Read and check every record."""
        return [self._part(name) for name in self._layout.parts()]

    def _part(self, name: PartName) -> PartSurvey:
        layout = self._layout
        part = PartSurvey(name.stream, name.started / 1e9, layout.is_held(name), layout.codec(name))
        for shape in layout.shapes(name):
            self._add(part, f"{layout.path(name)}/{shape.name}", shape)
        return part

    def _add(self, part: PartSurvey, path: str, shape: Shape) -> None:
        read = self._layout.disk.read
        try:
            records, damage = read_segment(shape, read(path))
            if damage and part.live:  # a write in progress looks like damage, but not twice in one place
                again = {each.offset for each in read_segment(shape, read(path))[1]}
                damage = [each for each in damage if each.offset in again]
        except FileNotFoundError:
            return
        part.segments += 1
        part.bytes += shape.size
        part.pending += len(records)
        part.damage += [Flaw(path, each.offset, each.what) for each in damage]
