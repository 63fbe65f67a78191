"""One item into several tables, in one transaction with one record in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from forebay.errors import BadItem, SinkError
from forebay.model.callables import is_async, takes_one_argument
from forebay.model.traits import SinkTraits, built_in
from forebay.redaction import full_text
from forebay.rows import deep_copy, flat_copies, shown
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.named import NamedSink, NamedWriter
from forebay.sinks.sql.order import ForeignKey, Part, foreign_keys, parts
from forebay.sinks.sql.sink import AsyncSQLSink
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.table_sink import TableSink
from forebay.sinks.sql.table_writer import TableWriter, lock_batch

Route: TypeAlias = Callable[[Any], Iterable[tuple[str, Any]]]


@built_in
class Tables(NamedSink):
    """Writes each item as rows of several tables of one database: all of them, exactly once, or none.

    The tables end as if each item's rows had been applied one by one.

    Args:
        tables: SQL or ORM sinks, by names of your choice. A parent table comes before those that refer to it.
        route: Gives an item's `(name, row)` pairs. It runs at the write, and again whenever the item is
            resent. If it raises, the item is a dead letter.
        name: What the ledger's records are kept under. Keep it when the tables or `route` change.

    Attributes:
        partition_by: If any table updates, all items are in one partition, and so keep their order.

    Raises:
        ValueError: The sinks are of different databases, or an argument is invalid.
    """

    snapshot = staticmethod(deep_copy)

    def __new__(cls, tables: Any = None, *args: Any, **options: Any) -> Tables:
        sinks = tables.values() if cls is Tables and isinstance(tables, Mapping) else ()
        waits = any(isinstance(sink, AsyncSQLSink) for sink in sinks)
        return super().__new__(AsyncTables if waits else cls)

    def __init__(self, tables: Mapping[str, TableSink], route: Route, *, name: str) -> None:
        _check_tables(tables)
        if not takes_one_argument(route) or is_async(route):
            raise ValueError("route must be a plain function that takes an item and gives (table, row) pairs")
        self._sinks = sinks = list(tables.values())
        # Of SQLite's connectors, only that of a sink with `create=True` makes a missing file.
        lead = max(sinks, key=lambda sink: sink.target.create)
        makers = {table: sink.make_writer for table, sink in tables.items()}
        ledger = any(sink.target.ledger for sink in sinks)
        super().__init__(name, lead.connector, partial(TablesWriter, makers, route), ledger=ledger)
        self.updates = any(sink.updates for sink in sinks)
        self.is_idempotent = all(sink.is_idempotent for sink in sinks)
        self.keeps_newer = all(sink.keeps_newer for sink in sinks)
        self.partition_by = _same_partition if self.updates else None
        self.batch_size = SinkTraits.of(lead).batch_size

    def count_ignored(self) -> int:
        return sum(sink.ignored for sink in self._sinks)


@built_in
class AsyncTables(AsyncSQLSink, Tables):
    """What `Tables` gives for the sinks of an `AsyncEngine`."""


class TablesWriter(NamedWriter):
    """Routes items, and has a `TableWriter` for each table write their rows.

    Args:
        makers: By the names that `route` gives, parents first.
    """

    def __init__(
        self, makers: Mapping[str, Callable[[Any], TableWriter]], route: Route, name: str, backend: Backend
    ) -> None:
        super().__init__(name, backend)
        self._writers = {table: make(backend) for table, make in makers.items()}
        self._route = route
        self._deletes = any(writer.target.delete for writer in self._writers.values())
        self._foreign_keys: list[ForeignKey] | None = None
        """The foreign keys between the tables, once they have been read."""
        # The rest concern the present attempt.
        self._used = self._writers
        """The writers that have rows."""
        self._parts: list[Part] = []
        self._one_item = False
        self._row_by_row = False
        """A lone item was refused, perhaps only because a writer sorted or merged its rows."""

    def prepare(self, items: Sequence[Any], *, stale: bool) -> dict[TableWriter, Sequence[Row]]:
        self._used, self._parts, self._one_item = {}, [], len(items) == 1
        keys = self._read_foreign_keys()
        routed, order = self._routed(items, needs_order=self._deletes or bool(keys))
        self._used = {table: self._writers[table] for table, rows in routed.items() if rows}
        prepared = {}
        for table, writer in self._used.items():
            with self._naming(writer):
                prepared[writer] = writer.prepare(routed[table], stale=stale, one_item=self._one_item)
        whole = Part(False, {writer: range(len(rows)) for writer, rows in prepared.items()})
        self._parts = list(parts(prepared, order, keys)) if order else [whole]
        return prepared

    def write(self, prepared: dict[TableWriter, Sequence[Row]], on_create: Callable[[], None]) -> None:
        if self._deletes or any(key.parent.target.key for key in self._foreign_keys or ()):
            is_cut = len(self._parts) > 1 or self._parts[0].deletes
            lock_batch(self.backend, self.scope(), alone=is_cut)
        # All DDL comes before the first row, since DDL commits in MySQL. Making a table clears none of the
        # ledger's records, which are kept under the sink's name.
        laid_out = {}
        for writer, rows in prepared.items():
            with self._naming(writer):
                laid_out[writer] = writer.lay_out(rows, on_create=lambda: None)
        for deletes, places in self._parts:
            for writer in reversed(laid_out) if deletes else laid_out:
                if writer in places:
                    self._send(writer, deletes, laid_out[writer], places[writer])
        for writer in laid_out:
            writer.confirm()

    def committed(self) -> None:
        self._row_by_row = False
        for writer in self._used.values():
            writer.committed()

    def refresh(self, error: SinkError | None = None) -> bool:
        if not isinstance(error, BadItem):
            self._foreign_keys = None
        changes = [writer.refresh(error) for writer in self._used.values()]
        return any(changes)

    def has_another_way(self, error: SinkError) -> bool:
        if any(writer.has_another_way(error) for writer in self._used.values()):
            return True
        rearranged = any(
            writer.target.key and len(places) > 1
            for part in self._parts
            for writer, places in part.places.items()
        )
        self._row_by_row = (
            self._one_item and rearranged and isinstance(error, BadItem) and not self._row_by_row
        )
        return self._row_by_row

    def _send(self, writer: TableWriter, deletes: bool, rows: Sequence[Row], places: Sequence[int]) -> None:
        chosen = rows if len(places) == len(rows) else [rows[place] for place in places]
        with self._naming(writer):
            for some in [[row] for row in chosen] if self._row_by_row and self._one_item else [chosen]:
                (writer.remove if deletes else writer.put)(some)
            if self._one_item:
                self.backend.flush()  # so that an error, which will be a dead letter's, names its table

    def _read_foreign_keys(self) -> list[ForeignKey]:
        if self._foreign_keys is None:
            writers = self._writers.values()
            with self.backend.translating():
                self._foreign_keys = [key for writer in writers for key in foreign_keys(writer, writers)]
        return self._foreign_keys

    def _routed(
        self, items: Sequence[Any], *, needs_order: bool
    ) -> tuple[dict[str, list[Any]], list[tuple[int, TableWriter]]]:
        """Each table's rows and, if it is needed, the `order` that `parts` takes."""
        routed: dict[str, list[Any]] = {table: [] for table in self._writers}
        order = []
        route, writers = self._route, self._writers
        try:
            # The route gets a copy. If it changed the item, a second attempt would give other rows.
            for place, item in enumerate(flat_copies(items) or map(deep_copy, items)):
                for table, row in route(item):
                    if (rows := routed.get(table)) is None:
                        # The name may come from the item, so it is kept out of the message.
                        message = f"route named an unknown table; choose from {', '.join(map(shown, routed))}"
                        raise BadItem(message, detail=repr(table))
                    rows.append(row)
                    if needs_order:
                        order.append((place, writers[table]))
        except SinkError:
            raise
        except Exception as error:
            message = f"getting (table, row) pairs from route raised {type(error).__name__}"
            raise BadItem(message, detail=full_text(error)) from None
        return routed, order

    @contextmanager
    def _naming(self, writer: TableWriter) -> Iterator[None]:
        """Say which table refused a lone item."""
        try:
            with self.backend.translating():
                yield
        except BadItem as error:
            if self._one_item:
                error.args = (f"in {shown(writer.target.table)}, {error}",)
            raise


