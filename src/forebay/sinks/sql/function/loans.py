"""Lending a connection to the user's `write`: what each driver and ORM can tell of how it was used.

A transaction may be gone because `write` ended it, or because the database rolled it back: MySQL does so for
a deadlock, and SQLite for `RAISE(ROLLBACK)` or a full disk. Only in the second case may the batch be resent.
"""

from __future__ import annotations

import sqlite3
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from forebay.errors import SinkError, Unavailable
from forebay.recognition.databases import is_driver_error
from forebay.sinks.sql.orm.backend import IDLE_SECONDS


class Loan:
    """One call of `write`. It is made in the open transaction, just before the call.

    Attributes:
        idle_seconds: The server ends a transaction in which the client has been silent for this long.
        ended_by_write: The library has seen `write` commit, roll back or close.
        aborted: The library will not commit the transaction.
        rolled_back: It was rolled back for an error, and no statement has been allowed since.
        cause: That error, if it is known. `write` may have swallowed it.
    """

    idle_seconds: float = IDLE_SECONDS
    ended_by_write = aborted = rolled_back = False
    cause: Exception | None = None

    def __init__(self, backend: Any) -> None:
        self.backend, self.connection = backend, backend.connection
        self._endings = self._count_endings()

    def end(self, error: Exception | None) -> None:
        """Set the attributes, once `write` has returned or raised `error`."""

    def was_rolled_back_by_database(self, error: Exception | None) -> bool:
        """Whether the database ended the transaction that is gone, and `write` has committed no later one.

        Raises:
            Exception: The driver's error, if the connection is lost.
        """
        if not self.backend.dialect.rolls_back_for_errors:
            self.backend.execute("ROLLBACK")  # this raises if the server has hung up
            return False
        if self._endings:
            return bool(self._count_endings() == self._endings)
        # A function that swallowed the error has gone on, and its later statements may have been committed.
        return error is not None and is_driver_error(error)

    def swallowed_rollback(self) -> SinkError:
        """MySQL rolls back for a clash of transactions, which is no item's fault. SQLite may for a row."""
        kind = Unavailable if self.backend.is_server else SinkError
        return kind("write swallowed an error for which the database rolled back; let the error through")

    def _count_endings(self) -> Any:
        query = self.backend.dialect.count_endings
        return query and self.backend.execute(query)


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


class OrmLoan(Loan):
    """An ORM may commit each statement once SQLite has rolled back, so such statements are refused.

    Args:
        driver_connection: The connection that the ORM wraps.
    """

    def __init__(self, backend: Any, driver_connection: Any) -> None:
        super().__init__(backend)
        self._sqlite = None if backend.is_server else driver_connection
        self._last_statement_failed = False

    def _before_statement(self, *_: object) -> None:
        if self._sqlite_rolled_back():
            raise self.cause or self.swallowed_rollback()
        self._last_statement_failed = True  # until `_after_statement` is called

    def _after_statement(self, *_: object) -> None:
        self._last_statement_failed = False

    def _sqlite_rolled_back(self) -> bool:
        return self._last_statement_failed and self._sqlite is not None and not self._sqlite.in_transaction


class SQLAlchemyLoan(OrmLoan):
    def __init__(self, backend: Any) -> None:
        import sqlalchemy

        super().__init__(backend, backend.connection.connection.driver_connection)
        self._sa, self._transaction = sqlalchemy, self.connection.get_transaction()
        self._callers_error = sys.exception()
        self._listeners: dict[str, Callable[..., None]] = {
            "commit": self._note_commit,
            "rollback": self._note_rollback,
            "before_cursor_execute": self._before_statement,
            "after_cursor_execute": self._after_statement,
        }
        for event, listener in self._listeners.items():
            sqlalchemy.event.listen(self.connection, event, listener)

    def _note_commit(self, connection: Any) -> None:
        self.ended_by_write = True

    def _note_rollback(self, connection: Any) -> None:
        """An ORM `Session` rolls back its connection while it handles the error of a flush."""
        if isinstance(error := sys.exception(), Exception) and error is not self._callers_error:
            self.cause = error

    def end(self, error: Exception | None) -> None:
        for event, listener in self._listeners.items():
            self._sa.event.remove(self.connection, event, listener)
        if self._transaction.is_active:
            self.rolled_back = not self.connection.invalidated and self._sqlite_rolled_back()
            return
        # After a rollback, SQLAlchemy refuses every statement with `InvalidRequestError`.
        failed = error is not None and type(error) is not self._sa.exc.InvalidRequestError
        self.rolled_back = failed or self.cause is not None
        self.ended_by_write |= self.connection.closed or not self.rolled_back


class DjangoLoan(OrmLoan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend, backend.connection.connection)
        self._watching = ExitStack()
        self._watching.enter_context(self.connection.execute_wrapper(self._watch))

    def _watch(self, execute: Callable[..., Any], *statement: Any) -> Any:
        self._before_statement()
        try:
            outcome = execute(*statement)
        except Exception as error:
            self.cause = error if self._sqlite_rolled_back() else None
            raise
        self._after_statement()
        return outcome

    def end(self, error: Exception | None) -> None:
        self._watching.close()
        self.ended_by_write = self.connection.closed_in_transaction
        self.rolled_back = self.cause is not None
        # Django refuses statements while this flag is set. The error that follows rolls back all the same.
        self.aborted, self.connection.needs_rollback = self.connection.needs_rollback, False
