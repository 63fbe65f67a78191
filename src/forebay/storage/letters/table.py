"""The SQLite file that holds dead letters. Each call opens and closes it, so no fork finds it open.

A file of an earlier format is read, retried and purged as it is. It is migrated when a letter is first added.
"""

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
from forebay.storage.layout import VERSION, Layout
from forebay.storage.letters.destination import Destination
from forebay.storage.letters.rows import Row
from forebay.storage.private import make_private

FILE_NAME = "dead-letters.sqlite3"

_APPLICATION_ID = int.from_bytes(b"fbDL")
_LOCK_TIMEOUT = 10  # seconds to wait for another writer
_ROWS_PER_INSERT = 200  # one statement for many rows, since each gives up the GIL
_BYTES_PER_READ = 2**20
_PAGES_WHEN_EMPTY = 7

_MIGRATIONS = (
    (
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
    ),
    (
        "ALTER TABLE letters ADD COLUMN has_repr INTEGER",
        "ALTER TABLE letters ADD COLUMN key BLOB",
        "ALTER TABLE store ADD COLUMN destination TEXT",
    ),
    ("ALTER TABLE letters ADD COLUMN program TEXT",),
)
"""The statements at index `n` take a file from format `n` to the next. An empty file has format 0."""


class DiskFull(StorageError):
    """SQLite found no room for the file or for its journal."""


