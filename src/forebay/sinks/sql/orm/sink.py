"""What a batcher sees of a sink that writes through an ORM."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from forebay.model.spelling import spell
from forebay.rows import shown
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.orm.columns import ModelColumns
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.table_sink import TableSink
from forebay.sinks.sql.table_writer import IgnoredRows, TableWriter
from forebay.sinks.sql.target import Target


class OrmSink(TableSink):
    """A sink for the table that a model's `columns` describe."""

    def __init__(
        self,
        name: str,
        connector: Connector,
        columns: ModelColumns,
        target: Target,
        make_writer: Callable[[Target, IgnoredRows, Any], TableWriter],
    ) -> None:
        super().__init__(name, connector, _with_names(target, columns), make_writer)
        self._columns = columns

    def snapshot(self, item: Any) -> Row:
        """The item as a dict. Defaults such as the current time are filled in now, and not at the write."""
        return self._columns.read(item, self.target.delete)


def _with_names(target: Target, columns: ModelColumns) -> Target:
    """`target` with each column spelt as it is in a row.

    Raises:
        ValueError: An option names no column, or the key is not unique.
    """
    names = columns.names

    def spelt(option: str, name: str) -> str:
        if name not in names:
            raise ValueError(
                f"{spell(option + '=')} names {shown(name)}; choose from {', '.join(sorted(names))}"
            )
        return names[name]

    key = tuple(spelt("key", name) for name in target.key)
    if key and set(key) not in map(set, columns.unique_keys):
        raise ValueError(
            f"{shown(target.table)} declares no unique constraint on {spell(f'key={key}')}, "
            "so rows would never conflict on it; add one"
        )
    add = tuple(spelt("add", name) for name in target.add)
    newer, delete = target.newer and spelt("newer", target.newer), target.delete
    return replace(target, key=key, add=add, newer=newer, delete=delete and names.get(delete, delete))
