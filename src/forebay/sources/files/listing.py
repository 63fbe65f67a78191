"""Finds files: those that a SOURCE names, and those that were rotated away from a path."""

from __future__ import annotations

import fcntl
import glob
import os
import re
import struct
import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from typing import NamedTuple

from forebay.sources.files.content import COMPRESSION_SUFFIX, COMPRESSIONS
from forebay.sources.files.formats import format_of

_NUMBER = rf"[.-](\d[\d_-]*)({COMPRESSION_SUFFIX})?"
_ROTATED = re.compile("(.+?)" + _NUMBER)
_INNER_NUMBER = r"[._-]\d[\dT._:-]*"
_LONGEST_COUNTER = 4
"""A longer number in a rotated file's name is a date."""
_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16


class Signature(NamedTuple):
    """Changes whenever a file does. The times are in nanoseconds."""

    inode: int
    size: int
    modified: int
    changed: int


def signature(file: FileIO | str) -> Signature:
    status = os.stat(file if isinstance(file, str) else file.fileno())
    return Signature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def generation(file: FileIO) -> int:
    """Tells a file from a deleted one whose inode it was given. It is 0 if the file system does not say."""
    if sys.platform == "linux":
        with suppress(OSError):
            return int.from_bytes(fcntl.ioctl(file, _FS_IOC_GETVERSION, bytes(8)))
    return 0