class LetterTable:
    """Owns the path of the file, and every connection to it."""

    def __init__(self, file: Path, lock_timeout: float = _LOCK_TIMEOUT) -> None:
        self.file = file
        self._lock_timeout = lock_timeout

    def version(self) -> int:
        """The file's format, or 0 if there is none yet."""
        return max((version for (version,) in self.query("PRAGMA user_version")), default=0)

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run one statement. A store that is missing has no rows, and is not made."""
        with self._existing() as connection:
            return connection.execute(sql, values).fetchall() if connection else []

    def rows(self, where: str, values: Sequence[object]) -> Iterator[Row]:
        """The matching rows that are there now, read some at a time, with no lock held in between."""
        after = 0
        for (last,) in self.query("SELECT max(id) FROM letters"):
            sql = f"SELECT * FROM letters WHERE {where} AND id > ? AND id <= ? ORDER BY id"
            while some := self._first_rows(sql, (*values, after, last)):
                yield from some
                after = some[-1].id or 0

    def insert(self, rows: Sequence[Row], max_bytes: int | None, destination: Destination | None) -> int:
        """Store the leading rows that fit `max_bytes` and the disk, in one transaction, and count them."""
        while True:
            try:
                with self.writing() as connection:
                    if destination is not None:
                        _remember(connection, destination)
                    return _insert_within(connection, rows, max_bytes)
            except DiskFull:
                if not self._free_reserve():
                    if len(rows) <= 1:
                        raise
                    rows = rows[: len(rows) // 2]

    def change(self, sql: str, values: Sequence[Sequence[object]]) -> int:
        """Run a statement once for each of `values`, in one transaction, and count the rows it changed."""
        while True:
            try:
                with self._existing() as connection:
                    if connection is None:
                        return 0
                    connection.execute("BEGIN IMMEDIATE")
                    changed = connection.executemany(sql, values).rowcount
                    connection.execute("COMMIT")
                    return changed
            except DiskFull:
                if not self._free_reserve():
                    raise

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction on the file, which is first made or migrated if need be."""
        make_private(self.file.parent)
        if not self.file.exists():
            Disk().sync_ancestors(str(self.file.parent))
        with self._connect("rwc") as connection:
            if not self._format(connection):
                os.chmod(self.file, 0o600)
                connection.execute("PRAGMA auto_vacuum = FULL")  # so that a purge gives the space back
            connection.execute("BEGIN IMMEDIATE")
            if (version := self._format(connection)) < VERSION:
                for statement in chain(*_MIGRATIONS[version:], [f"PRAGMA user_version = {VERSION}"]):
                    connection.execute(statement)
            if not version:
                connection.execute("INSERT INTO store VALUES (?, '{}', NULL)", (uuid.uuid4().hex,))
            yield connection
            connection.execute("COMMIT")

    def _free_reserve(self) -> bool:
        return Layout(Disk(), str(self.file.parent)).free_reserve()

    def _first_rows(self, sql: str, values: Sequence[object]) -> list[Row]:
        rows: list[Row] = []
        size = 0
        with self._existing() as connection:
            if connection is not None:
                with closing(connection.execute(sql, values)) as cursor:
                    while size < _BYTES_PER_READ and (found := cursor.fetchone()):
                        rows.append(Row(*found))
                        size += rows[-1].size
        return rows

    @contextmanager
    def _existing(self) -> Iterator[sqlite3.Connection | None]:
        try:
            self.file.stat()  # not `exists`, which would pass off a store that is out of reach as empty
        except (FileNotFoundError, NotADirectoryError):
            yield None
        else:
            with self._connect("rw") as connection:
                yield connection if self._format(connection) else None

    @contextmanager
    def _connect(self, mode: str) -> Iterator[sqlite3.Connection]:
        uri = f"{self.file.as_uri()}?mode={mode}"
        try:
            with (
                no_fork(str(self.file)),
                closing(
                    sqlite3.connect(uri, timeout=self._lock_timeout, isolation_level=None, uri=True)
                ) as connection,
            ):
                connection.execute("PRAGMA synchronous = EXTRA")
                yield connection
        except sqlite3.Error as error:
            # SQLite reports a quota that has run out as a failed write.
            full = getattr(error, "sqlite_errorname", "") in ("SQLITE_FULL", "SQLITE_IOERR_WRITE")
            raise (DiskFull if full else StorageError)(
                f"cannot use the dead-letter store {self.file}: {error}; "
                "check its permissions and the free space, or move it aside if it is damaged"
            ) from None

    def _format(self, connection: sqlite3.Connection) -> int:
        """The version of the open file, which must be one that this release can use."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise StorageError(f"{self.file} is not a dead-letter store; give the batcher's folder")
        if version > VERSION:
            raise StorageError(f"{self.file} has format {version}, from a newer release; upgrade forebay")
        return int(version) if tables else 0


def _remember(connection: sqlite3.Connection, destination: Destination) -> None:
    earlier, last_id = connection.execute(
        "SELECT destination, (SELECT max(id) FROM letters) FROM store"
    ).fetchone()
    if earlier and last_id:
        destination = destination.replacing(Destination.loads(earlier), last_id + 1)
    connection.execute("UPDATE store SET destination = ?", (destination.dumps(),))


def _insert_within(connection: sqlite3.Connection, rows: Sequence[Row], max_bytes: int | None) -> int:
    if max_bytes is None:
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            _insert(connection, rows[start : start + _ROWS_PER_INSERT])
        return len(rows)
    stored, step = 0, _ROWS_PER_INSERT
    while some := _fitting(connection, rows[stored : stored + step], max_bytes):
        connection.execute("SAVEPOINT some")
        before = _room(connection, max_bytes)
        _insert(connection, some)
        if _room(connection, max_bytes) < min(before, 0):  # half-empty pages made the rows bigger
            connection.execute("ROLLBACK TO some")
            step = len(some) // 2
        else:
            stored += len(some)
        connection.execute("RELEASE some")
    return stored


def _room(connection: sqlite3.Connection, max_bytes: int) -> int:
    """How much the file may grow. Under a bound below its least size, it has the room in its first page."""
    pages, page_size = connection.execute("SELECT * FROM pragma_page_count, pragma_page_size").fetchone()
    least = _PAGES_WHEN_EMPTY * page_size + min(max_bytes, page_size - 1)
    return int(max(max_bytes, least) - pages * page_size)


def _fitting(connection: sqlite3.Connection, rows: Sequence[Row], max_bytes: int) -> Sequence[Row]:
    room = _room(connection, max_bytes)
    held = "SELECT 1 FROM letters WHERE stream = ? AND number = ?"
    for index, row in enumerate(rows):
        room -= row.size
        if room < 0 and not connection.execute(held, (row.stream, row.number)).fetchall():
            return rows[:index]
    return rows


def _insert(connection: sqlite3.Connection, rows: Sequence[Row]) -> None:
    """Binding values takes most of the time, so a column that is the same in every row is bound once."""
    terms, constants, varying = [], [], []
    for name, column in zip(Row._fields, zip(*rows, strict=True), strict=True):
        if name != "data" and column.count(column[0]) == len(column):
            constants.append(column[0])
            terms.append("?")
        else:
            varying.append(column)
            terms.append(f"column{len(varying)}")
    values = ", ".join([f"({', '.join('?' * len(varying))})"] * len(rows))
    connection.execute(
        f"INSERT INTO letters SELECT {', '.join(terms)} FROM (VALUES {values}) WHERE true "
        "ON CONFLICT (stream, number) DO UPDATE SET maybe_written = 1, pinned = 1 WHERE excluded.pinned",
        [*constants, *chain.from_iterable(zip(*varying, strict=True))],
    )
