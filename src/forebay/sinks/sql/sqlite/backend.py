"""A connection to SQLite."""

from __future__ import annotations

import os
import sqlite3
from typing import Any
from urllib.parse import quote

from forebay.errors import Broken, Refusal, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.recognition import sqlite_codes
from forebay.sinks.sql.backend import unexplained
from forebay.sinks.sql.dialects import SQLITE
from forebay.sinks.sql.driver.backend import DriverBackend
from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.sqlite import functions

_BUSY_TIMEOUT = 0.25


class Busy(Unavailable):
    """Nothing was written, and trying again at once may work."""


class SQLiteBackend(DriverBackend):
    """Owns one connection, and knows which file it opened, so as to notice that being replaced."""

    dialect = SQLITE
    is_server = False

    def __init__(self, path: str, create: bool, *, in_memory: bool = False) -> None:
        self.path = path
        mode = "memory" if in_memory else "rwc" if create else "rw"
        try:
            self.connection = sqlite3.connect(
                f"file://{quote(os.fsencode(path))}?mode={mode}",
                uri=True,
                timeout=_BUSY_TIMEOUT,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=16,
            )
        except sqlite3.Error as error:
            remedy = (
                "that its folder exists and is writable" if create else f"it, or pass {spell('create=True')}"
            )
            raise Broken(f"cannot open {path}; check {remedy}", detail=str(error)) from None
        try:
            self._file = self._identify_file()
            functions.register(self.connection)
            with self.translating():
                self.execute("PRAGMA foreign_keys = ON", "PRAGMA synchronous = FULL", "PRAGMA fullfsync = ON")
                # The journal mode outlasts the connection, so that of an existing database is left alone.
                if create and self.execute("PRAGMA page_count") == [(0,)]:
                    self.execute("PRAGMA journal_mode = WAL")
        except BaseException:
            self.connection.close()
            raise

    def begin(self, *, wait: bool = True) -> None:
        self.check_file()
        self.connection.executescript("BEGIN IMMEDIATE")  # gives up the GIL less often than execute

    def execute(self, *statements: str) -> list[Any]:
        cursor = self.connection.cursor()
        cursor.row_factory = None  # the user's function may have set the connection's
        return [row for statement in statements for row in cursor.execute(statement)]

    def change(self, statement: str) -> int:
        return self.connection.execute(statement).rowcount

    def commit(self) -> None:
        self.connection.commit()

    def rollback(self) -> None:
        self.connection.rollback()

    def lend(self) -> Loan:
        return SQLiteLoan(self)

    def close(self) -> None:
        self.connection.close()

    def surely_uncommitted(self, error: Unavailable) -> bool:
        return self.connection.in_transaction

    def translate(self, error: Exception) -> SinkError | None:
        return self.meaning(error) if isinstance(error, sqlite3.Error) else None

    def meaning(self, error: sqlite3.Error) -> SinkError:
        code, text = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR), str(error)
        if code & 0xFF == sqlite3.SQLITE_BUSY:
            return Busy(f"another connection is keeping {self.path} locked", code="SQLITE_BUSY")
        if text == functions.FAILED:
            options = f"{spell('add=')} or {spell('newer=')}"
            return Refusal(f"a column that {options} names cannot take this value", code="value")
        meaning = sqlite_codes.meaning(code, text) or unexplained(str(code), text)
        if isinstance(meaning, Broken):
            meaning.args = (f"cannot write to {self.path}: {meaning}",)
        return meaning

    def check_file(self) -> None:
        """SQLite would go on reading and committing to a file that has been deleted."""
        if self._identify_file() != self._file:
            raise Busy(f"{self.path} was deleted or replaced")

    def _identify_file(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_dev, status.st_ino


class SQLiteLoan(Loan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        # If SQLite rolls back, the driver now begins a new transaction rather than commit each statement.
        self.connection.isolation_level = "IMMEDIATE"
        self.connection.set_authorizer(self._note_statement)

    def _note_statement(self, action: int, verb: str | None, *_: object) -> int:
        self.ended_by_write |= action == sqlite3.SQLITE_TRANSACTION and verb != "BEGIN"
        return sqlite3.SQLITE_OK

    def end(self, error: Exception | None) -> None:
        try:
            self.connection.set_authorizer(None)
        except sqlite3.ProgrammingError:  # the connection is closed
            self.ended_by_write = True

    def was_rolled_back_by_database(self, error: Exception | None) -> bool:
        return True