def _same_partition(item: Any) -> int:
    return 0


def _check_tables(tables: Mapping[str, TableSink]) -> None:
    if not isinstance(tables, Mapping) or not tables or not all(isinstance(name, str) for name in tables):
        raise ValueError('tables must map names to sinks, as in {"events": Postgres(url, "events")}')
    for table, sink in tables.items():
        if not (isinstance(sink, TableSink) and SinkTraits.of(sink).is_built_in):
            raise ValueError(
                f"the sink for {shown(table)} is a {type(sink).__name__}; give a SQLite, Postgres, MySQL, "
                "SQLAlchemy or DjangoModel sink, with no wrapper or subclass, since it is never called"
            )
    (first, lead), *others = tables.items()
    by_sink_name = {lead.name: first}
    for table, sink in others:
        if (
            type(sink.connector) is not type(lead.connector)
            or sink.connector.identity() != lead.connector.identity()
        ):
            raise ValueError(
                f"the sinks for {shown(first)} and {shown(table)} are of different databases, or log in "
                "differently, so they cannot share a transaction; give them the same URL, engine or alias"
            )
        if (twin := by_sink_name.setdefault(sink.name, table)) != table:
            raise ValueError(
                f"the sinks for {shown(twin)} and {shown(table)} write one table, so its rows would not keep "
                "their order; give one sink for it"
            )
