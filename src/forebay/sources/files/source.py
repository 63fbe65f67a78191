"""Goes through the regular files that the SOURCE arguments name: once, or again and again to follow them.

Following polls. Each pass lists the files, and reads what is new in those whose size or times have changed.
When another file takes over a path, the old one stays open until its writer has moved to the new one, so that
its last lines are read first. Even then it is watched for a while, since other writers may move later.
Whenever a file may have been rewritten, it is identified again by its content.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO

from forebay.sources.files.cells.columns import Sheet
from forebay.sources.files.content import Changed, CutShort
from forebay.sources.files.formats.delimited import CSVParser
from forebay.sources.files.listing import Listing, Signature, siblings, signature
from forebay.sources.files.loader import Loader
from forebay.sources.files.paths import Paths
from forebay.sources.files.reading import Reading
from forebay.sources.files.records import FlagNeeded, InputError, Stopped

log = logging.getLogger("forebay")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 0.5
"""How long a rotated file must be quiet: of several writers, some move on later than the first."""
_MOST_OPEN_FILES = 128
_MOST_RETIRED = 2
_DELETED_SECONDS = 10
"""How long a rotated file is watched once it is deleted and quiet. While open, it takes up the disk."""
_SMALL_BYTES = 4096
"""A file this small is identified afresh when it changes, since new content may start as the old did."""


@dataclass
class _Retired:
    """A file that has been rotated away from a path, and that a slow writer may still add to."""

    file: FileIO
    seen: Signature
    quiet_since: float = field(default_factory=time.monotonic)
    reading: Reading | None = None


@dataclass
class _Followed:
    """One path that is followed.

    Attributes:
        seen: The signature of its file when that was last read.
        file: That file, if it is one of those that are kept open.
        successors: The files that have taken over the path since, oldest first. They are opened as they
            appear, so that none is missed while reading waits for the destination.
        retired: The files that were at the path before, oldest first.
        quiet_since: When `file` last changed, or its first successor was found in use.
        waiting: Its last record has no line end yet.
    """

    source: str
    seen: Signature | None = None
    file: FileIO | None = None
    reading: Reading | None = None
    successors: deque[FileIO] = field(default_factory=deque)
    retired: list[_Retired] = field(default_factory=list)
    quiet_since: float | None = None
    waiting: bool = False

    def close(self) -> None:
        for file in filter(None, (self.file, *self.successors, *(each.file for each in self.retired))):
            file.close()
        self.file = self.reading = None
        self.successors.clear()
        self.retired.clear()


class FileSource:
    """Owns the open files, and the record of what became of each.

    The files keep their rows, so none is spooled, and those left unwritten are not dead letters.

    One thread calls `read` while another calls `poll`.

    Attributes:
        finished: Every file has been read to its end, or is in `errors`.
        listed: How many files there were, unless they are followed.
        loaded: The files that gave rows.
        resumed: For each that was taken up part of the way through, the last record that it had put.
        skipped: For each that gave no rows because they were loaded before, the file they came from.
        errors: Why each file that could not be read was not.
    """

    def __init__(
        self, listing: Listing, loader: Loader, paths: Paths, stop: threading.Event, *, follow: bool
    ) -> None:
        self.finished = False
        self.listed = 0
        self.loaded: set[str] = set()
        self.resumed: dict[str, int] = {}
        self.skipped: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        self._listing, self._loader, self._stop = listing, loader, stop
        self._paths, self._follow = paths, follow
        self._followed: dict[str, _Followed] = {}
        self._open: dict[str, _Followed] = {}
        """The followed paths whose files are kept open, which are those that changed most recently."""
        self._lock = threading.Lock()
        """Guards `_open`, and the files and successors in it."""
        self._current: Reading | None = None
        self._total_bytes = self._done_bytes = 0

    def read(self) -> None:
        """Read to the end, or until the feed is stopped."""
        with suppress(Stopped):
            if self._follow:
                self._read_forever()
            else:
                self._read_once()

    def poll(self) -> None:
        """Look for a new file at each followed path."""
        with self._lock:
            for name, followed in self._open.items():
                # Between the rename and the making of the new file there is none, or none that we may read.
                with suppress(OSError):
                    latest = followed.successors[-1] if followed.successors else followed.file
                    if latest and not os.path.samestat(os.stat(name), os.fstat(latest.fileno())):
                        followed.successors += [FileIO(name)] if os.path.isfile(name) else []

    def share_read(self) -> float:
        current = self._current
        done = self._done_bytes + (current.bytes_read() if current else 0)
        return 1 if self.finished else min(done / (self._total_bytes or 1), 1)

    def unfinished(self) -> list[str]:
        """The followed files whose last record is waiting for its line end."""
        return [name for name, followed in self._followed.items() if followed.waiting]

    def sheets(self) -> Iterator[Sheet]:
        """A sheet for each file that is CSV, and can be read."""
        for name in self._listing.files():
            with suppress(InputError, OSError, Changed), FileIO(name) as file:
                parser = self._loader.open(file, name, name).parser
                if isinstance(parser, CSVParser):
                    parser.check()
                    yield parser.sheet()

    def close(self) -> None:
        with self._lock:
            for followed in self._open.values():
                followed.close()
            self._open.clear()

    def _list(self) -> dict[str, str]:
        files = self._listing.files()
        self._paths.listed = set(map(os.path.abspath, files))
        return files

    def _read_once(self) -> None:
        files = self._list()
        sizes = {name: _size(name) for name in files}
        self.listed, self._total_bytes = len(files), sum(sizes.values())
        for name, source in files.items():
            try:
                if self._paths.is_unchanged(name):
                    self.skipped[name] = os.path.abspath(name)
                else:
                    with FileIO(name) as file:
                        self._load(file, name, source)
            except Changed:
                self.errors[name] = f"{name} was overwritten while it was being read; run this again"
            except (InputError, OSError) as error:
                self.errors[name] = self._advice(name, error)
            self._current, self._done_bytes = None, self._done_bytes + sizes[name]
            self._pause(0)
        self._end_pass(first=True)
        self.finished = True

    def _read_forever(self) -> None:
        first = True
        while True:
            began = time.monotonic()
            files = self._list()
            listing_seconds = time.monotonic() - began
            if first and not files:
                log.warning("waiting for %s", ", ".join(self._listing.sources))
            for name, source in files.items():
                self._followed.setdefault(name, _Followed(source))
            for name in (*(name for name in self._followed if name not in files), *files):
                self._step(name, self._followed[name], is_there=name in files)
                self._pause(0)
            self._end_pass(first=first)
            self._paths.forget_gaps()
            first = self._paths.from_start = False
            self._pause(max(_POLL_SECONDS, 5 * listing_seconds))

    def _end_pass(self, *, first: bool) -> None:
        if first:
            self._paths.look_for_vanished([os.path.abspath(source) for source in self._listing.sources])
        self._paths.report_gaps()

    def _step(self, name: str, followed: _Followed, *, is_there: bool) -> None:
        """Read what is new at a followed path."""
        try:
            for retired in list(followed.retired):
                self._read_late_lines(name, followed, retired)
            self._catch_up(name, followed, is_there)
        except (Changed, FileNotFoundError):
            followed.seen = followed.reading = None
        except (InputError, OSError) as error:
            followed.reading = None
            if self._listing.is_one_file() and not isinstance(error, CutShort):
                raise
            if name not in self.errors and not isinstance(error, CutShort):
                cause = error.public if isinstance(error, InputError) else _explained(name, error)
                log.error("%s. It is tried again when it changes", cause)
            self.errors[name] = self._advice(name, error)

    def _catch_up(self, name: str, followed: _Followed, is_there: bool) -> None:
        if followed.file is None:
            if not is_there:
                del self._followed[name]
            elif followed.seen != (now := signature(name)):
                followed.seen = now
                self._keep_open(name, followed, FileIO(name))
                self._identify(name, followed)
            return
        now = signature(followed.file)
        deleted = not is_there and not os.fstat(followed.file.fileno()).st_nlink
        if now != followed.seen and followed.reading and now.size > _SMALL_BYTES:
            followed.seen, followed.quiet_since = now, None
            self._load_more(followed.reading)
            followed.waiting = followed.reading.parser.holds_a_record()
        elif now != followed.seen:
            followed.quiet_since = None
            self._identify(name, followed)
        elif deleted or _writer_has_left(name, now, tuple(followed.successors)):
            followed.quiet_since = followed.quiet_since or time.monotonic()
            if time.monotonic() - followed.quiet_since >= _GRACE_SECONDS:
                self._switch_to_successor(name, followed)

    def _switch_to_successor(self, name: str, followed: _Followed) -> None:
        """The writer has left the open file, so go on to its successor if it has one."""
        old, followed.quiet_since, followed.waiting = followed.file, None, False
        assert old is not None
        if not followed.successors:
            try:
                self._loader.load_deleted(self._load(old, name, followed.source))
            finally:
                with self._lock:
                    self._open.pop(name).close()
            return
        with self._lock:
            followed.file = followed.successors.popleft()
        followed.retired.append(_Retired(old, signature(old)))
        self._identify(name, followed, replaced=old)

    def _read_late_lines(self, name: str, followed: _Followed, retired: _Retired) -> None:
        now = signature(retired.file)
        is_gone = not os.fstat(retired.file.fileno()).st_nlink
        is_last_look = len(followed.retired) > _MOST_RETIRED or (
            is_gone and time.monotonic() - retired.quiet_since > _DELETED_SECONDS
        )
        try:
            if now.size > retired.seen.size:
                retired.seen, retired.quiet_since = now, time.monotonic()
                if retired.reading is None or now.size <= _SMALL_BYTES:
                    retired.reading = self._loader.open(retired.file, name, os.path.abspath(name))
                    self._loader.adopt(retired.reading, self._loader.identify(retired.reading).mark)
            if retired.reading:
                self._loader.load(retired.reading, to_end=is_last_look, may_grow=False)
        except (Changed, InputError, OSError):
            retired.reading = None
            raise
        if is_last_look:
            followed.retired.remove(retired)
            retired.file.close()

    def _keep_open(self, name: str, followed: _Followed, file: FileIO) -> None:
        with self._lock:
            followed.file, self._open[name] = file, followed
            idle = (each for each, other in self._open.items() if not other.successors and each != name)
            if len(self._open) > _MOST_OPEN_FILES:
                oldest = min(idle, key=lambda each: _modified(self._open[each]), default=None)
                if oldest is not None:
                    self._open.pop(oldest).close()

    def _identify(self, name: str, followed: _Followed, replaced: FileIO | None = None) -> None:
        assert followed.file is not None
        followed.seen, followed.reading = signature(followed.file), None
        reading = self._load(followed.file, name, followed.source, replaced)
        followed.reading = reading if reading.mark and reading.mark.seen >= _SMALL_BYTES else None
        followed.waiting = reading.parser.holds_a_record()

    def _load(self, file: FileIO, name: str, source: str, replaced: FileIO | None = None) -> Reading:
        source = os.path.abspath(source)
        reading = self._paths.open(file, name, source, replaced=replaced)
        self._current, mark = reading, reading.mark
        start = mark.put.number if mark else 0
        gave_rows = self._load_more(reading)
        if name not in self.loaded or gave_rows:
            if not gave_rows and (start or not mark):
                self.skipped[name] = reading.copy_of
            elif start and not self._follow:
                self.resumed[name] = start
        self.errors.pop(name, None)
        return reading

    def _load_more(self, reading: Reading) -> bool:
        before = self._loader.rows_offered
        if reading.mark:
            self._loader.load(reading, to_end=not self._follow)
        if gave_rows := self._loader.rows_offered > before:
            self.loaded.add(reading.name)
            self.skipped.pop(reading.name, None)
        return gave_rows

    def _advice(self, name: str, error: InputError | OSError) -> str:
        if isinstance(error, FlagNeeded) and not self._listing.is_one_file():
            return f"{error}. A flag applies to every file of a run, so load this file by itself"
        return _explained(name, error)

    def _pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped


def _writer_has_left(name: str, old: Signature, successors: Sequence[FileIO]) -> bool:
    """Whether a later file at the path has data. Until then the writer may still add to the old one."""
    return any(signature(file).size for file in successors) or any(
        each.rotated and each.signature.modified > old.modified and each.signature.inode != old.inode
        for each in (siblings([os.path.realpath(name)], ()) if successors else ())
    )


def _size(name: str) -> int:
    try:
        return os.path.getsize(name)
    except OSError:
        return 0


def _modified(followed: _Followed) -> int:
    return followed.seen.modified if followed.seen else 0


def _explained(name: str, error: InputError | OSError) -> str:
    return str(error) if isinstance(error, InputError) else f"cannot read {name}: {error.strerror}"
