"""Values as MySQL literals. PyMySQL's own would drop offsets, unwrap lists and store `str` of anything."""

from __future__ import annotations

from datetime import datetime, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any

from pymysql.converters import escape_string

from forebay.sinks.sql.table import DEFAULT, Column, unfit
from forebay.sinks.sql.values import convert, each

_MOST_DIGITS = 65
_YEARS = range(1901, 2156)


def text_literal(text: str) -> str:
    if not text.isascii():
        text.encode()  # raises for a lone surrogate
    return f"'{escape_string(text)}'"


def literals(values: list[Any], column: Column, zone: tzinfo) -> list[str]:
    """`zone` is the session's, a fixed offset, in which no hour repeats."""
    if column.type == "bit":  # which is read as bytes
        values = [int.from_bytes(v) if isinstance(v, bytes | bytearray | memoryview) else v for v in values]
    return each(partial(_literal, zone), convert(values, column)[0], column)


def _literal(zone: tzinfo, value: Any, column: Column) -> str:
    kind = type(value)
    if kind is str:
        return text_literal(value)
    if value is None:
        if column.kind == "timestamptz" and not column.nullable:
            raise unfit("NULL", column, "the server would store the current time")
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    if kind is int and column.type == "year" and value not in _YEARS:
        raise unfit("a year before 1901 or after 2155", column)  # the server would take 26 for 2026
    if kind is int and column.type == "bit" and value < 0:
        raise unfit("a negative number", column)
    if kind is bool or (kind is int and column.kind != "decimal"):
        return str(+value)
    if kind in (int, float, Decimal):
        return _number(value, column)
    if kind is bytes:
        return f"X'{value.hex()}'"
    if kind is datetime and column.kind == "timestamptz":
        if value.utcoffset() is None:
            return f"CONVERT_TZ('{value}', @@global.time_zone, @@time_zone)"
        return f"'{value.astimezone(zone).replace(tzinfo=None)}'"
    return f"'{value}'"


def _number(value: float | Decimal, column: Column) -> str:
    exact = Decimal(str(value))
    if not exact.is_finite():
        raise unfit("NaN or infinity", column, "put None")
    if column.kind == "float":
        return f"{value:.16e}"
    # With an exponent, or in quotes in a sum, a number would pass through a double and lose digits.
    if abs(exact.adjusted()) < _MOST_DIGITS and len(digits := f"{exact:f}") <= _MOST_DIGITS:
        return digits
    return f"'{exact}'"
