"""What every sink for one SQL table has, whether it writes through a driver or through an ORM."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.keys import partition_of
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.table_writer import IgnoredRows, TableWriter
from forebay.sinks.sql.target import Target


class TableSink(SQLSink):
    """A sink whose writer is a `TableWriter`.

    Args:
        make_writer: Takes the target, the count of ignored rows, and a backend.

    Attributes:
        partition_by: For a sink that updates, a row's key, so that the last row put wins at any concurrency.
    """

    make_writer: Callable[[Any], TableWriter]

    def __init__(
        self,
        name: str,
        connector: Connector,
        target: Target,
        make_writer: Callable[[Target, IgnoredRows, Any], TableWriter],
    ) -> None:
        self.target = target
        self.updates = target.updates
        self.is_idempotent = target.updates and not target.add
        self.keeps_newer = target.newer is not None and not target.delete  # a deleted row can return
        self.partition_by = partial(partition_of, target.key) if target.updates else None
        self._ignored = IgnoredRows()
        super().__init__(name, connector, partial(make_writer, target, self._ignored), ledger=target.ledger)

    @property
    def ignored(self) -> int:
        """The number of rows that `on_conflict="ignore"` has skipped. A batcher counts them as written."""
        return self._ignored.total()

    def count_ignored(self) -> int:
        return self.ignored
