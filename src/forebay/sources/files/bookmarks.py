"""How far each file has been read, kept in `DIR/files` so that the next run carries on from there."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import sqlite3
import threading
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forebay.errors import StorageError
from forebay.sources.files.lines import Place
from forebay.storage.disk import Disk
from forebay.storage.private import make_private

VERSION = 1

_SCHEMA = """CREATE TABLE IF NOT EXISTS bookmarks
    (stream TEXT PRIMARY KEY, path BLOB, from_dir BLOB, inode TEXT, state TEXT)"""
_SAVE = """INSERT INTO bookmarks VALUES (?, ?, ?, ?, ?) ON CONFLICT (stream) DO UPDATE
    SET path = excluded.path, from_dir = excluded.from_dir, inode = excluded.inode, state = excluded.state"""


@dataclass(eq=False)
class Bookmark:
    """One file's content, and the progress through it.

    Attributes:
        stream: With a line's number, its identity in a ledger. No other content ever gets this name.
        first_line: A hash, which tells most other files from this one without reading them.
        seen, digest: The length and hash of all that may have been put. They are saved before it is put:
            otherwise, after a kill, a new file's lines could pass for lines that the ledger already has.
        modified: The file's own time of change, in nanoseconds, when it was begun or `seen` last grew.
        torn_line: The number of a last line that became a dead letter, but may yet be finished.
        settled: Every line before this is written or a dead letter.
        saved: The last `settled` that reached the disk.
    """

    path: str
    inode: int
    stream: str = field(default_factory=lambda: f"file-{uuid.uuid4().hex}")
    first_line: str = ""
    seen: int = 0
    digest: str = hashlib.sha256().hexdigest()
    modified: int = 0
    torn_line: int | None = None
    settled: Place = field(default_factory=Place)
    saved: Place = field(default_factory=Place)

    def advance(self, place: Place) -> None:
        self.settled = place


class Bookmarks:
    """The bookmarks in a batcher's `dir`, or in memory without one. Any thread may use it.

    While it is open, no other process can open it for the same `path`.
    """

    def __init__(self, directory: str | os.PathLike[str] | None, path: str) -> None:
        self.lock = threading.RLock()
        """Held to change fields of a bookmark that must be saved together."""
        self._file: str | Path = ":memory:"
        self._dir = os.path.realpath(directory or "/")
        self._lock_file: int | None = None
        self._connection: sqlite3.Connection | None = None
        if directory is not None:
            folder = Path(directory, "files")
            make_private(folder)
            Disk().sync_ancestors(str(folder))
            self._keep_others_out(folder, path)
            self._file = folder / "bookmarks.sqlite3"
        if self._run("PRAGMA user_version")[0][0] > VERSION:
            raise StorageError(f"{self._file} is from a newer release; upgrade forebay")
        for statement in ("PRAGMA synchronous = EXTRA", f"PRAGMA user_version = {VERSION}", _SCHEMA):
            self._run(statement)
        self._follow_move(path)

    def find(self, path: str, inode: int) -> list[Bookmark]:
        """Those of files that had this path or this inode, newest first."""
        sql = "SELECT path, state FROM bookmarks WHERE path = ? OR inode = ? ORDER BY rowid DESC"
        found = self._run(sql, os.fsencode(path), str(inode))
        marks = [Bookmark(os.fsdecode(place), **json.loads(state)) for place, state in found]
        for mark in marks:
            mark.settled = mark.saved = Place(*mark.settled)
        return marks

    def save(self, mark: Bookmark) -> None:
        with self.lock:
            state = vars(mark).copy()
            del state["path"], state["saved"]
            self._run(_SAVE, mark.stream, *self._spellings(mark.path), str(mark.inode), json.dumps(state))
            mark.saved = state["settled"]

    def forget(self, mark: Bookmark) -> None:
        self._run("DELETE FROM bookmarks WHERE stream = ?", mark.stream)

    def close(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
            if self._lock_file is not None:
                os.close(self._lock_file)
                self._lock_file = None

    def _follow_move(self, path: str) -> None:
        """A file that has moved along with the dir, even to another disk, is as far from it as it was."""
        whole, from_dir = self._spellings(path)
        if self._run("SELECT 1 FROM bookmarks WHERE path = ? LIMIT 1", whole):
            sql = "UPDATE bookmarks SET from_dir = ? WHERE path = ? AND from_dir != ?"
            self._run(sql, from_dir, whole, from_dir)
        else:
            self._run("UPDATE bookmarks SET path = ? WHERE from_dir = ?", whole, from_dir)

    def _spellings(self, path: str) -> tuple[bytes, bytes]:
        return os.fsencode(path), os.fsencode(os.path.relpath(path, self._dir))

    def _keep_others_out(self, folder: Path, path: str) -> None:
        name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
        descriptor = os.open(folder / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise StorageError(
                f"another forebay pipe is reading {path} with this --dir; let it finish, or stop it"
            ) from None
        self._lock_file = descriptor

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
