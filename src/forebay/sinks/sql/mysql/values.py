"""Values as MySQL literals. PyMySQL's own would drop offsets, unwrap lists and store `str` of anything."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Any

from pymysql.converters import escape_string

from forebay.sinks.sql.mysql.catalog import WAS_SKIPPED, quarter_hour
from forebay.sinks.sql.mysql.exact_json import exact_json
from forebay.sinks.sql.table import Column
from forebay.values import DEFAULT, Misfit, duration_text, fit, in_column, skipped_time

_MOST_DIGITS = 65
_TIMES_PER_QUERY = 500


def text_literal(text: str) -> str:
    return f"'{escape_string(text)}'"


def literals(
    values: list[Any], column: Column, zone: tzinfo, execute: Callable[[str], list[Any]]
) -> list[str]:
    """`zone` is the session's, a fixed offset, in which no hour repeats."""
    if column.type.name == "bit":  # the server gives a BIT back as bytes
        values = [int.from_bytes(v) if isinstance(v, bytes | bytearray | memoryview) else v for v in values]
    values = fit(values, column.type, column.name)
    with in_column(column.name):
        if column.kind == "timestamptz":
            _refuse_skipped_times(values, execute)
        return [_literal(zone, value, column) for value in values]


def _refuse_skipped_times(values: list[Any], execute: Callable[[str], list[Any]]) -> None:
    starts = {
        quarter_hour(value) for value in values if type(value) is datetime and value.utcoffset() is None
    }
    tests = [WAS_SKIPPED.format(local=start, zone="@@global.time_zone") for start in starts]
    for at in range(0, len(tests), _TIMES_PER_QUERY):
        if execute(f"SELECT {' OR '.join(tests[at : at + _TIMES_PER_QUERY])}")[0][0]:
            raise skipped_time()


def _literal(zone: tzinfo, value: Any, column: Column) -> str:
    kind = type(value)
    if kind is str:
        return (exact_json(value, text_literal) if column.type.doubles else None) or text_literal(value)
    if value is None:
        if column.kind == "timestamptz" and not column.nullable:
            raise Misfit("NULL", "the server would store the current time")
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    if kind is bool or (kind is int and column.kind != "decimal"):
        return str(+value)
    if kind in (int, float, Decimal):
        return _number(value, column)
    if kind is bytes:
        return f"X'{value.hex()}'"
    if kind is timedelta:
        return f"'{duration_text(value)}'"
    if kind is datetime and column.kind == "timestamptz":
        if value.utcoffset() is None:
            return f"CONVERT_TZ('{value}', @@global.time_zone, @@time_zone)"
        try:
            return f"'{value.astimezone(zone).replace(tzinfo=None)}'"
        except OverflowError:
            raise Misfit("a time so early or so late") from None
    return f"'{value}'"


def _number(value: float | Decimal, column: Column) -> str:
    if column.kind == "float":
        return f"{value:.16e}"
    exact = Decimal(str(value))
    # With an exponent, or in quotes in a sum, a number would pass through a double and lose digits.
    if abs(exact.adjusted()) < _MOST_DIGITS and len(digits := f"{exact:f}") <= _MOST_DIGITS:
        return digits
    return f"'{exact}'"
