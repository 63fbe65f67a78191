"""What the tables of database servers share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable
from forebay.rows import shown
from forebay.sinks.sql import creating
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.driver import statements
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import ZONED_TIME, Operators


class ServerTable(DriverTable):
    """A table that has typed columns, and to which values are sent as literals."""

    def __init__(self, target: Target, backend: Backend) -> None:
        self.target, self.backend, self.dialect = target, backend, backend.dialect

    @abstractmethod
    def matches(self, text: str, pattern: str) -> str:
        """The SQL that tests some text against a regular expression."""

    @abstractmethod
    def instant(self, text: str) -> str:
        """The SQL for the instant that some text means, given that it matches `ZONED_TIME`."""

    @abstractmethod
    def literals(self, values: list[Any], column: Column) -> list[str]:
        """A column's values as SQL."""

    @abstractmethod
    def lock_definition(self, table: TableDefinition) -> None:
        """Wait until no other forebay writer is altering the table, and keep them out."""

    @abstractmethod
    def alterations(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        """The statements that make the table, or add and widen its columns."""

    @abstractmethod
    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        """Run the `alterations`."""

    @abstractmethod
    def is_column_name(self, name: str) -> bool: ...

    def unlock_definition(self, table: TableDefinition) -> None:
        """Let other writers alter the table, unless the end of the transaction will."""

    def can_hold(self, kind: str, value: Any) -> bool:
        """Whether this database's type for `kind` has room for `value`."""
        return True

    def would_alter(self, change: Change) -> str | None:
        """A condition that is true of a stored value that `change` would alter, if there can be one."""
        return f"{self.dialect.quote(change.name)} IS NOT NULL" if change.was == creating.UNDECIDED else None

    def operators(self, table: TableDefinition, target: Target) -> Operators:
        is_text = target.newer is not None and (column := table.find(target.newer)) and column.kind == "text"
        return Operators(statements.total, self._text_not_older if is_text else statements.not_older)

    def _text_not_older(self, stored: str, given: str) -> str:
        """As text, two times with different offsets may be out of order."""
        are_times = f"{self.matches(stored, ZONED_TIME)} AND {self.matches(given, ZONED_TIME)}"
        as_times, as_text = (
            f"{self.instant(given)} >= {self.instant(stored)}",
            statements.not_older(stored, given),
        )
        return f"CASE WHEN {are_times} THEN {as_times} ELSE {as_text} END"

    def literal_rows(self, block: Block) -> list[tuple[str, ...]]:
        columns = list(map(self.literals, block.values, block.columns))
        return list(zip(*columns, strict=True)) if columns else [()] * block.size

    def for_each_row(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[Any]:
        return self.backend.execute(*self.row_statements(statement, block))

    def row_statements(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[str]:
        names = [column.name for column in block.columns]
        return [statement(dict(zip(names, row, strict=True))) for row in self.literal_rows(block)]

    def extend(
        self,
        table: TableDefinition,
        rows: Sequence[Row],
        keys: Sequence[Any],
        examples: Mapping[str, Any],
        on_create: Callable[[], None],
    ) -> TableDefinition:
        if not self.plan(table, rows, keys, examples) and not table.unindexed(self.target.key):
            return table
        self.lock_definition(table)
        try:
            table = self.describe()  # another writer may have been first
            if changes := [self._checked(table, change) for change in self.plan(table, rows, keys, examples)]:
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

    def plan(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> list[Change]:
        return creating.plan(table, self.target, rows, keys, examples, self.can_hold)

    def rehearse(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        altering = (
            self.alterations(table, [self._checked(table, each) for each in changes]) if changes else []
        )
        key = table.unindexed(self.target.key)
        return altering + ([self._unique_index(table, key)] if key else [])

    def _unique_index(self, table: TableDefinition, key: list[str]) -> str:
        return f"ALTER TABLE {table.sql} ADD UNIQUE ({', '.join(map(self.dialect.quote, key))})"

    def _checked(self, table: TableDefinition, change: Change) -> Change:
        if change.was is None and not self.is_column_name(change.name):
            message = f"this database allows no column named {shown(change.name)}; rename that key"
            raise Refusal(message, code="column")
        altered = self.would_alter(change)
        if altered and self.backend.execute(f"SELECT 1 FROM {table.sql} WHERE {altered} LIMIT 1"):
            return change._replace(kind="text")
        return change

    def _index(self, table: TableDefinition, key: list[str]) -> None:
        names = ", ".join(map(self.dialect.quote, key))
        try:
            with self.backend.translating():
                self.backend.execute(self._unique_index(table, key))
        except Unavailable:
            raise
        except SinkError as error:
            cause = "its rows repeat that key; remove the repeats" if type(error) is BadItem else error
            message = f"cannot make ({names}) unique in {table.sql}: {cause}"
            raise Broken(message, code=error.code, detail=error.detail) from None
