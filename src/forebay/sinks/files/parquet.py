"""Parquet objects that share one schema.

The schema is the user's, or else that of an object already in the folder, or else is inferred from the first
batch. No file but the objects records it. Two writers may find the folder empty and infer different schemas,
so each looks again after its first write. At least one then sees the other's object; it removes its own, and
takes the other's schema at the next attempt.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from forebay.errors import Broken, Refusal, Unavailable
from forebay.sinks.connections import driver
from forebay.sinks.files.columns import Row, infer_schema, to_table
from forebay.sinks.files.paths import Paths
from forebay.sinks.files.store import Store


class ParquetWriter:
    """Owns the schema of one sink's objects. Threads may race to set it, as processes may."""

    def __init__(self, paths: Paths, schema: Any) -> None:
        pyarrow = driver("pyarrow", "files")
        if schema is not None:
            if not isinstance(schema, pyarrow.Schema) or not schema.names:
                raise ValueError("schema must be a pyarrow.Schema with at least one column")
            try:
                _encode(schema.empty_table())
            except pyarrow.ArrowException as error:
                raise ValueError(f"schema has a type that Parquet lacks: {error}") from None
        self._paths = paths
        self._schema = schema

    def write(self, store: Store, path: str, rows: list[Row]) -> list[Refusal | None]:
        """Write the rows that fit as one object, and give the reason for each that does not."""
        if self._schema is None:
            self._schema = next(self._other_schemas(store, path), self._schema)
        schema = self._schema
        inferred = schema is None
        if inferred:
            # As it will be read back, so that it can be compared with those of other objects.
            schema = _read_schema(io.BytesIO(_encode(infer_schema(rows).empty_table())))
        table, refusals = to_table(rows, schema)
        if not table.num_rows:
            return refusals
        store.put(path, _encode(table))
        if inferred:
            if not all(map(schema.equals, self._other_schemas(store, path))):
                store.fs.rm_file(path)
                raise Unavailable("another writer chose a different Parquet schema at the same time")
            self._schema = schema
        return refusals

    def _other_schemas(self, store: Store, own_path: str) -> Iterator[Any]:
        for path in store.find(*self._paths.pattern()):
            if path != own_path:
                with suppress(FileNotFoundError), store.fs.open(path, "rb", block_size=2**16) as file:
                    yield _read_schema(file)


def _read_schema(file: Any) -> Any:
    try:
        return driver("pyarrow.parquet", "files").read_schema(file).remove_metadata()
    except ValueError:
        raise Broken("a .parquet file in the folder is not Parquet; remove it, or pass schema=") from None


def _encode(table: Any) -> bytes:
    buffer = io.BytesIO()
    driver("pyarrow.parquet", "files").write_table(table, buffer, compression="zstd")
    return buffer.getvalue()
