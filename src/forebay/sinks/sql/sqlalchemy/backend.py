"""A transaction on a SQLAlchemy connection."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.orm.backend import OrmBackend, OrmLoan


class SQLAlchemyBackend(OrmBackend):
    """Owns no connection, but is lent one for each use.

    Attributes:
        connection: The `Connection` of the present use.
    """

    def __init__(self, database: str) -> None:
        super().__init__(database)
        self.connection: Any = None

    @contextmanager
    def on(self, connection: Any) -> Iterator[None]:
        self.connection = connection
        # Only a test's connection is in a transaction already. A connection from the pool never is.
        self.nested = self.in_test = connection.in_transaction()
        self.schema = (connection.get_execution_options().get("schema_translate_map") or {}).get(None)
        try:
            yield
        finally:
            self.connection = None

    def vendor(self) -> str:
        return "mariadb" if self.database == "mysql" and self.connection.dialect.is_mariadb else self.database

    @contextmanager
    def atomic(self) -> Iterator[None]:
        connection = self.connection
        if self.nested:
            self._lock_sqlite()
            with self.savepoint():
                yield
            return
        if self.is_server and connection.default_isolation_level:
            # An engine set to AUTOCOMMIT would have no transaction. The pool restores the engine's setting.
            level = "READ COMMITTED" if self.has_dialect else connection.default_isolation_level
            connection.execution_options(isolation_level=level)
        with connection.begin():
            self._lock_sqlite()
            yield

    def savepoint(self) -> Any:
        return self.connection.begin_nested()

    def execute(self, *statements: str) -> list[Any]:
        rows: list[Any] = []
        # A statement by itself would begin a transaction and leave it open.
        with nullcontext() if self.connection.in_transaction() else self.connection.begin():
            for result in map(self._run, statements):
                rows += result.all() if result.returns_rows else []
        return rows

    def change(self, statement: str) -> int:
        return int(self._run(statement).rowcount)

    def lend(self) -> Loan:
        return SQLAlchemyLoan(self)

    def close(self) -> None:
        """The application closes its engine."""

    def _run(self, statement: str) -> Any:
        return self.connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def _lock_sqlite(self) -> None:
        """Python's driver begins a transaction only at the first write, and in autocommit mode never."""
        if self.database != "sqlite":
            return
        if not self.connection.connection.driver_connection.in_transaction:
            self.execute("BEGIN IMMEDIATE")
        elif not self.nested:
            self.execute("ROLLBACK", "BEGIN IMMEDIATE")  # the application's own BEGIN may have taken no lock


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
