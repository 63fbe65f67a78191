"""Values as PostgreSQL reads them: in COPY's binary or text format, or as literals for an INSERT."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from types import NoneType
from typing import Any
from uuid import UUID

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.copy import Copy, FileWriter

from forebay.errors import Refusal
from forebay.sinks.sql.dialects import postgres_literal
from forebay.sinks.sql.table import DEFAULT, Block, Column, row_after_row, unfit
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
_INTEGER_LIMITS = {"int2": 2**15, "int4": 2**31, "int8": 2**63}
_JSONB_VERSION = "\x01"
_COPY_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}
_SPELT_APART = {bytes, timedelta, list}
"""The converted types whose `str` is not what PostgreSQL reads."""


def copy_data(block: Block, connection: psycopg.Connection[Any]) -> tuple[str, bytes]:
    """The name of a format of COPY, and the rows in it. Binary is faster at both ends, so it is preferred."""
    converted = [convert(*pair, _psycopgs_own) for pair in zip(block.values, block.columns, strict=True)]
    columns = [(column, *pair) for column, pair in zip(block.columns, converted, strict=True)]
    if all(_suits_binary(*column) for column in columns):
        try:
            return "binary", _binary(block.columns, [values for values, _ in converted], connection)
        except (TypeError, UnicodeError):
            pass  # a naive time, which only the server can place, or text for which the other way has words
    fields = tuple(row_after_row([_copy_fields(*column) for column in columns]))
    try:
        return "text", (("\t".join(["%s"] * len(columns)) + "\n") * block.size % fields).encode()
    except ValueError:
        for column, values, _ in columns:
            each(_literal, values, column)  # which names the column
        raise


def literals(values: list[Any], column: Column) -> list[str]:
    """Values for an INSERT. They have no type, so the server parses them just as COPY would."""
    return each(_literal, convert(values, column, _psycopgs_own)[0], column)


def _suits_binary(column: Column, values: list[Any], types: set[type]) -> bool:
    if column.type not in _BINARY or not types <= {_BINARY[column.type][0], NoneType}:
        return False
    if (limit := _INTEGER_LIMITS.get(column.type)) and int in types:  # psycopg would let them wrap around
        numbers = [value for value in values if value is not None] if NoneType in types else values
        return bool(-limit <= min(numbers) and max(numbers) < limit)
    return True


def _binary(columns: Sequence[Column], values: list[list[Any]], connection: psycopg.Connection[Any]) -> bytes:
    for place, column in enumerate(columns):
        if column.type == "jsonb":
            values[place] = [text and _JSONB_VERSION + text for text in values[place]]
    data = io.BytesIO()
    with Copy(connection.cursor(), binary=True, writer=FileWriter(data)) as copy:
        copy.set_types([_BINARY[column.type][1] for column in columns])
        deque(map(copy.write_row, zip(*values, strict=True)), maxlen=0)
    return data.getvalue()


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
