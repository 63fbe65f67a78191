"""What the sinks for database servers share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable
from forebay.model.url import URL
from forebay.redaction import full_text
from forebay.rows import shown
from forebay.sinks.sql import creating
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target

Password: TypeAlias = str | Callable[[], str] | None

GRACE = 2.0
"""Seconds by which the server's own timeout comes first, since that leaves no doubt about the outcome."""


@dataclass(frozen=True)
class Login:
    """How to connect: the driver's settings from `url`, and a password that replaces the URL's."""

    url: str = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    password: Password = field(repr=False)

    def __post_init__(self) -> None:
        if not (self.password is None or isinstance(self.password, str) or callable(self.password)):
            raise ValueError("password must be text, or a function that takes no arguments and gives text")

    def current_password(self) -> str | None:
        if not callable(self.password):
            return self.password
        try:
            password = self.password()
        except Exception as error:  # most likely a secret store is out of reach
            message = f"the password function raised {type(error).__name__}"
            raise Unavailable(message, detail=full_text(error)) from None
        if not isinstance(password, str):
            raise Broken(f"the password function gave a value of type {type(password).__name__}, not text")
        return password

    def scrubbed(self, error: Exception, password: str | None) -> str:
        """A driver's message, less any password that it repeats."""
        return URL(self.url).scrub(error, [password or ""])


def split_name(table: str, schema: str | None) -> tuple[str | None, str]:
    """The schema and the table. A dot parts them, unless the schema is given apart."""
    if schema is None and "." in table:
        schema, table = table.split(".", 1)
    if not table or not (schema is None or (isinstance(schema, str) and schema and schema.isprintable())):
        raise ValueError('the table or its schema has no name; write "events" or "schema.events"')
    return schema, table


class ServerBackend(Backend):
    """A backend that sends values as literals, and whose tables have typed columns."""

    target: Target

    @abstractmethod
    def literals(self, values: list[Any], column: Column) -> list[str]:
        """A column's values as SQL."""

    @abstractmethod
    def lock_definition(self, table: TableDefinition) -> None:
        """Wait until no other forebay writer is altering the table, and keep them out."""

    @abstractmethod
    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        """Make the table, or add and widen its columns."""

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

    def literal_rows(self, block: Block) -> list[tuple[str, ...]]:
        columns = list(map(self.literals, block.values, block.columns))
        return list(zip(*columns, strict=True)) if columns else [()] * block.size

    def for_each_row(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[Any]:
        return self.execute(*self.row_statements(statement, block))

    def row_statements(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[str]:
        names = [column.name for column in block.columns]
        return [statement(dict(zip(names, row, strict=True))) for row in self.literal_rows(block)]

    def extend(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> TableDefinition:
        def plan(table: TableDefinition) -> list[Change]:
            return creating.plan(table, self.target, rows, keys, examples, self.can_hold)

        if not plan(table) and not table.unindexed(self.target.key):
            return table
        self.lock_definition(table)
        try:
            table = self.describe()  # another writer may have been first
            if changes := [self._checked(table, change) for change in plan(table)]:
                if table.has_ledger and not table.columns:
                    self.execute(self.ledger(table).forget())  # what went into a dropped table is gone
                self.alter(table, changes)
                table = self.describe()
            if key := table.unindexed(self.target.key):
                self._index(table, key)
                table = self.describe()
        finally:
            self.unlock_definition(table)
        return table

    def _checked(self, table: TableDefinition, change: Change) -> Change:
        if change.was is None and not self.is_column_name(change.name):
            message = f"this database allows no column named {shown(change.name)}; rename that key"
            raise Refusal(message, code="column")
        altered = self.would_alter(change)
        if altered and self.execute(f"SELECT 1 FROM {table.sql} WHERE {altered} LIMIT 1"):
            return change._replace(kind="text")
        return change

    def _index(self, table: TableDefinition, key: list[str]) -> None:
        names = ", ".join(map(self.dialect.quote, key))
        try:
            with self.translating():
                self.execute(f"ALTER TABLE {table.sql} ADD UNIQUE ({names})")
        except Unavailable:
            raise
        except SinkError as error:
            cause = "its rows repeat that key; remove the repeats" if type(error) is BadItem else error
            message = f"cannot make ({names}) unique in {table.sql}: {cause}"
            raise Broken(message, code=error.code, detail=error.detail) from None
