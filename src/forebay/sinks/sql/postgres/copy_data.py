"""Rows as the data of a COPY, made a piece at a time while the server works on the pieces before."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import chain, islice, repeat
from operator import attrgetter
from types import NoneType
from typing import Any
from uuid import UUID

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Transformer
from psycopg.pq import Format

from forebay.errors import BadItem
from forebay.sinks.sql.backend import Outdated
from forebay.sinks.sql.postgres.values import NEED_OWN_TEXT, Fitted, fitted, text_of
from forebay.sinks.sql.table import Block, Column, Row, row_after_row

try:
    # psycopg's public `write_row` is a Python function around this one, and nearly doubles its cost.
    from psycopg._copy_base import format_row_binary
except ImportError:  # a later psycopg may move it, and the text format needs no help
    format_row_binary = None

_BINARY: dict[str, tuple[type, str]] = {
    **{name: (int, name) for name in ("int2", "int4", "int8")},
    **dict.fromkeys(["text", "varchar", "bpchar", "json", "jsonb"], (str, "text")),
    **{name: (datetime, name) for name in ("timestamp", "timestamptz")},
    "float8": (float, "float8"),
    "bool": (bool, "bool"),
    "bytea": (bytes, "bytea"),
    "date": (date, "date"),
    "uuid": (UUID, "uuid"),
}
"""By a column's type: the Python type that psycopg encodes quickly for it, and the type to encode as."""
_STEP = 1000
"""How many rows are checked, and encoded, at a time."""
_PIECE_BYTES = 2**20
"""The most that is sent at a time. The server hangs up on a message of over 1 GB."""
_BINARY_HEADER, _BINARY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_JSONB_VERSION = "\x01"
_COPY_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}


class CopyEncoder:
    """Checks and encodes the rows that one connection copies into one table.

    The first rows of a batch choose the format, and the rest are checked as the COPY runs. A later row that
    is bad, or does not suit the format, aborts the COPY, which wastes the server's work. So once that has
    happened, all the rows of each batch are checked before any is sent.
    """

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._checks_all_first = False

    def encode(self, rows: Sequence[Row], columns: list[Column]) -> tuple[str, Iterator[Buffer]]:
        """The name of a format, and the rows in it. Binary is faster at both ends, so it is preferred.

        Asking for a piece may raise `BadItem`, or `Outdated` if the rows must be encoded again.
        """
        step = len(rows) if self._checks_all_first else _STEP
        first = _checked(rows[:step], columns)
        is_binary = format_row_binary is not None and all(map(_suits_binary, first))
        parts = chain([first], self._checked_in_copy(rows, step, columns, is_binary))
        data = self._binary(parts, columns) if is_binary else _text(parts)
        pieces = (some[at : at + _PIECE_BYTES] for some in data for at in range(0, len(some), _PIECE_BYTES))
        return "binary" if is_binary else "text", pieces

    def _checked_in_copy(
        self, rows: Sequence[Row], step: int, columns: list[Column], is_binary: bool
    ) -> Iterator[list[Fitted]]:
        """The rows after the first `step`."""
        try:
            for at in range(step, len(rows), step):
                part = _checked(rows[at : at + step], columns)
                if is_binary and not all(map(_suits_binary, part)):
                    raise Outdated
                yield part
        except (BadItem, Outdated):
            self._checks_all_first = True
            raise

    def _binary(self, parts: Iterable[list[Fitted]], columns: list[Column]) -> Iterator[Buffer]:
        dumpers, types = Transformer(self._connection), self._connection.adapters.types
        dumpers.set_dumper_types(
            [types.get_oid(_BINARY[each.type.name][1]) for each in columns], Format.BINARY
        )
        data = bytearray(_BINARY_HEADER)
        for part in parts:
            fields = [
                [text and _JSONB_VERSION + text for text in values] if type_name == "jsonb" else values
                for type_name, values, _ in part
            ]
            rows = zip(*fields, strict=True)
            for _ in range(0, len(fields[0]), _STEP):
                deque(map(format_row_binary, islice(rows, _STEP), repeat(dumpers), repeat(data)), 0)
                yield data
                data = bytearray()
        yield _BINARY_TRAILER


def _checked(rows: Sequence[Row], columns: list[Column]) -> list[Fitted]:
    return list(map(fitted, Block.of(rows, columns).values, columns))


def _suits_binary(column: Fitted) -> bool:
    type_name, values, types = column
    if type_name not in _BINARY or not types <= {_BINARY[type_name][0], NoneType}:
        return False
    # Only the server can place a naive time.
    return type_name != "timestamptz" or all(map(attrgetter("tzinfo"), filter(None, values)))


def _text(parts: Iterable[list[Fitted]]) -> Iterator[Buffer]:
    for part in parts:
        line = "\t".join(["%s"] * len(part)) + "\n"
        for first in range(0, len(part[0].values), _STEP):
            fields = [_copy_fields(values[first : first + _STEP], types) for _, values, types in part]
            yield (line * len(fields[0]) % tuple(row_after_row(fields))).encode()


def _copy_fields(values: list[Any], types: set[type]) -> list[Any]:
    """Things whose `str` is right in COPY's text format."""
    if not types.isdisjoint(NEED_OWN_TEXT):
        values, types = [value if value is None else text_of(value) for value in values], types | {str}
    if str in types:
        text = "".join(values if len(types) == 1 else [value for value in values if type(value) is str])
        for special, escape in _COPY_ESCAPES.items():
            if special in text:
                values = [v.replace(special, escape) if type(v) is str else v for v in values]
    return [r"\N" if value is None else value for value in values] if NoneType in types else values
