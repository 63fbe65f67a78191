"""Choosing the statements that put rows into a table, for a database that applies the upsert rule itself.

Most upserts are one INSERT that updates on a conflict. But a database treats such a row as a new one before
it looks for the conflict. So it refuses a partial row that leaves out a required column, or a negative
amount to add to a column that must stay positive, though the update would be valid. It also uses up a row
number. Rows like those are looked up, and get an UPDATE each if their keys exist. Either way, rows are
written in the order in which they are given.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from forebay.errors import BadItem, Broken, Refusal, SinkError
from forebay.rows import as_mapping
from forebay.sinks.sql import upserts
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.creating import MadeColumns, refuse_codes
from forebay.sinks.sql.driver.dry_run import PlannedChanges
from forebay.sinks.sql.driver.statements import Statements
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.layout import lay_out, resolve
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition, keys_of
from forebay.sinks.sql.table_writer import IgnoredRows, TableWriter
from forebay.sinks.sql.target import OnConflict, Target
from forebay.sinks.sql.writer import Scope
from forebay.values import DEFAULT, SPELT_MANY_WAYS, TableColumn, fit

_CODES_FROM_FOREBAY = ("value", "column", "row")
_SMALL_INTEGERS = ("tinyint", "smallint", "mediumint", "int2")


class DriverWriter(TableWriter):
    """Remembers the table's definition between transactions.

    Args:
        make_table: Takes the target and the backend.
    """

    def __init__(
        self,
        make_table: Callable[[Target, Any], DriverTable],
        made: MadeColumns,
        target: Target,
        ignored: IgnoredRows,
        backend: Backend,
    ) -> None:
        super().__init__(target, ignored, backend)
        self._table = make_table(target, backend)
        self._made = made
        self._remembered: TableDefinition | None = None
        # `_keys`, `_columns` and `_sql` are set anew in each transaction.
        self._keys: Sequence[Any] = ()
        self._columns: list[Column] = []
        self._sql: Statements
        self._upserting_one_item = False
        """A lone item's rows are being upserted, or have just been refused."""
        self._trying_update = False
        """The refused rows are being tried again, as UPDATEs."""
        self._looks_up_all = False
        """True once a row that was refused as an upsert has succeeded as an UPDATE.

        From then on every row is looked up first.
        """

    def definition(self) -> TableDefinition:
        """Raises `Broken` if the table does not suit the sink's options."""
        if self._remembered is None:
            with self.backend.translating():
                table = self._table.describe()
            resolve(self._options, table, typed=self.backend.is_server)
            self._remembered = table
            self._made.note(table)
        return self._remembered

    def loader_columns(self) -> dict[str, TableColumn]:
        self.refresh()
        with self.backend.translating():
            return self._table.loader_columns(self.definition())

    def make_table(self, names: list[str], on_create: Callable[[], None]) -> None:
        """Make a column for each name, as a row of NULLs would."""
        self._table.extend(self.definition(), [], self._stored(names), self._made.examples, on_create)

    def planned_ddl(self, planned: PlannedChanges, rows: Sequence[Row], keys: Sequence[Any]) -> list[str]:
        table = self.definition()
        with self.backend.translating():
            return planned.add(self._table, table, rows, self._stored(keys)) if self._options.create else []

    def _stored(self, keys: Sequence[Any]) -> list[Any]:
        """All but the key that marks a delete."""
        flag = self.target.delete
        return [key for key in keys if not (flag and str(key).lower() == flag.lower())]

    def scope(self) -> Scope:
        table = self.definition()
        return Scope(table.schema, table.name, exists=bool(table.columns))

    def refresh(self, error: SinkError | None = None) -> bool:
        before = self._remembered
        if before is not None and isinstance(error, BadItem) and not self._was_altered(before):
            return False
        self._remembered = None
        return self.definition() != before

    def has_another_way(self, error: SinkError) -> bool:
        """The database may take the same rows as UPDATEs."""
        if not self._upserting_one_item:
            return False
        refused = isinstance(error, Refusal) and error.code not in _CODES_FROM_FOREBAY
        self._trying_update = refused and not (self._trying_update or self._looks_up_all)
        self._upserting_one_item = False
        return self._trying_update

    def committed(self) -> None:
        super().committed()
        if self._sql.table is not self._remembered:
            self._remembered = self._sql.table
            self._made.note(self._remembered)

    def fills(self, name: str, *, missing: bool) -> bool:
        if (column := self.definition().find(name)) is None:
            return False
        # With `create`, the database would refuse the row only after the DDL has run.
        refuses = not (column.nullable or self.target.create)
        return refuses or column.numbered or column.generated or (missing and column.has_default)

    def key_columns(self) -> set[str]:
        return {column.name for column in map(self.definition().find, self.target.key) if column}

    def merges(self) -> bool:
        return self._sql.table.merges

    def as_dicts(self, items: Sequence[Any]) -> Sequence[Row]:
        return items if set(map(type, items)) == {dict} else list(map(as_mapping, items))

    def rows_of(self, items: Sequence[Any]) -> Sequence[Row]:
        self._upserting_one_item = False
        rows = self.as_dicts(items)
        self._keys = keys_of(rows)
        return rows

    def values_of(self, rows: Sequence[Row], name: str) -> list[Any]:
        table = self.definition()
        values: Any = repeat(DEFAULT, len(rows))
        for key in self._keys:
            if (
                isinstance(key, str)
                and table.fold(key) == table.fold(name)
                and table.find(key) == table.find(name)
            ):
                values = map(dict.get, rows, repeat(key), values)
        return list(values)

    def lay_out(self, rows: Sequence[Row], on_create: Callable[[], None]) -> Sequence[Row]:
        table = self.definition()
        if self._options.create:
            table = self._table.extend(table, rows, self._keys, self._made.examples, on_create)
        else:
            refuse_codes(table, rows, self._keys)
        target = self.target = resolve(self._options, table, typed=self.backend.is_server)
        self._sql = Statements(self.backend.dialect, table, target, self._table.operators(table, target))
        rows, self._columns = lay_out(rows, self._keys, table, target)
        if self.backend.is_server and target.on_conflict != "error":
            for name in target.key:
                rows = _spelt_alike(rows, table.columns[name])
        return rows

    def exist(self, rows: Sequence[Row]) -> list[bool]:
        sql = self._sql
        columns = [
            sql.table.columns[name]._replace(has_default=False, nullable=True) for name in sql.target.key
        ]
        return [bool(found) for (found,) in self._table.for_each_row(sql.exists, Block.of(rows, columns))]

    def insert(self, rows: Sequence[Row], on_conflict: OnConflict) -> int:
        sql = replace(self._sql, target=replace(self.target, on_conflict=on_conflict))
        return self._table.insert_rows(sql, rows, self._columns)

    def upsert(self, rows: Sequence[Row]) -> None:
        self._upserting_one_item = self.one_item
        sql, columns = self._sql, self._sql.table.columns
        needed = {name for name, column in columns.items() if column.required or _has_few_row_numbers(column)}
        looks_up_all = self._looks_up_all or self._trying_update
        needs_lookup = [looks_up_all or not row.keys() >= needed for row in rows]
        updates = self._which_are_updates(rows, needs_lookup) if any(needs_lookup) else needs_lookup
        for is_update, part in groupby(zip(updates, rows, strict=True), itemgetter(0)):
            repeats = is_update or self._table.upserts_repeats
            for run in upserts.statements([row for _, row in part], sql.target, repeats=repeats):
                block = Block.of(run, map(columns.__getitem__, run[0]))
                if not is_update:
                    self._table.insert(sql, block)
                elif len(block.columns) > len(sql.target.key):
                    self._table.change_each(sql.update, block)
        if self.one_item:
            self.backend.flush()  # so that a refusal is known to be the upsert's
            self._looks_up_all |= self._trying_update
            self._upserting_one_item = self._trying_update = False

    def delete(self, rows: Sequence[Row]) -> None:
        names = filter(None, [*self.target.key, self.target.newer])
        block = Block.of(rows, [self._sql.table.columns[name] for name in names])
        self._table.change_each(self._sql.delete, block)

    def confirm(self) -> None:
        if self.target.updates:
            # Upserts can be slow. If COMMIT shared their message, a timeout would leave the outcome unknown.
            self.backend.flush()
        self._table.check_version(self._sql.table)

    def _was_altered(self, table: TableDefinition) -> bool:
        if not table.columns:
            return True  # another writer may have made the table
        try:
            with self.backend.translating():
                return self._table.version() != table.version
        except Broken:
            return True

    def _which_are_updates(self, rows: Sequence[Row], needs_lookup: Sequence[bool]) -> list[bool]:
        """For each row: whether it `needs_lookup`, and its key is in the table or in an earlier row."""
        names = self.target.key
        firsts: dict[str, int] = {}
        updates, unknown = [False] * len(rows), []
        for place, row in enumerate(rows):
            key = [row.get(name) for name in names]
            if any(value is None for value in key) and not (self.nulls_conflict and row.keys() >= set(names)):
                continue
            if firsts.setdefault(repr(key), place) < place:
                updates[place] = needs_lookup[place]
            elif needs_lookup[place]:
                unknown.append(place)
        for place, exists in zip(unknown, self.exist([rows[place] for place in unknown]), strict=True):
            updates[place] = exists
        return updates


def _spelt_alike(rows: Sequence[Row], column: Column) -> Sequence[Row]:
    """The rows with a key's values as the column takes them, so that sorting keeps their repeats in order."""
    if column.kind not in SPELT_MANY_WAYS:
        return rows
    name, given = column.name, list(map(dict.get, rows, repeat(column.name)))
    if (fitted := fit(given, column.type, name)) is given:
        return rows
    return [row | {name: value} if name in row else row for row, value in zip(rows, fitted, strict=True)]


def _has_few_row_numbers(column: Column) -> bool:
    """Whether the column numbers rows, and has so few numbers that upserts must not waste them."""
    return column.numbered and column.type.name in _SMALL_INTEGERS
