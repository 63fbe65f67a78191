"""Keeps bookmarks and visits in `DIR/files` for the next run. docs/internals/formats.md has the tables."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from forebay.errors import StorageError
from forebay.sources.files.bookmark_versions import VERSION, upgrade
from forebay.sources.files.bookmarks import Bookmark, Visit
from forebay.sources.files.listing import resolved
from forebay.sources.files.records import Place
from forebay.storage.disk import Disk
from forebay.storage.private import make_private

_OPENING_BYTE = 2**56
"""The byte of the lock file that is locked while the database is made or upgraded. No claim uses it."""


class BookmarkStore:
    """The bookmarks in a batcher's `dir`, or in memory without one. Any thread may use it.

    Several processes may share it. Each claims the paths and the contents that it reads, until it closes.

    Args:
        dry_run: Work on a copy in memory, and leave the `dir` as it is.
    """

    def __init__(self, directory: str | os.PathLike[str] | None, *, dry_run: bool = False) -> None:
        self.lock = threading.RLock()
        """Held to change fields of a bookmark that must be saved together."""
        self.claimed: dict[str, Bookmark] = {}
        self.is_on_disk = directory is not None and not dry_run
        self._file: str | Path = ":memory:"
        self._dir = os.path.realpath(directory or "/")
        self._lock_file: int | None = None
        self._connection: sqlite3.Connection | None = None
        if directory is not None and not dry_run:
            folder = Path(directory, "files")
            make_private(folder)
            Disk().sync_ancestors(str(folder))
            self._lock_file = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            self._file = folder / "bookmarks.sqlite3"
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX, 1, _OPENING_BYTE)
        try:
            if directory is not None and dry_run:
                self._copy(Path(directory, "files"))
            self._open()
        except BaseException:
            self.close()
            raise
        if self._lock_file is not None:
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN, 1, _OPENING_BYTE)

    def starting_with(self, first_record: str) -> list[Bookmark]:
        return self._marks("first_record = ?", first_record)

    def at_inode(self, inode: int) -> list[Bookmark]:
        # As text, an inode can be beyond SQLite's integers.
        return self._marks("json_extract(state, '$.inode') = json_extract(?, '$')", str(inode))

    def get(self, streams: Iterable[str]) -> list[Bookmark]:
        return [mark for stream in streams for mark in self._marks("stream = ?", stream)]

    def latest(self, count: int) -> list[Bookmark]:
        return self._marks("1 ORDER BY rowid DESC LIMIT ?", count)

    def with_text(self, digest: str) -> list[Bookmark]:
        """Those whose files had a text with this hash when some run had read them to the end."""
        return self._marks("stream IN (SELECT stream FROM texts WHERE digest = ?)", digest)

    def layouts(self) -> list[list[str]]:
        """Each `Bookmark.layout` that has been saved, once."""
        found = self._run("SELECT DISTINCT json_extract(state, '$.layout') FROM contents")
        return [json.loads(layout) for (layout,) in found if layout]

    def loaded_after(self, mark: Bookmark) -> list[Bookmark]:
        """Another content that has had rows put since the first of `mark`, if there is one."""
        latest = "max(json_extract(state, '$.first_put'), json_extract(state, '$.last_put'))"
        where = f"stream != ? AND {latest} > ? LIMIT 1"
        return self._marks(where, mark.stream, mark.first_put)

    def paths_of(self, mark: Bookmark) -> set[str]:
        """Where its file was, and where that would be if it had moved along with the dir."""
        return {resolved(mark.path), os.path.normpath(os.path.join(self._dir, mark.from_dir))}

    def from_dir(self, path: str) -> str:
        return os.path.relpath(resolved(path), self._dir)

    def claim(self, mark: Bookmark, name: str) -> Bookmark:
        """The one object that stands for `mark` in this process, once no other process is reading it."""
        self.claim_name(mark.stream, name)
        with self.lock:
            return self.claimed.setdefault(mark.stream, mark)

    def claim_name(self, key: str, name: str) -> None:
        # One byte of one file stands for each key, so thousands of claims take one descriptor.
        byte = int.from_bytes(hashlib.sha256(os.fsencode(key)).digest()[:7])
        try:
            if self._lock_file is not None:
                fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            raise StorageError(
                f"another forebay pipe is reading {name} with this --dir; let it finish, or stop it"
            ) from None

    def save(self, *marks: Bookmark) -> None:
        sql = (
            "INSERT INTO contents VALUES (?, ?, ?) ON CONFLICT (stream) DO UPDATE SET state = excluded.state"
        )
        with self._transaction():
            states = [vars(mark).copy() for mark in marks]
            for state in states:
                del state["saved"], state["put"]
                self._run(sql, state.pop("stream"), state.pop("first_record"), json.dumps(state))
        for mark, state in zip(marks, states, strict=True):
            mark.saved = state["settled"]

    def save_text(self, mark: Bookmark, digest: str) -> None:
        self._run_unsynced("INSERT OR IGNORE INTO texts VALUES (?, ?)", digest, mark.stream)

    def forget(self, marks: Iterable[Bookmark]) -> None:
        with self._transaction():
            for mark in marks:
                self._run("DELETE FROM contents WHERE stream = ?", mark.stream)
                self.claimed.pop(mark.stream, None)

    def start_over(self) -> list[Bookmark]:
        """Forget every path, and give every bookmark, for the caller to forget."""
        self._run("DELETE FROM paths")
        return self._marks("1")

    def visit_at(self, path: str) -> Visit | None:
        """A file that has moved along with the dir, even to another disk, is as far from it as it was."""
        for column, value in ("path", path), ("path", resolved(path)), ("from_dir", self.from_dir(path)):
            if visits := self._visits(f"{column} = ?", os.fsencode(value)):
                return visits[0]
        return None

    def visits(self) -> list[Visit]:
        return self._visits("1")

    def save_visit(self, visit: Visit, replacing: Visit | None = None) -> None:
        """`replacing` is a visit that has been saved, perhaps under another path."""
        state = vars(visit).copy()
        path = state.pop("path")
        row = os.fsencode(path), os.fsencode(self.from_dir(path)), json.dumps(state)
        if replacing:
            sql = "UPDATE OR REPLACE paths SET (path, from_dir, state) = (?, ?, ?) WHERE path = ?"
            self._run_unsynced(sql, *row, os.fsencode(replacing.path))
        else:
            self._run_unsynced("REPLACE INTO paths VALUES (?, ?, ?)", *row)

    def forget_visit(self, visit: Visit) -> None:
        self._run("DELETE FROM paths WHERE path = ?", os.fsencode(visit.path))

    def close(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
            if self._lock_file is not None:
                os.close(self._lock_file)
                self._lock_file = None

    def _visits(self, where: str, *values: object) -> list[Visit]:
        found = self._run(f"SELECT path, state FROM paths WHERE {where}", *values)
        return [Visit(os.fsdecode(path), **json.loads(state)) for path, state in found]

    def _marks(self, where: str, *values: object) -> list[Bookmark]:
        marks = []
        for stream, first, state in self._run(f"SELECT * FROM contents WHERE {where}", *values):
            if not (mark := self.claimed.get(stream)):
                mark = Bookmark(first, stream=stream, **json.loads(state))
                mark.settled = mark.saved = mark.put = Place(*mark.settled)
            marks.append(mark)
        return marks

    def _open(self) -> None:
        [(version,)] = self._run("PRAGMA user_version")
        if version > VERSION:
            raise StorageError(f"{self._file} is from a newer release; upgrade forebay")
        self._run("PRAGMA journal_mode = WAL")
        self._run("PRAGMA synchronous = FULL")
        if version < VERSION:
            with self._transaction():
                upgrade(self._run, self.from_dir)

    def _copy(self, folder: Path) -> None:
        # SQLite may write to a database that it only reads, so the files are copied first.
        with TemporaryDirectory() as scratch:
            for file in folder.glob("bookmarks.sqlite3*"):
                shutil.copy(file, scratch)
            self._connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            with closing(sqlite3.connect(Path(scratch, "bookmarks.sqlite3"))) as stored:
                stored.backup(self._connection)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self.lock:
            if self._connection is not None and self._connection.in_transaction:
                yield
                return
            self._run("BEGIN IMMEDIATE")
            try:
                yield
                self._run("COMMIT")
            finally:
                if self._connection is not None:
                    self._connection.rollback()

    def _run_unsynced(self, sql: str, *values: object) -> None:
        """A bookmark is saved before any more rows are put, which syncs this change too."""
        with self.lock:
            self._run("PRAGMA synchronous = NORMAL")
            try:
                self._run(sql, *values)
            finally:
                self._run("PRAGMA synchronous = FULL")

    def _run(self, sql: str, *values: object) -> list[Any]:
        try:
            with self.lock:
                if self._connection is None:
                    self._connection = sqlite3.connect(
                        self._file, timeout=30, isolation_level=None, check_same_thread=False
                    )
                return self._connection.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise StorageError(
                f"cannot keep the progress in {self._file}: {error}; check its permissions and the free space"
            ) from error
