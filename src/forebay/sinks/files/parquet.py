"""Parquet objects, and the schema that they are written with.

The schema is the user's, or else it grows: it starts as that of the latest objects in the folder, and gains
or widens a column when a batch needs that. No file but the objects records it. Two writers may give one new
key different types at the same time, so each looks again after writing a new column. At least one then sees
the other's object. It removes its own, and takes the other's type at the next attempt.
"""

from __future__ import annotations

import io
import logging
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from forebay.errors import Broken, Refusal, Unavailable
from forebay.rows import shown
from forebay.sinks.connections import driver
from forebay.sinks.files.columns import Row, arrow, describe, to_table
from forebay.sinks.files.paths import ObjectPaths
from forebay.sinks.files.schemas import MOST_COLUMNS, grown, widening_kind
from forebay.sinks.files.store import Store
from forebay.values import ColumnType, Kind, TableColumn

log = logging.getLogger("forebay")

_MOST_OBJECTS_READ = 32
_NESTED = ColumnType("json", reads_json=True)


class ParquetWriter:
    """Owns the schema of one sink's objects. Threads may race to change it, as processes may.

    Attributes:
        examples: A value that each new column must hold, besides those of its first batch.
        widenings: A sentence for each column that has been widened.
    """

    def __init__(self, paths: ObjectPaths, schema: Any, types: Mapping[str, Kind]) -> None:
        pyarrow = arrow()
        if schema is not None:
            if not isinstance(schema, pyarrow.Schema) or not schema.names:
                raise ValueError("schema must be a pyarrow.Schema with at least one column")
            try:
                _encode(schema.empty_table())
            except pyarrow.ArrowException as error:
                raise ValueError(f"schema has a type that Parquet lacks: {error}") from None
        self._paths, self._types = paths, types
        self._is_fixed = schema is not None
        self._schema = schema if self._is_fixed else pyarrow.schema([])
        self.examples: dict[str, Any] = {}
        self.widenings: list[str] = []

    def column_types(self, store: Store) -> dict[str, TableColumn]:
        if not self._is_fixed:
            self._learn_columns(store, None)
        columns = {}
        for field in self._schema:
            kind = None if self._is_fixed else widening_kind(field)
            described = ColumnType(kind) if kind else describe(field) or _NESTED
            columns[field.name] = TableColumn(described, field.nullable, made=kind is not None)
        return columns

    def write(self, store: Store, path: str, rows: list[Row]) -> list[Refusal | None]:
        """Write the rows that fit as one object, and give the reason for each that does not."""
        schema = before = self._schema
        remedy = "pass a schema= that has it"
        if not self._is_fixed:
            schema = grown(before, rows, self._types, self.examples)
            if schema.names != before.names or not schema.names:
                self._learn_columns(store, path)
            if not self._schema.equals(before):
                schema = grown(before := self._schema, rows, self._types, self.examples)
            remedy = f"it has its limit of {MOST_COLUMNS:,} columns"
        # An object needs some column, even if no key has had a value yet.
        written = schema if schema.names else arrow().schema([(next(iter(rows[0])), arrow().null())])
        table, refusals = to_table(rows, written, remedy)
        if not table.num_rows:
            return refusals
        if table.num_rows < len(rows) and not schema.equals(before):
            # A row that is refused must leave no mark on the schema.
            kept = [row for row, refusal in zip(rows, refusals, strict=True) if not refusal]
            outcomes = iter(self.write(store, path, kept))
            return [refusal or next(outcomes) for refusal in refusals]
        store.put(path, _encode(table))
        if not schema.equals(before):
            self._adopt(store, path, before, schema)
        return refusals

    def _adopt(self, store: Store, path: str, before: Any, schema: Any) -> None:
        """The object at `path` has been written with `schema`, which grew from `before`."""
        schema = _read_schema(io.BytesIO(_encode(schema.empty_table())))  # as other writers will read it
        self._check_new_columns(store, path, list(schema)[len(before) :])
        for old, new in zip(before, schema, strict=False):
            if old.type != new.type:
                self._note_widening(old, new)
        self._schema = schema

    def _note_widening(self, old: Any, new: Any) -> None:
        message = f"widened column {shown(old.name)}"
        if was := widening_kind(old):  # the type of a struct would show its keys, which may be data
            message += f" from {was} to {widening_kind(new) or 'text'}"
        if message not in self.widenings:
            self.widenings.append(message)
            log.warning("%s; the earlier Parquet objects keep its earlier type", message)

    def _learn_columns(self, store: Store, own_path: str | None) -> None:
        fields = {field.name: field for field in self._schema}
        for field in self._other_fields(store, own_path):
            fields.setdefault(field.name, field)
        self._schema = arrow().schema(fields.values())

    def _check_new_columns(self, store: Store, path: str, new: list[Any]) -> None:
        types = {field.name: field.type for field in new}
        if types and any(types.get(f.name, f.type) != f.type for f in self._other_fields(store, path)):
            store.fs.rm_file(path)
            raise Unavailable("another writer gave a new Parquet column a different type at the same time")

    def _other_fields(self, store: Store, own_path: str | None) -> Iterator[Any]:
        """The columns of the latest objects, latest first. A writer's latest object has all its columns."""
        writers = set()
        for path in store.find(*self._paths.pattern()):
            writer = posixpath.dirname(path), posixpath.basename(path).partition("-")[0]
            if path != own_path and writer not in writers:
                writers.add(writer)
                with suppress(FileNotFoundError), store.fs.open(path, "rb", block_size=2**16) as file:
                    yield from (field for field in _read_schema(file) if field.type != arrow().null())
                if len(writers) == _MOST_OBJECTS_READ:
                    return


def _read_schema(file: Any) -> Any:
    try:
        return driver("pyarrow.parquet", "files").read_schema(file).remove_metadata()
    except ValueError:
        raise Broken("a .parquet file in the folder is not Parquet; remove it, or pass schema=") from None


def _encode(table: Any) -> bytes:
    buffer = io.BytesIO()
    driver("pyarrow.parquet", "files").write_table(table, buffer, compression="zstd")
    return buffer.getvalue()
