"""One batch's transaction on a connection that an ORM provides.

The transaction locks and updates the ledger first, and then writes the items that the ledger did not have.
That order is right at any isolation level, and the level is the application's choice. Its price is that the
batches of one stream are written one at a time.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from forebay.errors import BadItem, Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.model.batch import Batch
from forebay.model.spelling import spell
from forebay.recognition import mysql_numbers, recognize, sqlstate
from forebay.recognition.databases import column_of
from forebay.redaction import full_text
from forebay.rows import shown
from forebay.sinks.sql.dialects import DIALECTS, MYSQL
from forebay.sinks.sql.ledger import NAME, Claim, Ledger
from forebay.sinks.sql.orm import conflicts
from forebay.sinks.sql.orm.columns import ModelColumns
from forebay.sinks.sql.orm.mysql import MySQLSettings
from forebay.sinks.sql.orm.values import converted
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.target import Target

_TRIES_PER_KEY_RACE = 3
_WRONG_TYPE = ("42804", "42846")
_LIMIT_CODES = sqlstate.OVER_LIMIT | set(map(str, mysql_numbers.OVER_LIMIT))


class OrmSession(conflicts.Table):
    """Owns the order of a write's steps, and what their errors mean. A subclass does each step with its ORM.

    Attributes:
        vendor: The kind of database, such as "postgresql".
        in_test: A test has a transaction open on this connection, so the write is a savepoint. It uses no
            ledger: nothing is resent, and in MySQL making the table would commit the test's transaction.
    """

    vendor: str
    schema: str | None = None
    in_test: bool

    def __init__(self, columns: ModelColumns, target: Target) -> None:
        self.target = target
        self.primary_key, self.unique_keys = columns.primary_key, columns.unique_keys
        self._model = columns

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """A transaction, or a savepoint if `in_test`. In SQLite it holds the write lock from its start."""

    @abstractmethod
    def execute(self, statement: str) -> Sequence[Sequence[Any]]:
        """Run a statement that has no parameters, and give its rows, if any."""

    def rows_of(self, items: Sequence[Any], mysql: MySQLSettings | None) -> list[Row]:
        """The items' values, converted for their columns. It raises `Refusal` if they cannot be."""
        return self._model.converted(items, self.vendor)

    def check(self, name: str, values: list[Any]) -> None:
        converted(values, name, self._model.declared(name), self.vendor)

    def write(self, batch: Sequence[Any], claim: Claim | None) -> int:
        """Write a batch, and give the number of rows that `on_conflict="ignore"` skipped."""
        claim = claim if self.vendor in DIALECTS and not self.in_test else None
        tries_left = 1 if self.target.on_conflict == "error" else _TRIES_PER_KEY_RACE
        while True:
            tries_left -= 1
            try:
                return self._write_creating_ledger(batch, claim)
            except BadItem as error:
                # A duplicate key here may be one that another writer has inserted since it was looked for.
                if isinstance(error, Refusal) or error.code is None:
                    raise
                if self.target.on_conflict == "ignore" and not self.target.key and len(batch) == 1:
                    return 1  # it repeats a unique index that the model does not describe
                if not tries_left:
                    raise

    def forget(self, streams: Sequence[str]) -> None:
        if self.vendor in DIALECTS and not self.in_test:
            with translating(), self.transaction():
                self.execute(self._ledger().forget(streams))

    def _write_creating_ledger(self, batch: Sequence[Any], claim: Claim | None) -> int:
        try:
            return self._write_once(batch, claim)
        except _LedgerUnusable:
            # Even with IF NOT EXISTS this can fail, as for the loser of a race. The next write will tell.
            with suppress(BadItem, Broken), translating(), self.transaction():
                self.execute(self._ledger().create())
            return self._write_once(batch, claim)

    def _write_once(self, batch: Sequence[Any], claim: Claim | None) -> int:
        committing = near_packet_limit = False
        keeps_failing = isinstance(batch, Batch) and batch.attempt > 2
        try:
            with ExitStack() as afterwards, translating(), self.transaction():
                mysql = None
                if DIALECTS.get(self.vendor) is MYSQL:
                    mysql = MySQLSettings(self.execute, self.schema, self.target.table)
                    afterwards.callback(mysql.restore)
                    near_packet_limit = keeps_failing and mysql.may_exceed_packet_limit(batch)
                skip = frozenset[int]() if claim is None else self._ledger().record(claim, self._on_ledger)
                with _refusing_values():
                    rows = self.rows_of([item for at, item in enumerate(batch) if at not in skip], mysql)
                    ignored = conflicts.write(self, rows, self.target, self.target.may_be_stale(batch))
                committing = True
        except Unavailable as error:
            error.maybe_written = committing and error.code != "SQLITE_BUSY"
            over_limit = keeps_failing and len(batch) > 1 and error.code in _LIMIT_CODES
            if not committing and (over_limit or near_packet_limit):
                cause = "it may be over max_allowed_packet" if near_packet_limit else error
                raise TooLarge(f"the write keeps failing: {cause}", code=error.code) from None
            raise
        return ignored

    def _ledger(self) -> Ledger:
        return Ledger.of(self.vendor, self.target.table, self.schema)

    def _on_ledger(self, *statements: str) -> list[Sequence[Any]]:
        try:
            with translating():
                return [row for statement in statements for row in self.execute(statement)]
        except (BadItem, Broken) as error:
            raise _LedgerUnusable(
                f"cannot use {NAME}: {error}; pass {spell('ledger=False')} to do without exactly-once "
                "writes, or grant SELECT, INSERT, UPDATE and DELETE on it once an owner has run: "
                f"{self._ledger().create()}",
                code=error.code,
                detail=error.detail,
            ) from None


class _LedgerUnusable(Broken):
    """The ledger's table is missing, or this role may not use it."""


@contextmanager
def translating() -> Iterator[None]:
    """Raise what an ORM's or a driver's error means. It is not chained, since it quotes the rows."""
    try:
        yield
    except SinkError:
        raise
    except Exception as error:
        if (meaning := recognize(error)) is None:
            raise
        meaning.detail = full_text(_original(error))
        if column := column_of(error.__cause__ or error):
            meaning.args, meaning.column = (f"{meaning}: {shown(column)}",), column
        raise meaning from None


@contextmanager
def _refusing_values() -> Iterator[None]:
    """An ORM or a driver that cannot encode a value raises one of Python's own errors.

    A driver also sends each value with a type, and PostgreSQL blames the statement if that is the wrong one.
    """
    try:
        yield
    except Exception as error:
        cause = _original(error)
        name = type(cause).__name__
        if isinstance(cause, ValueError | TypeError | LookupError | ArithmeticError | RecursionError) or (
            name == "ValidationError"
        ):
            message = f"converting a value for the database raised {name}"
            raise Refusal(message, code=name, detail=full_text(cause)) from None
        if (meaning := recognize(error)) is not None and meaning.code in _WRONG_TYPE:
            message = f"a value is not of its column's type (SQLSTATE {meaning.code})"
            raise Refusal(message, code=meaning.code, detail=full_text(cause)) from None
        raise


def _original(error: BaseException) -> BaseException:
    """SQLAlchemy wraps an error in one whose message adds the statement and the whole batch."""
    return getattr(error, "orig", None) or error
