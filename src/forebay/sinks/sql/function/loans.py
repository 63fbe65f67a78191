"""Lending a connection to the user's `write`: what each driver and ORM can tell of how it was used.

A transaction may be gone because `write` ended it, or because the database rolled it back: MySQL does so for
a deadlock, and SQLite for `RAISE(ROLLBACK)` or a full disk. Only in the second case may the batch be resent.
"""

from __future__ import annotations

import sqlite3
from typing import Any

from forebay.errors import SinkError, Unavailable
from forebay.recognition.databases import is_driver_error
from forebay.sinks.sql.dialects import MYSQL
from forebay.sinks.sql.orm.backend import IDLE_SECONDS

_MYSQL_ENDINGS = "SHOW SESSION STATUS WHERE Variable_name IN ('Com_begin', 'Com_commit', 'Com_rollback')"


class Loan:
    """One call of `write`. It is made in the open transaction, just before the call.

    Attributes:
        idle_seconds: The server ends a transaction in which the client has been silent for this long.
        ended_by_write: The library has seen `write` commit, roll back or close.
        aborted: The library will not commit the transaction.
        rolled_back: The library has rolled it back for an error, and allowed no statement since.
    """

    idle_seconds: float = IDLE_SECONDS
    ended_by_write = aborted = rolled_back = False

    def __init__(self, backend: Any) -> None:
        self.backend, self.connection = backend, backend.connection
        self._mysql_endings = backend.execute(_MYSQL_ENDINGS) if backend.dialect is MYSQL else None

    def end(self, error: Exception | None) -> None:
        """Set the attributes, once `write` has returned or raised `error`."""

    def was_rolled_back_by_database(self, error: Exception | None) -> bool:
        """Whether the database ended the transaction that is gone, and `write` has committed no later one.

        Raises:
            Exception: The driver's error, if the connection is lost.
        """
        if self.backend.database == "postgresql":
            self.backend.execute("ROLLBACK")  # PostgreSQL never does so itself, unless it also hangs up
            return False
        if self._mysql_endings:
            return bool(self.backend.execute(_MYSQL_ENDINGS) == self._mysql_endings)
        # A function that swallowed the error has gone on, and its later statements may have been committed.
        return error is not None and is_driver_error(error)

    def swallowed_rollback(self) -> SinkError:
        """MySQL rolls back for a clash of transactions, which is no item's fault. SQLite may for a row."""
        kind = Unavailable if self.backend.is_server else SinkError
        return kind("write swallowed an error for which the database rolled back; let the error through")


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


class PsycopgLoan(Loan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.idle_seconds = backend.timeout
        self.connection.prepare_threshold = None  # PgBouncer may give each transaction another session

    def end(self, error: Exception | None) -> None:
        self.ended_by_write = self.connection.closed and not self.connection.broken


class PyMySQLLoan(Loan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.idle_seconds = backend.seconds
        backend.lend()

    def end(self, error: Exception | None) -> None:
        self.ended_by_write = self.connection._closed  # `open` is also false if the connection was lost


class SQLAlchemyLoan(Loan):
    def __init__(self, backend: Any) -> None:
        import sqlalchemy

        super().__init__(backend)
        self._sa, self._transaction = sqlalchemy, self.connection.get_transaction()
        sqlalchemy.event.listen(self.connection, "commit", self._note_commit)

    def _note_commit(self, connection: Any) -> None:
        self.ended_by_write = True

    def end(self, error: Exception | None) -> None:
        self._sa.event.remove(self.connection, "commit", self._note_commit)
        if self._transaction.is_active:
            return
        # An ORM `Session` rolls back its connection when it fails. From then on SQLAlchemy refuses every
        # statement, with `InvalidRequestError`.
        self.rolled_back = error is not None and type(error) is not self._sa.exc.InvalidRequestError
        self.ended_by_write |= self.connection.closed or not self.rolled_back


class DjangoLoan(Loan):
    def end(self, error: Exception | None) -> None:
        self.ended_by_write = self.connection.closed_in_transaction
        # Django refuses statements while this flag is set. The error that follows rolls back all the same.
        self.aborted, self.connection.needs_rollback = self.connection.needs_rollback, False
