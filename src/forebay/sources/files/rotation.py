"""Finds the files that take a path over, and those that were rotated away from it."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import FileIO


def size(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def inode(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_ino


def modified(file: FileIO) -> int:
    return os.fstat(file.fileno()).st_mtime_ns


def rotated_between(path: str, after: int, until: int) -> list[FileIO]:
    """The files such as `events.jsonl.1` or `events.jsonl-20260302` last changed then, oldest first."""
    found = []
    for file in rotated_files(path, ()):
        ending = str(file.name).removeprefix(path)
        if re.fullmatch(r"[.-][\d_-]+", ending) and size(file) and after < modified(file) <= until:
            found.append(file)
        else:
            file.close()
    found.sort(key=lambda file: (len(str(file.name)), file.name), reverse=True)  # `.2` is older than `.1`
    return sorted(found, key=modified)


def rotated_files(path: str, inodes: Collection[int]) -> Iterator[FileIO]:
    """The files beside `path` that have one of `inodes`, or a name such as `events.jsonl.1`, opened."""
    folder, name = os.path.split(path)
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name != name and (entry.name.startswith(name) or entry.inode() in inodes):
                with suppress(OSError):
                    if entry.is_file():
                        yield FileIO(entry.path)


class Successors:
    """Opens each new file at `path` as it appears, so that none is missed while reading is held up."""

    def __init__(self, path: str, current: FileIO) -> None:
        self.files: deque[FileIO] = deque()
        self._path = path
        self._latest = inode(current)

    def look(self) -> None:
        # Between the rename and the making of the new file there is none, or none that we may read.
        with suppress(OSError):
            if os.stat(self._path).st_ino != self._latest and os.path.isfile(self._path):
                file = FileIO(self._path)
                self._latest = inode(file)
                self.files.append(file)

    def in_use(self) -> bool:
        """Whether the writer has moved on. Until then it may still add to the old file."""
        return any(map(size, tuple(self.files)))
