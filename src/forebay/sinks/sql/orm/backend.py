"""A backend on a connection that an ORM provides, and that must be given back as it was."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from forebay.errors import SinkError, Unavailable
from forebay.recognition import mysql_numbers, recognize, sqlstate
from forebay.recognition.databases import column_of
from forebay.redaction import full_text
from forebay.rows import shown
from forebay.sinks.sql.backend import Backend, note_packet_limit
from forebay.sinks.sql.dialects import DIALECTS, MYSQL
from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.orm.mysql import MySQLSettings

IDLE_SECONDS = 20
"""A server ends a transaction in which the client has been silent for this long, and so frees its locks."""


class OrmBackend(Backend):
    """Runs the transaction as a block of the ORM's.

    Attributes:
        database: The ORM's name for the kind of database.
        nested: The application has a transaction open on the connection, so a write is only a savepoint.
        in_test: That transaction is a test's. The write uses no ledger: nothing is resent, and in MySQL
            making the ledger's table would commit the test's transaction.
        mysql: The session's settings, once a transaction has begun on MySQL.
    """

    limit_codes = sqlstate.OVER_LIMIT | frozenset(map(str, mysql_numbers.OVER_LIMIT))
    nested = False
    in_test = False
    mysql: MySQLSettings | None = None

    def __init__(self, database: str) -> None:
        self.database = database
        self.is_server, self.has_dialect = database != "sqlite", database in DIALECTS
        if self.has_dialect:
            self.dialect = DIALECTS[database]

    @property
    def keeps_ledger(self) -> bool:
        return super().keeps_ledger and not self.in_test

    @abstractmethod
    def vendor(self) -> str:
        """As `database`, but "mariadb" if the server is MariaDB, whatever the ORM was told."""

    @abstractmethod
    def atomic(self) -> AbstractContextManager[object]:
        """The ORM's transaction, or savepoint. A transaction in SQLite has the write lock from its start."""

    @abstractmethod
    def savepoint(self) -> AbstractContextManager[object]: ...

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[None]:
        with ExitStack() as afterwards, ExitStack() as self._atomic:
            self._atomic.enter_context(self.atomic())
            if DIALECTS.get(self.database) is MYSQL:
                self.mysql = MySQLSettings(self.execute, IDLE_SECONDS)
                afterwards.callback(self.mysql.restore)
            elif self.database == "postgresql" and not self.nested:
                self.execute(f"SET LOCAL idle_in_transaction_session_timeout = {1000 * IDLE_SECONDS}")
            yield

    def commit(self) -> None:
        self._atomic.close()

    def surely_uncommitted(self, error: Unavailable) -> bool:
        return error.code == "SQLITE_BUSY"

    def note_limit(self, error: Unavailable, batch: Sequence[Any]) -> None:
        super().note_limit(error, batch)
        if self.mysql is not None:
            note_packet_limit(error, batch, self.mysql.packet_limit)

    def translate(self, error: Exception) -> SinkError | None:
        if (meaning := recognize(error)) is not None:
            meaning.detail = full_text(original(error))
            if column := column_of(error.__cause__ or error):
                meaning.args, meaning.column = (f"{meaning}: {shown(column)}",), column
        return meaning


def original(error: BaseException) -> BaseException:
    """SQLAlchemy wraps an error in one whose message adds the statement and the whole batch."""
    return getattr(error, "orig", None) or error


class OrmLoan(Loan):
    """An ORM may commit each statement once SQLite has rolled back, so such statements are refused.

    Args:
        driver_connection: The connection that the ORM wraps.
    """

    idle_seconds = IDLE_SECONDS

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
