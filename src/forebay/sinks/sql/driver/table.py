"""What each database must supply for a `DriverWriter` to write one table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

from forebay.errors import BadItem, Broken, SinkError, Unavailable
from forebay.sinks.sql.backend import Backend, Outdated
from forebay.sinks.sql.creating import UNDECIDED, Change
from forebay.sinks.sql.driver.statements import Statements
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import Operators
from forebay.values import ColumnType, Kind, TableColumn


class DriverTable(ABC):
    """Knows one database's catalog, types and statements. Its methods raise the driver's errors."""

    upserts_repeats: ClassVar[bool] = True
    """One upsert may meet a key twice."""

    def __init__(self, target: Target, backend: Backend) -> None:
        self.target, self.backend, self.dialect = target, backend, backend.dialect

    @abstractmethod
    def describe(self) -> TableDefinition:
        """Read the table's definition, or raise `Broken` if it cannot take rows."""

    def loader_columns(self, table: TableDefinition) -> dict[str, TableColumn]:
        """The columns, as a loader such as `forebay pipe` needs to know them."""
        return {name: _for_loader(table, column) for name, column in table.columns.items()}

    @abstractmethod
    def version(self) -> object:
        """What `TableDefinition.version` would be now. It is much cheaper than `describe`."""

    def check_version(self, table: TableDefinition) -> None:
        """Raise `Outdated`, now or before the commit, if the table was altered after it was described.

        It is called after the rows are in, when the transaction's locks keep the table from being altered.
        """
        if self.version() != table.version:
            raise Outdated

    def extend(
        self,
        table: TableDefinition,
        rows: Sequence[Row],
        keys: Sequence[Any],
        examples: Mapping[str, Any],
        on_create: Callable[[], None],
    ) -> TableDefinition:
        """Make or alter the table so that it holds `rows`, and describe it. No row has been written yet.

        Args:
            keys: All that the rows have between them.
            examples: For some columns that may be new, a value of the type that they should have.
            on_create: To call just before the table is made.
        """
        if not self.plan(table, rows, keys, examples) and not table.unindexed(self.target.key):
            return table
        self.lock_definition(table)
        try:
            table = self.describe()  # another writer may have been first
            if changes := [self.checked(table, change) for change in self.plan(table, rows, keys, examples)]:
                if not table.columns:
                    on_create()
                self.alter(table, changes)
                table = self.describe()
            if key := table.unindexed(self.target.key):
                self._index(table, key)
                table = self.describe()
        finally:
            self.unlock_definition(table)
        return table

    def planned_ddl(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        """The statements that `extend` would run for `changes`."""
        altering = self.alterations(table, [self.checked(table, each) for each in changes]) if changes else []
        key = table.unindexed(self.target.key)
        return altering + ([self.unique_index(table, key)] if key else [])

    @abstractmethod
    def plan(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> list[Change]:
        """The columns that `extend` would add or widen."""

    def checked(self, table: TableDefinition, change: Change) -> Change:
        """`change`, or a wider one if it would alter a stored value. It may raise `Refusal`."""
        return change

    @abstractmethod
    def alterations(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        """The statements that make the table, or add and widen its columns."""

    @abstractmethod
    def unique_index(self, table: TableDefinition, key: list[str]) -> str:
        """The statement that makes the columns `key` unique."""

    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        self.backend.execute(*self.alterations(table, changes))

    def lock_definition(self, table: TableDefinition) -> None:  # noqa: B027 - SQLite has one writer at a time
        """Wait until no other forebay writer is altering the table, and keep them out."""

    def unlock_definition(self, table: TableDefinition) -> None:  # noqa: B027 - optional
        """Let other writers alter the table, unless the end of the transaction will."""

    @abstractmethod
    def operators(self, table: TableDefinition, target: Target) -> Operators:
        """The SQL for the upsert rule's operations."""

    def insert_rows(self, sql: Statements, rows: Sequence[Row], columns: list[Column]) -> int:
        """As `insert`, for rows that may each give only some of the `columns`."""
        return self.insert(sql, Block.of(rows, columns))

    @abstractmethod
    def insert(self, sql: Statements, block: Block) -> int:
        """Insert or upsert, as `sql.target` says. With "ignore", give the number of rows skipped.

        It may put off sending the rows until the backend's `flush` or `commit_if`.
        """

    def change_each(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> None:
        """Run `statement` of each row's values. It too may be put off."""
        self.for_each_row(statement, block)

    @abstractmethod
    def for_each_row(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[Any]:
        """Run `statement` of each row's values, and give the rows that they return."""

    def _index(self, table: TableDefinition, key: list[str]) -> None:
        names = ", ".join(map(self.dialect.quote, key))
        try:
            with self.backend.translating():
                self.backend.execute(self.unique_index(table, key))
        except Unavailable:
            raise
        except SinkError as error:
            cause = "its rows repeat that key; remove the repeats" if type(error) is BadItem else error
            message = f"cannot make ({names}) unique in {table.sql}: {cause}"
            raise Broken(message, code=error.code, detail=error.detail) from None


def _for_loader(table: TableDefinition, column: Column) -> TableColumn:
    """A column that forebay made is described by what it was made for, which its SQL type may not show."""
    made_as = cast(Kind, "any" if column.made_as == UNDECIDED else column.made_as)
    described = ColumnType(made_as) if made_as else column.type
    return TableColumn(described, column.nullable, bool(made_as), lambda key: table.find(key) is column)
