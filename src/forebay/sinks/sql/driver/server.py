"""What the tables of database servers share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forebay.errors import Refusal
from forebay.rows import shown
from forebay.sinks.sql import creating
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.driver import statements
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import Operators


class ServerTable(DriverTable):
    """A table that has typed columns, and to which values are sent as literals."""

    @abstractmethod
    def is_zoned_time(self, text: str) -> str:
        """The SQL that tests some text against `upserts.ZONED_TIME`."""

    @abstractmethod
    def instant(self, text: str) -> str:
        """The SQL for the instant that some text means, given that it `is_zoned_time`."""

    @abstractmethod
    def literals(self, values: list[Any], column: Column) -> list[str]:
        """A column's values as SQL."""

    @abstractmethod
    def is_column_name(self, name: str) -> bool: ...

    def holds_decimal(self, value: Any) -> bool:
        """Whether the type that `create=True` declares for decimals has room for `value`."""
        return True

    def would_alter(self, change: Change) -> str | None:
        """A condition that is true of a stored value that `change` would alter, if there can be one."""
        return f"{self.dialect.quote(change.name)} IS NOT NULL" if change.was == creating.UNDECIDED else None

    def operators(self, table: TableDefinition, target: Target) -> Operators:
        is_text = target.newer is not None and (column := table.find(target.newer)) and column.kind == "text"
        return Operators(statements.total, self._text_not_older if is_text else statements.not_older)

    def _text_not_older(self, stored: str, given: str) -> str:
        """As text, two times with different offsets may be out of order."""
        are_times = f"{self.is_zoned_time(stored)} AND {self.is_zoned_time(given)}"
        as_times = f"{self.instant(given)} >= {self.instant(stored)}"
        return f"CASE WHEN {are_times} THEN {as_times} ELSE {statements.not_older(stored, given)} END"

    def literal_rows(self, block: Block) -> list[tuple[str, ...]]:
        columns = list(map(self.literals, block.values, block.columns))
        return list(zip(*columns, strict=True)) if columns else [()] * block.size

    def for_each_row(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[Any]:
        return self.backend.execute(*self.row_statements(statement, block))

    def row_statements(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[str]:
        names = [column.name for column in block.columns]
        return [statement(dict(zip(names, row, strict=True))) for row in self.literal_rows(block)]

    def plan(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> list[Change]:
        return creating.plan(table, self.target, rows, keys, examples, self.holds_decimal)

    def unique_index(self, table: TableDefinition, key: list[str]) -> str:
        return f"ALTER TABLE {table.sql} ADD UNIQUE ({', '.join(map(self.dialect.quote, key))})"

    def checked(self, table: TableDefinition, change: Change) -> Change:
        if change.was is None and not self.is_column_name(change.name):
            message = f"this database allows no column named {shown(change.name)}; rename that key"
            raise Refusal(message, code="column")
        altered = self.would_alter(change)
        if altered and self.backend.execute(f"SELECT 1 FROM {table.sql} WHERE {altered} LIMIT 1"):
            return change._replace(kind="text")
        return change
