"""Values as PostgreSQL reads them: in COPY's binary or text format, or as literals for an INSERT."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.copy import Copy, FileWriter

from forebay.errors import Refusal
from forebay.sinks.sql.dialects import postgres_literal
from forebay.sinks.sql.table import DEFAULT, Block, Column, Default, row_after_row, unfit
from forebay.sinks.sql.values import convert, each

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
_INTEGER_LIMITS = {"int2": 2**15, "int4": 2**31, "int8": 2**63}
_JSONB_VERSION = "\x01"
_COPY_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
_SPELT_APART = {bytes, timedelta, list}
"""The converted types whose `str` is not what PostgreSQL reads."""


class _Converted(NamedTuple):
    column: Column
    values: list[Any]
    types: set[type]


def copy_data(block: Block, connection: psycopg.Connection[Any]) -> tuple[str, Callable[[], bytes]]:
    """The name of a format of COPY, and a function that gives the rows in it.

    Binary is faster at both ends, so it is used whenever every value suits it.
    """
    pairs = zip(block.values, block.columns, strict=True)
    columns = [_Converted(column, *convert(values, column, _psycopgs_own)) for values, column in pairs]
    binary = all(_suits_binary(*column) for column in columns)

    def encode() -> bytes:
        try:
            return _binary(columns, connection) if binary else _copy_text(columns, block.size)
        except ValueError:
            for column, values, _ in columns:
                each(_literal, values, column)  # which names the column
            raise

    return "binary" if binary else "text", encode


def literals(values: list[Any], column: Column) -> list[str]:
    """Values for an INSERT. They have no type, so the server parses them just as COPY would."""
    return each(_literal, convert(values, column, _psycopgs_own)[0], column)


def arrays(block: Block) -> str | None:
    """The block as one array for each column, which the server reads much faster than a list of VALUES.

    None unless every type is a common one, and no row leaves a column to its default.
    """
    pairs = list(zip(block.values, block.columns, strict=True))
    if not all(column.type in _IN_ARRAYS and Default not in map(type, values) for values, column in pairs):
        return None
    return ", ".join(_array(*convert(values, column, _psycopgs_own), column) for values, column in pairs)


def _array(values: list[Any], types: set[type], column: Column) -> str:
    text = ""
    if NoneType not in types and types.isdisjoint(_SPELT_APART):
        with suppress(ValueError):  # an integer with too many digits
            text = '","'.join(map(str, values))
    is_plain = text and text.count('"') == 2 * len(values) - 2 and "\\" not in text
    [literal] = each(_literal, ['{"' + text + '"}' if is_plain else values], column)
    return f"{literal}::pg_catalog.{column.type}[]"


def _suits_binary(column: Column, values: list[Any], types: set[type]) -> bool:
    if column.type not in _BINARY or not types <= {_BINARY[column.type][0], NoneType}:
        return False
    given = [value for value in values if value is not None] if NoneType in types else values
    if column.type == "timestamptz":  # only the server can place a naive time
        return all(map(attrgetter("tzinfo"), given))
    if given and (limit := _INTEGER_LIMITS.get(column.type)):  # psycopg may let them wrap around
        return bool(-limit <= min(given) and max(given) < limit)
    return True


def _binary(columns: Sequence[_Converted], connection: psycopg.Connection[Any]) -> bytes:
    fields = [
        [text and _JSONB_VERSION + text for text in values] if column.type == "jsonb" else values
        for column, values, _ in columns
    ]
    data = io.BytesIO()
    with Copy(connection.cursor(), binary=True, writer=FileWriter(data)) as copy:
        copy.set_types([_BINARY[column.type][1] for column, _, _ in columns])
        deque(map(copy.write_row, zip(*fields, strict=True)), maxlen=0)
    return data.getvalue()


def _copy_text(columns: Sequence[_Converted], size: int) -> bytes:
    line = "\t".join(["%s"] * len(columns)) + "\n"
    return (line * size % tuple(row_after_row([_copy_fields(*column) for column in columns]))).encode()


def _copy_fields(column: Column, values: list[Any], types: set[type]) -> list[Any]:
    """Things whose `str` is right in COPY's text format."""
    if not types.isdisjoint(_SPELT_APART):
        values, types = (
            each(lambda value, _: value if value is None else _text(value), values, column),
            types | {str},
        )
    if str in types:
        text = "".join(values if len(types) == 1 else [value for value in values if type(value) is str])
        if "\0" in text:
            each(_literal, values, column)  # which refuses it. The server would not name the column.
        for special, escape in _COPY_ESCAPES.items():
            if special in text:
                values = [v.replace(special, escape) if type(v) is str else v for v in values]
    return [r"\N" if value is None else value for value in values] if NoneType in types else values


def _literal(value: Any, column: Column) -> str:
    if value is None:
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    text = _text(value)
    if "\0" in text:
        raise unfit("text with a NUL in it", column, "remove it")
    if not text.isascii():
        text.encode()  # raises for a lone surrogate
    return postgres_literal(text)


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


def _psycopgs_own(value: Any) -> str | None:
    """The text of one of psycopg's own types, such as `Jsonb` or `Range`."""
    if not type(value).__module__.startswith("psycopg"):
        return None
    try:
        return bytes(Transformer().get_dumper(value, PyFormat.TEXT).dump(value) or b"").decode()
    except (TypeError, psycopg.Error):
        raise Refusal(f"psycopg cannot write what is in this {type(value).__name__}", code="value") from None
