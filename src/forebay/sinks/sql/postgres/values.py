"""Values as PostgreSQL reads them: in COPY's binary or text format, or as literals for an INSERT."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from datetime import date, datetime, timedelta
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import PyFormat, Transformer
from psycopg.copy import Copy, FileWriter

from forebay.errors import Refusal
from forebay.sinks.sql.dialects import postgres_literal
from forebay.sinks.sql.table import Block, Column, row_after_row
from forebay.values import DEFAULT, Default, duration_text, fit_with_types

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
_IN_ARRAYS = {*_BINARY, "numeric", "float4", "time", "interval"}
_TEXT_ROWS = 500
"""The rows in one piece of a COPY in text."""
_JSONB_VERSION = "\x01"
_COPY_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
_SPELT_APART = {bytes, timedelta, list}
"""The fitted types whose `str` is not what PostgreSQL reads."""


class _Fitted(NamedTuple):
    """A column's values, their Python types, and the server's name for the column's type."""

    type_name: str
    values: list[Any]
    types: set[type]


def copy_data(block: Block, connection: psycopg.Connection[Any]) -> tuple[str, Iterator[Buffer]]:
    """The name of a format of COPY, and the rows in it. Each piece is encoded only when it is asked for.

    All the values are checked first. Binary is faster at both ends, so it is used if every value suits it.
    """
    columns = list(map(_fitted, block.values, block.columns))
    if all(_suits_binary(*column) for column in columns):
        return "binary", _binary(columns, connection)
    return "text", _copy_text(columns, block.size)


def literals(values: list[Any], column: Column) -> list[str]:
    """Values for an INSERT. They have no type, so the server parses them just as COPY would."""
    return list(map(_literal, _fitted(values, column).values))


def arrays(block: Block) -> str | None:
    """The block as one array for each column, which the server reads much faster than a list of VALUES.

    None unless every type is a common one, and no row leaves a column to its default.
    """
    pairs = list(zip(block.values, block.columns, strict=True))
    if any(column.type.name not in _IN_ARRAYS or Default in map(type, values) for values, column in pairs):
        return None
    return ", ".join(_array(*_fitted(values, column)) for values, column in pairs)


def _fitted(values: list[Any], column: Column) -> _Fitted:
    values, types = fit_with_types(values, column.type, column.name)
    if column.kind == "time" and timedelta in types:  # `fit` gives 24:00 as a timedelta
        values = [duration_text(value) if type(value) is timedelta else value for value in values]
        types = set(map(type, values))
    return _Fitted(column.type.name, values, types)


def _array(type_name: str, values: list[Any], types: set[type]) -> str:
    text = '","'.join(map(str, values)) if NoneType not in types and types.isdisjoint(_SPELT_APART) else ""
    is_plain = text and text.count('"') == 2 * len(values) - 2 and "\\" not in text
    literal = _literal('{"' + text + '"}' if is_plain else values)
    return f"{literal}::pg_catalog.{type_name}[]"


def _suits_binary(type_name: str, values: list[Any], types: set[type]) -> bool:
    if type_name not in _BINARY or not types <= {_BINARY[type_name][0], NoneType}:
        return False
    # Only the server can place a naive time.
    return type_name != "timestamptz" or all(map(attrgetter("tzinfo"), filter(None, values)))


def _binary(columns: Sequence[_Fitted], connection: psycopg.Connection[Any]) -> Iterator[Buffer]:
    fields = [
        [text and _JSONB_VERSION + text for text in values] if type_name == "jsonb" else values
        for type_name, values, _ in columns
    ]
    copy = Copy(connection.cursor(), binary=True, writer=FileWriter(io.BytesIO()))
    copy.set_types([_BINARY[column.type_name][1] for column in columns])
    # The formatter gives nothing for a row until it has a full buffer.
    yield from filter(None, map(copy.formatter.write_row, zip(*fields, strict=True)))
    yield copy.formatter.end()


def _copy_text(columns: Sequence[_Fitted], size: int) -> Iterator[Buffer]:
    line = "\t".join(["%s"] * len(columns)) + "\n"
    for first in range(0, size, _TEXT_ROWS):
        fields = [_copy_fields(values[first : first + _TEXT_ROWS], types) for _, values, types in columns]
        yield (line * len(fields[0]) % tuple(row_after_row(fields))).encode()


def _copy_fields(values: list[Any], types: set[type]) -> list[Any]:
    """Things whose `str` is right in COPY's text format."""
    if not types.isdisjoint(_SPELT_APART):
        values, types = [value if value is None else _text(value) for value in values], types | {str}
    if str in types:
        text = "".join(values if len(types) == 1 else [value for value in values if type(value) is str])
        for special, escape in _COPY_ESCAPES.items():
            if special in text:
                values = [v.replace(special, escape) if type(v) is str else v for v in values]
    return [r"\N" if value is None else value for value in values] if NoneType in types else values


def _literal(value: Any) -> str:
    if value is None:
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    return postgres_literal(_text(value))


def _text(value: Any) -> str:
    if type(value) not in _SPELT_APART:
        return str(value)
    if type(value) is bytes:
        return "\\x" + value.hex()
    if type(value) is timedelta:
        return f"{value.days} days +{value.seconds}.{value.microseconds:06} seconds"
    return "{" + ",".join(map(_element, value)) + "}"


def _element(value: Any) -> str:
    if value is None:
        return "NULL"
    text = _text(value)
    return text if type(value) is list else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def psycopgs_own(value: Any) -> str | None:
    """The text of one of psycopg's own types, such as `Jsonb` or `Range`."""
    if not type(value).__module__.startswith("psycopg"):
        return None
    try:
        return bytes(Transformer().get_dumper(value, PyFormat.TEXT).dump(value) or b"").decode()
    except (TypeError, psycopg.Error):
        raise Refusal(f"psycopg cannot write what is in this {type(value).__name__}", code="value") from None
