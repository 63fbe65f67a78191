"""Converting a value to the Python type of its column, or refusing it.

An ORM passes most values on with little checking, and then it or the database guesses: 1.6 becomes 1 or 2,
a dict becomes its `repr`, and a time loses its offset. A conversion here either keeps the meaning or raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from forebay.errors import Refusal
from forebay.rows import plain, to_json
from forebay.sinks.sql.table import shown

Converter = Callable[[Any], Any]
"""Takes any value but None. It raises `ValueError`, `TypeError` or `ArithmeticError` to refuse it."""


def converter_for(kind: type | None, vendor: str) -> Converter | None:
    """The converter for a column that holds `kind`, or None if its values are left to the ORM."""
    if kind in (float, Decimal) and vendor != "postgresql":
        return lambda value: _finite(_CONVERTERS[kind](value))
    return _CONVERTERS.get(kind)


def convert(converter: Converter, value: Any, column: str) -> Any:
    try:
        return converter(value)
    except (ValueError, TypeError, ArithmeticError):
        message = f"{shown(column)} cannot hold this {type(value).__name__}; convert it before the put"
        raise Refusal(message, code=f"value of {column}") from None


def _expect(value: Any, *kinds: type) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, kinds):
        raise TypeError
    return value


def _to_int(value: Any) -> int:
    if type(value) is int:
        return value
    value = _expect(value, int, float, Decimal, str)
    # The range check comes first, since `int` of a Decimal such as 1e999999 takes very long.
    if not isinstance(value, str) and not (abs(value) < 2**64 and value == int(value)):
        raise ValueError
    return int(value)


def _to_float(value: Any) -> float:
    return float(_expect(value, int, float, Decimal, str))


def _to_decimal(value: Any) -> Decimal:
    value = _expect(value, int, float, Decimal, str)
    return Decimal(repr(value) if isinstance(value, float) else value)


def _finite(number: Any) -> Any:
    """SQLite would store NaN as NULL, and MySQL has neither NaN nor infinities."""
    if not math.isfinite(number):
        raise ValueError
    return number


def _to_bool(value: Any) -> bool:
    text = str(_expect(value, int, str)).lower()
    if text not in ("true", "t", "1", "false", "f", "0"):
        raise ValueError
    return text in ("true", "t", "1")


def _to_str(value: Any) -> str:
    while type(value) is not str:
        if isinstance(value, bytes | bytearray | memoryview):
            raise TypeError
        if type(value) in (int, float, bool):
            return str(value)
        value = to_json(value) if isinstance(value, dict | list | tuple) else plain(value)
    return value


def _to_bytes(value: Any) -> bytes:
    return bytes(_expect(value, bytes, bytearray, memoryview))


def _to_datetime(value: Any) -> datetime:
    if isinstance(value, datetime):
        return value
    if isinstance(value, date):
        return datetime.combine(value, time())
    return datetime.fromisoformat(value)


def _to_date(value: Any) -> date:
    return _to_datetime(value).date()


def _to_time(value: Any) -> time:
    parsed = value if isinstance(value, time) else time.fromisoformat(value)
    if parsed.tzinfo is not None:
        raise ValueError
    return parsed


def _to_timedelta(value: Any) -> timedelta:
    """A number is seconds, which is how `forebay dead export` writes a duration."""
    return value if isinstance(value, timedelta) else timedelta(seconds=_expect(value, int, float))


def _to_uuid(value: Any) -> UUID:
    return value if isinstance(value, UUID) else UUID(_expect(value, str))


_CONVERTERS: dict[type | None, Converter] = {
    int: _to_int,
    float: _to_float,
    Decimal: _to_decimal,
    bool: _to_bool,
    str: _to_str,
    bytes: _to_bytes,
    datetime: _to_datetime,
    date: _to_date,
    time: _to_time,
    timedelta: _to_timedelta,
    UUID: _to_uuid,
}
