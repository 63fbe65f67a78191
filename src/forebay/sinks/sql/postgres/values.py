"""Values as PostgreSQL reads them: fitted to their columns, and as text or as literals for an INSERT."""

from __future__ import annotations

from datetime import timedelta
from types import NoneType
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import PyFormat, Transformer

from forebay.errors import Refusal
from forebay.sinks.sql.dialects import postgres_literal
from forebay.sinks.sql.table import Block, Column
from forebay.values import DEFAULT, Default, duration_text, fit_with_types

_IN_ARRAYS = {
    *("int2", "int4", "int8", "float4", "float8", "numeric", "bool"),
    *("text", "varchar", "bpchar", "json", "jsonb", "bytea", "uuid"),
    *("date", "time", "timestamp", "timestamptz", "interval"),
}
NEED_OWN_TEXT = {bytes, timedelta, list}
"""The fitted types whose `str` is not what PostgreSQL reads."""


class Fitted(NamedTuple):
    """A column's values, their Python types, and the server's name for the column's type."""

    type_name: str
    values: list[Any]
    types: set[type]


def literals(values: list[Any], column: Column) -> list[str]:
    """Values for an INSERT. They have no type, so the server parses them just as COPY would."""
    return list(map(_literal, fitted(values, column).values))


def arrays(block: Block) -> str | None:
    """The block as one array for each column, which the server reads much faster than a list of VALUES.

    None unless every type is a common one, and no row leaves a column to its default.
    """
    pairs = list(zip(block.values, block.columns, strict=True))
    if any(column.type.name not in _IN_ARRAYS or Default in map(type, values) for values, column in pairs):
        return None
    return ", ".join(_array(*fitted(values, column)) for values, column in pairs)


def fitted(values: list[Any], column: Column) -> Fitted:
    values, types = fit_with_types(values, column.type, column.name)
    if column.kind == "time" and timedelta in types:  # `fit` gives 24:00 as a timedelta
        values = [duration_text(value) if type(value) is timedelta else value for value in values]
        types = set(map(type, values))
    return Fitted(column.type.name, values, types)


def _array(type_name: str, values: list[Any], types: set[type]) -> str:
    text = '","'.join(map(str, values)) if NoneType not in types and types.isdisjoint(NEED_OWN_TEXT) else ""
    is_plain = text and text.count('"') == 2 * len(values) - 2 and "\\" not in text
    literal = _literal('{"' + text + '"}' if is_plain else values)
    return f"{literal}::pg_catalog.{type_name}[]"


def _literal(value: Any) -> str:
    if value is None:
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    return postgres_literal(text_of(value))


def text_of(value: Any) -> str:
    if type(value) not in NEED_OWN_TEXT:
        return str(value)
    if type(value) is bytes:
        return "\\x" + value.hex()
    if type(value) is timedelta:
        return f"{value.days} days +{value.seconds}.{value.microseconds:06} seconds"
    return "{" + ",".join(map(_element, value)) + "}"


def _element(value: Any) -> str:
    if value is None:
        return "NULL"
    text = text_of(value)
    return text if type(value) is list else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def psycopgs_own(value: Any) -> str | None:
    """The text of one of psycopg's own types, such as `Jsonb` or `Range`."""
    if not type(value).__module__.startswith("psycopg"):
        return None
    try:
        return bytes(Transformer().get_dumper(value, PyFormat.TEXT).dump(value) or b"").decode()
    except (TypeError, psycopg.Error):
        raise Refusal(f"psycopg cannot write what is in this {type(value).__name__}", code="value") from None
