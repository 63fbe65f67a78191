"""What a batcher and a loader see of a sink that writes a table through a driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from forebay.rows import snapshot
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.driver.writer import DriverWriter
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.table import Column
from forebay.sinks.sql.table_sink import TableSink
from forebay.sinks.sql.target import Target

_LOADER_KINDS = {
    **{kind: kind for kind in ("integer", "decimal", "float", "boolean", "date", "timestamp", "text", "any")},
    "json": "json",
    "timestamptz": "timestamp",
}


class DriverSink(TableSink):
    """Writes mappings or records as rows, on connections of its own.

    Args:
        place: The arguments of `from_url` that say where the table is, with the URL as "dest".

    Attributes:
        destination: All the arguments of `from_url` that make the same sink.
    """

    snapshot = staticmethod(snapshot)
    batch_size = 5_000
    """The default for a batcher. A transaction has a fixed cost, which is small beside this many rows."""

    def __init__(
        self,
        name: str,
        place: dict[str, Any],
        connector: Connector,
        target: Target,
        make_table: Callable[[Target, Any], DriverTable],
    ) -> None:
        self.destination = target.changed_options() | {"create": target.create} | place
        self.makes_columns = target.create
        self._examples: dict[str, Any] = {}
        super().__init__(name, connector, target, partial(DriverWriter, make_table, self._examples))

    # These three serve a loader such as `forebay pipe`.

    def column_types(self) -> dict[str, tuple[str, bool]]:
        """Each column's kind and whether it takes NULL. It is empty if the table has yet to be made."""
        columns = self._run(_present_columns)
        return {
            name: (_LOADER_KINDS.get(each.kind, "other"), each.nullable) for name, each in columns.items()
        }

    def expect_columns(self, examples: Mapping[str, Any]) -> None:
        """If `create=True` makes one of these columns, it gets a type that holds its example too."""
        self._examples.update(examples)

    def recorded_streams(self, streams: Iterable[str]) -> set[str] | None:
        """Those of `streams` that have written to the table as it is now, or None without a ledger."""
        names = list(streams)
        return self._run(lambda session: session.recorded(names)) if self.has_ledger else None


def _present_columns(session: Session) -> dict[str, Column]:
    assert isinstance(session.writer, DriverWriter)
    session.writer.refresh()
    return session.writer.definition().columns
