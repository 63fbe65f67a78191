"""Works out the DDL that rows would need, and runs none of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.table import Column, Row, TableDefinition
from forebay.values import ColumnType


class PlannedChanges:
    """Owns the changes that the rows so far need. A column that is made and then widened is one change."""

    def __init__(self, examples: Mapping[str, Any]) -> None:
        self._examples = examples
        self._changes: dict[str, Change] = {}

    def add(
        self, table: DriverTable, real: TableDefinition, rows: Sequence[Row], keys: Sequence[Any]
    ) -> list[str]:
        """The statements that would turn the `real` table into one that also holds `rows`."""
        planned = {
            name: Column(name, ColumnType("any"), made_as="" if change.declared else change.kind)
            for name, change in self._changes.items()
        }
        changes = dict(self._changes)
        for change in table.plan(replace(real, columns=real.columns | planned), rows, keys, self._examples):
            was = real.columns[change.name].made_as if change.name in real.columns else None
            changes[change.name] = change._replace(was=was)
        ddl = table.planned_ddl(real, list(changes.values()))
        self._changes = changes  # only now, since rows that are refused change nothing
        return ddl
