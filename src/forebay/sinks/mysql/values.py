"""Values as MySQL literals. PyMySQL's own would drop offsets, unwrap lists and store `str` of anything."""

from __future__ import annotations

import math
from datetime import datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any

from pymysql.converters import escape_string

from forebay.rows import plain, to_json
from forebay.sinks.sql.server import in_utc, unfit, whole
from forebay.sinks.sql.table import DEFAULT, Column

_INTEGERS = frozenset({"tinyint", "smallint", "mediumint", "int", "bigint", "year", "bit"})
_NUMBERS = _INTEGERS | {"decimal", "float", "double"}
_TIMES = frozenset({"datetime", "timestamp"})


def text_literal(text: str) -> str:
    return f"'{escape_string(text)}'"


def literal(value: Any, column: Column) -> str:
    kind = column.kind
    if value is None:
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    if kind == "json":  # MySQL's own type; in MariaDB, JSON is a name for text
        return text_literal(to_json(value))
    if kind in _TIMES and (instant := in_utc(value)):
        # A TIMESTAMP is read in the session's zone, which is left alone for the sake of naive values.
        return f"'{instant}'" if kind == "datetime" else f"CONVERT_TZ('{instant}', '+00:00', @@time_zone)"
    if type(value) is str:
        return str(_parsed(value, column)) if kind in _INTEGERS else text_literal(value)
    if type(value) is bool:
        return str(int(value)) if kind in _NUMBERS else f"'{to_json(value)}'"
    if type(value) in (int, float, Decimal):
        return _number(value, column)
    if isinstance(value, bytes | bytearray | memoryview):
        if "blob" not in kind and "binary" not in kind and kind != "bit":
            raise unfit("bytes", column)
        return f"X'{value.hex()}'"
    if isinstance(value, dict | list | tuple):
        return literal(to_json(value), column)
    if kind in _TIMES and isinstance(value, datetime):
        return f"'{datetime.isoformat(value, ' ')}'"
    if kind == "time" and isinstance(value, timedelta):
        return f"SEC_TO_TIME({value.total_seconds():.6f})"
    if kind == "time" and isinstance(value, time) and value.utcoffset() is not None:
        raise unfit("a time with an offset", column)
    return literal(plain(value), column)


def _number(value: float | Decimal, column: Column) -> str:
    if type(value) is not int:
        if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
            raise unfit("NaN or infinity", column)
        if column.kind in _INTEGERS:
            value = whole(value, column)
    # Bare, a long number or one with an exponent would pass through a double, and lose digits.
    return str(value) if column.kind in _INTEGERS else f"'{value}'"


def _parsed(text: str, column: Column) -> int:
    try:
        return whole(Decimal(text), column)
    except InvalidOperation:
        raise unfit("text that is not a number", column) from None
