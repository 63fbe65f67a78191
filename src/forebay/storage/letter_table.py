"""The SQLite file that holds dead letters. Each call opens and closes it, so no fork finds it open."""

from __future__ import annotations

import os
import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from forebay.errors import StorageError
from forebay.process.sqlite_fork import no_fork
from forebay.storage.disk import Disk
from forebay.storage.letter_rows import Row
from forebay.storage.private import make_private

FILE_NAME = "dead-letters.sqlite3"
VERSION = 1

_APPLICATION_ID = int.from_bytes(b"fbDL")
_PATIENCE = 10  # seconds to wait for another writer
_ROWS_PER_INSERT = 200  # one statement for many rows, since each gives up the GIL
_PAGE_BYTES = 2**20
_EMPTY_PAGES = 7
_SCHEMA = (
    "CREATE TABLE store (id TEXT NOT NULL, retried TEXT NOT NULL)",
    """CREATE TABLE letters (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        cause TEXT NOT NULL, error TEXT NOT NULL, time REAL NOT NULL, attempts INTEGER NOT NULL,
        maybe_written INTEGER NOT NULL, origin TEXT, stream TEXT, number INTEGER,
        numbered INTEGER NOT NULL, pinned INTEGER NOT NULL,
        form TEXT NOT NULL, codec TEXT, data BLOB NOT NULL, json TEXT,
        UNIQUE (stream, number)
    )""",
    "CREATE INDEX pins ON letters (stream, number) WHERE pinned",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)


class LetterTable:
    def __init__(self, file: Path) -> None:
        self.file = file

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run one statement. A store that is missing has no rows, and is not made."""
        with self._existing() as connection:
            return connection.execute(sql, values).fetchall() if connection else []

    def rows(self, where: str, values: Sequence[object]) -> Iterator[Row]:
        """The matching rows that are there now, read a page at a time, with no lock held in between."""
        after = 0
        for (last,) in self.query("SELECT max(id) FROM letters"):
            sql = f"SELECT * FROM letters WHERE {where} AND id > ? AND id <= ? ORDER BY id"
            while page := self._page(sql, (*values, after, last)):
                yield from page
                after = page[-1].id or 0

    def insert(self, rows: Sequence[Row], max_bytes: int) -> int:
        """Store the leading rows that fit, in one transaction, and say how many they were."""
        make_private(self.file.parent)
        if not self.file.exists():
            Disk().sync_ancestors(str(self.file.parent))
        with self._connect("rwc") as connection:
            if not self._is_made(connection):
                os.chmod(self.file, 0o600)
                connection.execute("PRAGMA auto_vacuum = FULL")  # so that a purge gives the space back
            connection.execute("BEGIN IMMEDIATE")
            if not self._is_made(connection):
                for statement in _SCHEMA:
                    connection.execute(statement)
                connection.execute("INSERT INTO store VALUES (?, '{}')", (uuid.uuid4().hex,))
            stored, step = 0, _ROWS_PER_INSERT
            while some := _fitting(connection, rows[stored : stored + step], max_bytes):
                connection.execute("SAVEPOINT some")
                before = _room(connection, max_bytes)
                _insert(connection, some)
                if _room(connection, max_bytes) < min(before, 0):  # half-empty pages made them bigger
                    connection.execute("ROLLBACK TO some")
                    step = len(some) // 2
                else:
                    stored += len(some)
            connection.execute("COMMIT")
        return stored

    def change(self, sql: str, values: Sequence[Sequence[object]]) -> int:
        """Run a statement once for each of `values`, in one transaction, and count the rows it changed."""
        with self._existing() as connection:
            if connection is None:
                return 0
            connection.execute("BEGIN IMMEDIATE")
            changed = connection.executemany(sql, values).rowcount
            connection.execute("COMMIT")
            return changed

    def _page(self, sql: str, values: Sequence[object]) -> list[Row]:
        page: list[Row] = []
        size = 0
        with self._existing() as connection:
            if connection is not None:
                with closing(connection.execute(sql, values)) as cursor:
                    while size < _PAGE_BYTES and (found := cursor.fetchone()):
                        page.append(Row(*found))
                        size += page[-1].size
        return page

    @contextmanager
    def _existing(self) -> Iterator[sqlite3.Connection | None]:
        try:
            self.file.stat()  # not `exists`, which would pass off a store that is out of reach as empty
        except (FileNotFoundError, NotADirectoryError):
            yield None
        else:
            with self._connect("rw") as connection:
                yield connection if self._is_made(connection) else None

    @contextmanager
    def _connect(self, mode: str) -> Iterator[sqlite3.Connection]:
        uri = f"{self.file.as_uri()}?mode={mode}"
        try:
            with (
                no_fork(str(self.file)),
                closing(
                    sqlite3.connect(uri, timeout=_PATIENCE, isolation_level=None, uri=True)
                ) as connection,
            ):
                connection.execute("PRAGMA synchronous = EXTRA")
                yield connection
        except sqlite3.Error as error:
            raise StorageError(
                f"cannot use the dead-letter store {self.file}: {error}; "
                "check its permissions and the free space, or move it aside if it is damaged"
            ) from error

    def _is_made(self, connection: sqlite3.Connection) -> bool:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise StorageError(f"{self.file} is not a dead-letter store; give the batcher's folder")
        if version > VERSION:
            raise StorageError(f"{self.file} has format {version}, from a newer release; upgrade forebay")
        return bool(tables)


def _room(connection: sqlite3.Connection, max_bytes: int) -> int:
    """How much the file may grow. Under a bound below its least size, it has the room in its first page."""
    pages, page_size = connection.execute("SELECT * FROM pragma_page_count, pragma_page_size").fetchone()
    return int(max(max_bytes, _EMPTY_PAGES * page_size + min(max_bytes, page_size - 1)) - pages * page_size)


def _fitting(connection: sqlite3.Connection, rows: Sequence[Row], max_bytes: int) -> Sequence[Row]:
    room = _room(connection, max_bytes)
    held = "SELECT 1 FROM letters WHERE stream = ? AND number = ?"
    for index, row in enumerate(rows):
        room -= row.size
        if room < 0 and not connection.execute(held, (row.stream, row.number)).fetchall():
            return rows[:index]
    return rows


def _insert(connection: sqlite3.Connection, rows: Sequence[Row]) -> None:
    marks = f"({', '.join('?' * len(Row._fields))})"
    connection.execute(
        f"INSERT INTO letters VALUES {', '.join([marks] * len(rows))} ON CONFLICT (stream, number) "
        "DO UPDATE SET maybe_written = 1, pinned = 1 WHERE excluded.pinned",
        list(chain.from_iterable(rows)),
    )
