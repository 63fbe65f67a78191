"""A connection to PostgreSQL.

Statements are put off, so that a stream's only writer sends the whole transaction as one message: BEGIN, a
COPY, a guard and COMMIT. The guard updates the ledger, and fails if the ledger or anything else that was
required is not as expected. That stops the message before COMMIT.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import Buffer
from psycopg.pq.abc import PGresult

from forebay.errors import Refusal, SinkError, Unavailable
from forebay.recognition import sqlstate
from forebay.sinks.sql.backend import Outdated, about_column
from forebay.sinks.sql.dialects import POSTGRES
from forebay.sinks.sql.driver.backend import DriverBackend
from forebay.sinks.sql.driver.login import GRACE, Login
from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.postgres import errors
from forebay.sinks.sql.postgres.libpq import Libpq

_BRIEF_TIMEOUT = 1.0
_GUARD_COMMENT = (
    "/* forebay: if this fails, the table or its ledger changed, and the batch is written again */"
)


class Deferred(NamedTuple):
    """A statement that will go in the next message.

    Attributes:
        data: For a COPY, its data in pieces. Each piece is asked for while the server works on the last.
        columns: The columns that a COPY fills.
        find_column: Given the SQLSTATE with which the statement was refused, names the column at fault.
    """

    sql: str
    data: Iterable[Buffer] | None = None
    columns: Sequence[str] = ()
    find_column: Callable[[str | None], str | None] | None = None


class PostgresBackend(DriverBackend):
    """Owns one connection, and the statements that are put off so that they can share a message.

    Attributes:
        connection: psycopg's.
        timeout: The most seconds for a statement, or for a pause between two.
    """

    dialect = POSTGRES
    limit_codes = sqlstate.OVER_LIMIT

    def __init__(self, login: Login, timeout: float) -> None:
        self.timeout = timeout
        self._deferred: list[Deferred] = []
        self._required: list[str] = []
        self._copied_columns: Sequence[str] = ()
        password = login.current_password()
        try:
            settings = login.settings if password is None else login.settings | {"password": password}
            self.connection = psycopg.connect(**settings)
        except psycopg.Error as error:
            raise errors.failure_to_connect(login.scrubbed(error, password)) from None
        self._db = Libpq(self.connection, timeout + GRACE)

    @property
    def completed(self) -> int:
        """How many statements of the last message are known to have succeeded."""
        return self._db.completed

    def begin(self, *, wait: bool = True) -> None:
        limit = self.timeout if wait else _BRIEF_TIMEOUT
        self._db.timeout = self.timeout + GRACE
        self._db.opening = (
            "begin isolation level read committed",
            f"SET LOCAL statement_timeout = {_milliseconds(limit)}",
            f"SET LOCAL lock_timeout = {_milliseconds(limit * 0.9)}",  # tells a wait from too much work
            # This timeout frees the locks of a client that was lost in mid-transaction.
            f"SET LOCAL idle_in_transaction_session_timeout = {_milliseconds(limit)}",
        )

    def allow_seconds(self, seconds: float) -> None:
        """Let each statement take at least that long, until the transaction ends."""
        seconds = max(self.timeout, seconds)
        self._db.timeout = seconds + GRACE
        self.defer([Deferred(f"SET LOCAL statement_timeout = {_milliseconds(seconds)}")])

    def defer(self, statements: Iterable[Deferred]) -> None:
        self._deferred += statements

    def require(self, condition: str) -> None:
        """Have the next `flush` or `commit_if` raise `Outdated` unless `condition` holds by then."""
        self._required.append(condition)

    def send_deferred(self) -> list[int]:
        """Gives the number of rows that each statement changed."""
        return [result.command_tuples or 0 for result in self._send()]

    def flush(self) -> None:
        if self._required:
            self._send(self._guard(None))
        elif self._deferred or self._db.opening:
            self._send()

    def commit_if(self, update: str | None) -> bool:
        with self.committing():
            self._send(self._guard(update), "COMMIT")
        return True

    def query_each(self, statements: Sequence[str]) -> list[list[Any]]:
        """The rows of each statement. They all go in one message."""
        if self._deferred:
            self._send()
        results = self._db.run(statements) if statements else []
        return [self._db.rows(result) if result.ntuples else [] for result in results]

    def execute(self, *statements: str) -> list[Any]:
        return [row for rows in self.query_each(statements) for row in rows]

    def change(self, statement: str) -> int:
        self.defer([Deferred(statement)])
        return self.send_deferred()[-1]

    def commit(self) -> None:
        self._db.run(["COMMIT"])

    def rollback(self) -> None:
        self._deferred, self._required, self._db.opening = [], [], ()
        if self.connection.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            self._db.run(["ROLLBACK"])

    def lend(self) -> Loan:
        return PsycopgLoan(self)

    def close(self) -> None:
        self.connection.close()

    def surely_uncommitted(self, error: Unavailable) -> bool:
        return not self._db.may_have_run

    def translate(self, error: Exception) -> SinkError | None:
        if not isinstance(error, psycopg.Error):
            return None
        return errors.meaning(error, self._db.message, self._copied_columns)

    def _guard(self, update: str | None) -> str:
        """A statement that divides by zero unless all that is required holds, and `update` changes a row."""
        holds, self._required = " AND ".join(self._required) or "true", []
        if update is None:
            return f"{_GUARD_COMMENT} SELECT 1 / count(*) WHERE {holds}"
        swap = f"WITH swapped AS ({update} RETURNING 1)"
        return f"{_GUARD_COMMENT} {swap} SELECT 1 / count(*) FROM swapped WHERE {holds}"

    def _send(self, *guard_and_after: str) -> list[PGresult]:
        """Send, in one message, the statements that were put off and then those given."""
        deferred, self._deferred = self._deferred, []
        self._copied_columns = [name for each in deferred for name in each.columns]
        statements = [each.sql for each in deferred] + list(guard_and_after)
        try:
            with self.translating():
                return self._db.run(statements, [each.data for each in deferred if each.data is not None])
        except Unavailable:
            raise
        except SinkError as error:
            if guard_and_after and self.completed == len(deferred):
                raise Outdated from None
            is_value = isinstance(error, Refusal) and not (error.code or "").startswith("23")
            if is_value and error.column is None and 0 <= self.completed < len(deferred):
                find_column = deferred[self.completed].find_column
                about_column(error, find_column(error.code) if find_column else None)
            raise


def _milliseconds(seconds: float) -> int:
    return min(math.ceil(1000 * seconds), 2**31 - 1)


class PsycopgLoan(Loan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.idle_seconds = backend.timeout
        self.connection.prepare_threshold = None  # PgBouncer may give each transaction another session

    def end(self, error: Exception | None) -> None:
        self.ended_by_write = self.connection.closed and not self.connection.broken
