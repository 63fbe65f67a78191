"""The SQL of an upsert, as far as the databases spell it alike. `upserts` gives the rule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forebay.sinks.sql.dialects import Dialect
from forebay.sinks.sql.table import TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import Operators, Update, update_for


def total(stored: str, given: str) -> str:
    return f"COALESCE({stored} + {given}, {stored}, {given})"


def not_older(stored: str, given: str) -> str:
    return f"({stored} IS NULL OR {given} >= {stored})"


@dataclass(frozen=True)
class Statements:
    """Builds SQL for one table. Where a method takes `given`, that is each column's new value, as SQL."""

    dialect: Dialect
    table: TableDefinition
    target: Target
    operators: Operators

    def names(self, columns: Sequence[str]) -> str:
        return ", ".join(map(self.dialect.quote, columns))

    def assignments(self, given: Mapping[str, str]) -> str:
        """What follows SET, where the statement can have no WHERE. It is empty if nothing is to be set."""
        update = self._update(given)
        values = update.values
        if self.target.newer:
            # In MySQL each assignment sees those before it, so the column that `newer` compares comes last.
            values = {
                name: f"CASE WHEN {update.condition} THEN {values[name]} ELSE {self._stored(name)} END"
                for name in sorted(values, key=self.target.newer.__eq__)
            }
        return self._set(update.sums | values)

    def on_conflict(self, columns: Sequence[str]) -> str:
        """The end of an INSERT, for PostgreSQL and SQLite. It passes over conflicts, but not bad values."""
        if self.target.on_conflict == "error":
            return ""
        on = f" ON CONFLICT ({self.names(self.target.key)})" if self.target.key else " ON CONFLICT"
        if not self.target.updates or set(columns) <= set(self.target.key):
            return f"{on} DO NOTHING"
        given = {name: f"excluded.{self.dialect.quote(name)}" for name in columns}
        return f"{on} DO UPDATE {self._set_where(given)}"

    def update(self, given: Mapping[str, str]) -> str:
        """Updates the row that has the key, which must not be all that is given."""
        return f"UPDATE {self.table.sql} {self._set_where(given, self._same_key(given))}"

    def delete(self, given: Mapping[str, str]) -> str:
        condition = f" AND {self._update(given).condition}" if self.target.newer else ""
        return f"DELETE FROM {self.table.sql} WHERE {self._same_key(given)}{condition}"

    def exists(self, given: Mapping[str, str]) -> str:
        """A query that gives one row, which says whether the table has the key."""
        return f"SELECT EXISTS (SELECT 1 FROM {self.table.sql} WHERE {self._same_key(given)})"

    def _set_where(self, given: Mapping[str, str], *conditions: str) -> str:
        update = self._update(given)
        if self.target.newer and not update.sums:  # an older row then touches nothing, and fires no trigger
            assignments, conditions = self._set(update.values), (*conditions, update.condition)
        else:
            assignments = self.assignments(given)
        return f"SET {assignments}" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")

    def _update(self, given: Mapping[str, str]) -> Update:
        return update_for({name: self._stored(name) for name in given}, given, self.target, self.operators)

    def _set(self, values: Mapping[str, str]) -> str:
        return ", ".join(f"{self.dialect.quote(name)} = {value}" for name, value in values.items())

    def _same_key(self, given: Mapping[str, str]) -> str:
        return " AND ".join(
            self.dialect.quote(name) + (" IS NULL" if given[name] == "NULL" else f" = {given[name]}")
            for name in self.target.key
        )

    def _stored(self, name: str) -> str:
        return f"{self.table.sql}.{self.dialect.quote(name)}"