def resolved(path: str) -> str:
    """`path` with the links among its folders resolved."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def uncompressed(path: str) -> str:
    return re.sub(f"(?:{COMPRESSION_SUFFIX})$", "", path)


def compression_variants(path: str) -> list[str]:
    """The paths that differ from `path` by no more than a compression suffix."""
    return [uncompressed(path) + suffix for suffix in ("", *(each.suffix for each in COMPRESSIONS))]


class Rotated(NamedTuple):
    """The parts of a name such as `app.log.2.gz` or `app.log-20260302`."""

    base: str
    number: str
    compression: str | None

    def counter(self) -> int | None:
        return int(self.number) if self.number.isdigit() and len(self.number) <= _LONGEST_COUNTER else None


def rotated_name(path: str) -> Rotated | None:
    folder, name = os.path.split(path)
    if found := _ROTATED.fullmatch(name):
        base = os.path.join(folder, found[1])
        if format_of(base) or os.path.isfile(base):
            return Rotated(base, found[2], found[3])
    return None


def log_name(path: str) -> str:
    """The log that `path` was rotated from, to judge by its name, or else `path` without compression.

    A name such as `app.1.log` counts only beside `app.log`, since the logs of workers are numbered too.
    """
    rotated = rotated_name(path)
    folder, name = os.path.split(path := rotated.base if rotated else uncompressed(path))
    base = os.path.join(folder, re.sub(rf"{_INNER_NUMBER}(?=\.\w+$)", "", name))
    return base if os.path.isfile(base) else path


def is_named_as_log(path: str) -> bool:
    return bool(re.search(r"\.log\b", os.path.basename(path)) or rotated_name(path))


def is_log(path: str) -> bool:
    return is_named_as_log(path) or any(each.rotated for each in siblings([path], ()))


def is_numbered_rotation(path: str) -> bool:
    """Whether this name, such as `app.log.1` or `app.1.log`, goes to another file at each rotation."""
    counted = re.search(r"\.\d+\.log$", uncompressed(path)) and log_name(path) != uncompressed(path)
    return bool(counted or rotated_name(path))


def oldest_first(path: str) -> list[object]:
    """Sorts `9.csv` before `10.csv`, and `app.log.2` before `app.log.1` before `app.log`."""
    rotated = rotated_name(path)
    parts = re.split(r"([0-9]+)", rotated.base if rotated else path)
    natural = [part.zfill(30) if index % 2 else part for index, part in enumerate(parts)]
    return [natural, rotated is None, -(rotated.counter() or 0) if rotated else 0, path]


def is_pattern(source: str) -> bool:
    return glob.has_magic(source) and not os.path.lexists(source)


class Listing:
    """The files that some SOURCE arguments name, each of which is a file, a folder or a pattern.

    Args:
        any_name: Take each file in a folder, and not only those whose names give their format.
        excluded: Files and folders that the run writes, and so must not read.

    Attributes:
        left_out: The names that begin with `_` or give no format, and the links to other folders.
    """

    def __init__(
        self, sources: Sequence[str], *, any_name: bool = False, excluded: Iterable[str] = ()
    ) -> None:
        self.sources = sources
        self.left_out: set[str] = set()
        self._any_name = any_name
        self._excluded = {os.path.realpath(path) for path in excluded}

    def is_one_file(self) -> bool:
        return len(self.sources) == 1 and not (is_pattern(self.sources[0]) or os.path.isdir(self.sources[0]))

    def files(self) -> dict[str, str]:
        """The files that are there now, in the order in which to load them, each with its SOURCE."""
        files: dict[str, str] = {}
        for source in self.sources:
            matches = self._matches(source) if is_pattern(source) else [source]
            found = {file for match in matches for file in self._files_at(match)}
            for file in sorted(found, key=oldest_first):
                if file == source or not (self._is_excluded(file) or _is_being_compressed(file)):
                    files.setdefault(file, source)
        return files

    def _matches(self, pattern: str) -> Iterator[str]:
        """As with a dot in a shell, a name that begins with `_` matches only if the pattern asks for it."""
        underscores = _underscores(pattern)
        for match in glob.iglob(pattern, recursive=True):
            if _underscores(match) <= underscores:
                yield match
            else:
                self.left_out.add(match)

    def _files_at(self, path: str) -> Iterator[str]:
        if os.path.isfile(path):
            yield path
        if not os.path.isdir(path):
            return
        for folder, folders, names in os.walk(path, onerror=_raise_unless_gone):
            self.left_out.update(os.path.join(folder, name) for name in (*folders, *names) if name[0] == "_")
            folders[:] = [name for name in folders if name[0] not in "._"]
            self.left_out.update(filter(os.path.islink, (os.path.join(folder, name) for name in folders)))
            for file in (os.path.join(folder, name) for name in names if name[0] not in "._"):
                if not os.path.isfile(file) or self._is_excluded(file):
                    continue
                if self._any_name or format_of(file):
                    yield file
                else:
                    self.left_out.add(file)

    def _is_excluded(self, file: str) -> bool:
        path = os.path.realpath(file)
        return any(
            path == each or path.startswith((each + os.sep, each + "-wal", each + "-shm"))
            for each in self._excluded
        )


def _underscores(path: str) -> int:
    return sum(part.startswith("_") for part in path.split(os.sep))


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _is_being_compressed(path: str) -> bool:
    """Whether `path` is `app.log.1.gz`, say, and `app.log.1` has not been removed yet."""
    rotated = rotated_name(path)
    if not (rotated and rotated.compression):
        return False
    try:
        return signature(path).modified >= signature(path.removesuffix(rotated.compression)).modified
    except OSError:
        return False


class Sibling(NamedTuple):
    """A file that may hold what was once at some path.

    Attributes:
        rotated: None unless its name is the path's with a number after it.
        series: For a name with a number before its suffix, as in `app-2026-03-02.log`, what the names of the
            same kind have in common. They may be rotated files, or the logs of other workers.
    """

    path: str
    rotated: Rotated | None
    signature: Signature
    series: str | None = None


def siblings(paths: Iterable[str], inodes: Container[int]) -> list[Sibling]:
    """The files beside `paths` that are named after them, or that have one of `inodes`, oldest first."""
    found: dict[int, tuple[object, Sibling]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        stem, suffix = map(re.escape, os.path.splitext(name))
        number_last = re.compile(re.escape(name) + _NUMBER)
        number_inside = re.compile(rf"{stem}({_INNER_NUMBER}){suffix}(?:{COMPRESSION_SUFFIX})?")
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                inside = number_inside.fullmatch(entry.name)
                if inside or entry.name.startswith(name) or entry.inode() in inodes:
                    with suppress(OSError):
                        if entry.is_file() and not _is_being_compressed(entry.path):
                            last = number_last.fullmatch(entry.name)
                            rotated = Rotated(path, last[1], last[2]) if last else None
                            series = re.sub(r"\d+", "0", inside[1]) if inside else None
                            sibling = Sibling(entry.path, rotated, signature(entry.path), series)
                            order = oldest_first(path + inside[1] if inside else entry.path)
                            found.setdefault(sibling.signature.inode, (order, sibling))
    return [each for _, each in sorted(found.values(), key=lambda x: (x[1].signature.modified, x[0]))]
