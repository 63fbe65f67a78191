"""What `pipe` asks its destination about the table, before and while it reads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from forebay import Broken, Unavailable
from forebay.errors import SinkError
from forebay.model.traits import SinkTraits
from forebay.sources.files.bookmarks import Bookmark
from forebay.sources.files.cells.columns import ColumnTypes
from forebay.sources.files.records import Stopped
from forebay.waiting.stuck import Outage


class TableInquiry:
    """Calls the methods that only some sinks have, on the reader's thread, and waits out an outage.

    Args:
        max_outage: How long to wait, in seconds.
    """

    def __init__(self, sink: SinkTraits, stop: threading.Event, max_outage: float) -> None:
        self._sink, self._stop, self._max_outage = sink, stop, max_outage
        self.untyped_columns, self.makes_columns = sink.untyped_columns, sink.makes_columns
        self.has_typed_columns = sink.column_types is not None and not sink.untyped_columns
        self.is_function = "://" not in (sink.destination or {}).get("dest", "") and not sink.column_types

    def column_types(self) -> ColumnTypes:
        return self._ask(self._sink.column_types) or {}

    def expect_columns(self, examples: dict[str, object]) -> None:
        self._ask(self._sink.expect_columns, examples)

    def make_table(self, names: list[str]) -> None:
        self._ask(self._sink.make_table, names)

    def keeps_every_digit(self) -> bool:
        """Whether to send a `Decimal` for a number such as 0.10000000000000001, which a float would shorten.

        A function expects floats, and a SQLite column with no type would keep the `Decimal` as text.
        """
        if not self.untyped_columns:
            return not self.is_function
        try:
            columns = self.column_types().values()
        except Broken:
            return False  # the first write will report this error
        return bool(columns) and not any(column.made for column in columns)

    def has_lost(self, marks: Sequence[Bookmark]) -> bool:
        """Whether the rows that earlier runs wrote are gone, along with their table or their ledger."""
        written = [mark for mark in marks if mark.written]
        if written and self._sink.recorded_streams and self._ask(self._sink.column_types) == {}:
            return True
        recorded = [mark.stream for mark in written if mark.in_ledger]
        return bool(recorded) and self._ask(self._sink.recorded_streams, recorded) == set()

    def _ask(self, method: Callable[..., object] | None, *arguments: object) -> Any:
        if method is None:
            return None
        try:
            return Outage(self._max_outage).call(partial(method, *arguments), self._stop)
        except Unavailable as error:
            if self._stop.is_set():
                raise Stopped from None
            raise SinkError(
                f"the destination has been down for {self._max_outage:g} s (check it, or wait longer "
                f"with --max-outage): {error}",
                detail=error.detail,
            ) from None
