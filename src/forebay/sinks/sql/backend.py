"""What each database must supply, for `Session` to write to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from forebay.errors import Refusal, SinkError, Unavailable
from forebay.rows import LONE_SURROGATE, shown
from forebay.sinks.sql.dialects import DIALECTS, Dialect
from forebay.sinks.sql.ledger import Ledger
from forebay.sinks.sql.statements import Statements
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target


class Outdated(Exception):
    """The table or the ledger is not as the transaction assumed, so it must be run again."""


class Backend(ABC):
    """Owns one connection, and knows one database's SQL, types and errors. One thread uses it at a time.

    Its methods raise the driver's errors. Callers put them in `translating`.
    """

    database: ClassVar[str]
    """A key of `DIALECTS`."""
    is_server: ClassVar[bool] = True
    """Columns have strict types, and writers lock single rows. Neither is so in SQLite."""
    upserts_repeats: ClassVar[bool] = True
    """One upsert may meet a key twice."""
    limit_codes: ClassVar[frozenset[str]] = frozenset()
    """The codes of errors that a smaller batch may avoid."""

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.database]

    @abstractmethod
    def describe(self) -> TableDefinition:
        """Read the table's definition, or raise `Broken` if it cannot take rows."""

    @abstractmethod
    def version(self, table: TableDefinition) -> object:
        """What `TableDefinition.version` would be now. It is much cheaper than `describe`."""

    @abstractmethod
    def begin(self, *, wait: bool = True) -> None:
        """Start a transaction in which each statement sees all that was committed before it.

        Unless `wait`, it waits at most a second for a lock.
        """

    @abstractmethod
    def extend(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> TableDefinition:
        """Make or alter the table so that it holds `rows`, and describe it. Called first in a transaction.

        Args:
            keys: All that the rows have between them.
            examples: For some columns that may be new, a value of the type that they should have.
        """

    def blocks(self, rows: Sequence[Row], columns: list[Column]) -> Iterable[Block]:
        """The rows, in order, in blocks that `insert` can take."""
        return [Block.of(rows, columns)]

    @abstractmethod
    def insert(self, sql: Statements, block: Block) -> int:
        """Insert or upsert, as `sql.target` says. With "ignore", give the number of rows skipped.

        It may put off sending the rows until `flush` or `commit_if`.
        """

    def update(self, sql: Statements, block: Block) -> None:
        """Update the row that has each key. It too may be put off."""
        self.for_each_row(sql.update, block)

    def flush(self) -> None:  # noqa: B027 - only PostgreSQL puts anything off
        """Send the rows that have been put off."""

    @abstractmethod
    def for_each_row(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[Any]:
        """Run `statement` of each row's values, and give the rows that they return."""

    @abstractmethod
    def execute(self, *statements: str) -> list[Any]:
        """Run statements in order, and give the rows of them all."""

    @abstractmethod
    def change(self, statement: str) -> int:
        """Run an UPDATE, and give the number of rows that it changed."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def translate(self, error: Exception) -> SinkError | None:
        """What a driver's error means, or None if it is not the driver's."""

    def surely_uncommitted(self) -> bool:
        """Asked after a commit has failed."""
        return False

    def commit_if(self, table: TableDefinition, update: str | None) -> bool:
        """Run `update`, if any, and commit if it changes a row. If not, the transaction stays open.

        Raises:
            Outdated: The table was altered after it was described.
        """
        self.check_version(table)
        try:
            if update is not None:
                with self.translating():
                    if not self.change(update):
                        return False
        except Unavailable:
            raise
        except SinkError:
            raise Outdated from None  # the slower way will say what is wrong with the ledger
        with self.committing():
            self.commit()
        return True

    def check_version(self, table: TableDefinition) -> None:
        """Called after the rows are in, when the transaction's locks keep the table from being altered."""
        if self.version(table) != table.version:
            raise Outdated

    def statements(self, table: TableDefinition, target: Target) -> Statements:
        return Statements(self.dialect, table, target)

    def ledger(self, table: TableDefinition) -> Ledger:
        return Ledger.of(self.database, table.name, table.schema)

    @contextmanager
    def translating(self) -> Iterator[None]:
        """The driver's own error is left out of the chain, since it quotes the row."""
        try:
            yield
        except UnicodeEncodeError:
            raise Refusal(LONE_SURROGATE, code="value") from None
        except Exception as error:
            if (meaning := self.translate(error)) is None:
                raise
            meaning.maybe_written = False  # only a commit can leave that in doubt
            raise meaning from None

    @contextmanager
    def committing(self) -> Iterator[None]:
        try:
            with self.translating():
                yield
        except Unavailable as error:
            error.maybe_written = not self.surely_uncommitted()
            raise


def about_column(error: SinkError, name: str | None) -> SinkError:
    """`error`, with the name of the column at fault, if that is news, before its message."""
    if name is not None and error.column is None:
        error.args, error.column = (f"column {shown(name)}: {error}",), name
    return error


def unexplained(code: str, detail: str) -> SinkError:
    """For a code that does not say who is at fault. It has no subclass, so a batcher weighs the evidence."""
    return SinkError(f"the database reported error {code}", code=code, detail=detail)
