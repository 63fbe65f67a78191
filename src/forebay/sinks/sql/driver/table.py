"""What each database must supply for a `DriverWriter` to write one table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, cast

from forebay.sinks.sql.backend import Backend, Outdated
from forebay.sinks.sql.creating import UNDECIDED, Change
from forebay.sinks.sql.driver.statements import Statements
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import Operators
from forebay.values import ColumnType, Kind, TableColumn


class DriverTable(ABC):
    """Knows one database's catalog, types and statements. Its methods raise the driver's errors."""

    backend: Backend
    upserts_repeats: ClassVar[bool] = True
    """One upsert may meet a key twice."""

    @abstractmethod
    def describe(self) -> TableDefinition:
        """Read the table's definition, or raise `Broken` if it cannot take rows."""

    def loader_columns(self, table: TableDefinition) -> dict[str, TableColumn]:
        """The columns, as a loader such as `forebay pipe` needs to know them."""
        return {name: _for_loader(table, column) for name, column in table.columns.items()}

    @abstractmethod
    def version(self, table: TableDefinition) -> object:
        """What `TableDefinition.version` would be now. It is much cheaper than `describe`."""

    def check_version(self, table: TableDefinition) -> None:
        """Raise `Outdated`, now or before the commit, if the table was altered after it was described.

        It is called after the rows are in, when the transaction's locks keep the table from being altered.
        """
        if self.version(table) != table.version:
            raise Outdated

    @abstractmethod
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

    @abstractmethod
    def plan(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> list[Change]:
        """The columns that `extend` would add or widen."""

    @abstractmethod
    def rehearse(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        """The statements that `extend` would run for `changes`."""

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


def _for_loader(table: TableDefinition, column: Column) -> TableColumn:
    """A column that forebay made is described by what it was made for, which its SQL type may not show."""
    made_as = cast(Kind, "any" if column.made_as == UNDECIDED else column.made_as)
    described = ColumnType(made_as) if made_as else column.type
    return TableColumn(described, column.nullable, bool(made_as), lambda key: table.find(key) is column)
