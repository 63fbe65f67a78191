"""What a batcher and a loader see of a sink that writes a table through a driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from forebay.rows import snapshot
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.creating import MadeColumns
from forebay.sinks.sql.driver.dry_run import PlannedChanges
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.driver.writer import DriverWriter
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.table_sink import TableSink
from forebay.sinks.sql.target import Target
from forebay.values import TableColumn


class DriverSink(TableSink):
    """Writes mappings or records as rows, on connections of its own.

    Args:
        place: The arguments of `from_url` that say where the table is, with the URL as "dest".

    Attributes:
        destination: All the arguments of `from_url` that make the same sink.
    """

    connector_class: Callable[..., Connector]
    """For `Transaction`. It takes a URL, a password and a timeout or, for a file, its path and `create`."""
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
        self._made = MadeColumns()
        super().__init__(name, connector, target, partial(DriverWriter, make_table, self._made))

    # The rest serve a loader such as `forebay pipe`.

    def column_types(self) -> dict[str, TableColumn]:
        """The table's columns. It is empty if the table has yet to be made."""
        return self._run(lambda session: _writer(session).loader_columns())

    def expect_columns(self, examples: Mapping[str, Any]) -> None:
        """If `create=True` makes one of these columns, it gets a type that holds its example too."""
        self._made.examples.update(examples)

    def make_table(self, names: list[str]) -> None:
        """Make the table with these columns and no rows. The first values to arrive choose their types."""
        self._run(lambda session: session.define(partial(_writer(session).make_table, names)))

    def start_dry_run(self) -> Callable[[Sequence[Any], Sequence[Any]], list[str]]:
        planned = PlannedChanges(self._made.examples)
        return lambda rows, keys: self._run(lambda session: _writer(session).planned_ddl(planned, rows, keys))

    def list_widenings(self) -> list[str]:
        return list(self._made.widenings)

    def recorded_streams(self, streams: Iterable[str]) -> set[str] | None:
        """Those of `streams` that have written to the table as it is now, or None without a ledger."""
        names = list(streams)
        return self._run(lambda session: session.recorded(names)) if self.has_ledger else None


def _writer(session: Session) -> DriverWriter:
    assert isinstance(session.writer, DriverWriter)
    return session.writer
