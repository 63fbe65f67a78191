"""The parts of an upsert that the databases spell alike. `upserts` gives the rule that they carry out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forebay.sinks.sql.dialects import Dialect
from forebay.sinks.sql.table import TableDefinition
from forebay.sinks.sql.target import Target


@dataclass(frozen=True)
class Statements:
    """Builds SQL for one table. Where a method takes `given`, that is each column's new value, as SQL.

    Attributes:
        total: The sum of the `stored` and the `given` value of an `add` column.
        not_older: Whether the `given` value of the `newer` column may replace the `stored` one.
    """

    dialect: Dialect
    table: TableDefinition
    target: Target
    total: str = "COALESCE({stored} + {given}, {stored}, {given})"
    not_older: str = "({stored} IS NULL OR {given} >= {stored})"

    def names(self, columns: Sequence[str]) -> str:
        return ", ".join(map(self.dialect.quote, columns))

    def changes(self, given: Mapping[str, str]) -> dict[str, str]:
        """What an update sets each column to, by the column's quoted name."""
        return {
            self.dialect.quote(name): self._on(self.total, name, value) if name in self.target.add else value
            for name, value in given.items()
            if name not in self.target.key
        }

    def condition(self, given: Mapping[str, str]) -> str | None:
        """What must hold for an update to apply, if anything."""
        newer = self.target.newer
        return self._on(self.not_older, newer, given[newer]) if newer else None

    def on_conflict(self, columns: Sequence[str]) -> str:
        """The end of an INSERT, for PostgreSQL and SQLite. It passes over conflicts, but not bad values."""
        if self.target.on_conflict == "error":
            return ""
        on = f" ON CONFLICT ({self.names(self.target.key)})" if self.target.key else " ON CONFLICT"
        given = {name: f"excluded.{self.dialect.quote(name)}" for name in columns}
        if not self.target.updates or not (changes := self.changes(given)):
            return f"{on} DO NOTHING"
        condition = self.condition(given)
        return f"{on} DO UPDATE SET {assignments(changes)}" + (f" WHERE {condition}" if condition else "")

    def update(self, given: Mapping[str, str]) -> str:
        """Updates the row that has the key, which must not be all that is given."""
        where = " AND ".join(filter(None, [self._same_key(given), self.condition(given)]))
        return f"UPDATE {self.table.sql} SET {assignments(self.changes(given))} WHERE {where}"

    def exists(self, given: Mapping[str, str]) -> str:
        """A query that gives one row, which says whether the table has the key."""
        return f"SELECT EXISTS (SELECT 1 FROM {self.table.sql} WHERE {self._same_key(given)})"

    def _same_key(self, given: Mapping[str, str]) -> str:
        return " AND ".join(f"{self.dialect.quote(name)} = {given[name]}" for name in self.target.key)

    def _on(self, template: str, name: str, given: str) -> str:
        return template.format(stored=f"{self.table.sql}.{self.dialect.quote(name)}", given=given)


def assignments(changes: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in changes.items())
