"""Fitting values to ClickHouse's column types.

Its JSON parser wraps 300 to 44 in a UInt8, reads 31 February as 2 March and cuts a decimal's digits, all in
silence. So each value is checked here, and sent in the one spelling that the server cannot misread.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Mapping, Set
from datetime import UTC, date, datetime, timedelta
from decimal import Context, Decimal, Inexact
from enum import Enum
from functools import lru_cache, partial
from typing import Any, TypeAlias

from forebay.rows import as_mapping, plain, to_json
from forebay.sinks.connections import driver

Fit: TypeAlias = Callable[[Any], Any]
"""Gives the value to send, or raises one of `MISFITS`, whose message may quote the value."""

MISFITS = (ValueError, TypeError, ArithmeticError, LookupError)

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAYS = {"Date": (date(1970, 1, 1), date(2149, 6, 6)), "Date32": (date(1900, 1, 1), date(2299, 12, 31))}
_NANOSECONDS = re.compile(r"(?<=[.,]\d{6})\d{1,3}")


@lru_cache(maxsize=1024)
def fit_for(type_name: str) -> Fit:
    registry = driver("clickhouse_connect.datatypes.registry", "clickhouse")
    try:
        column = registry.get_from_name(type_name)
    except driver("clickhouse_connect.driver.exceptions", "clickhouse").Error:
        return _as_json  # a type newer than the driver
    return _fit(column)


def _fit(column: Any) -> Fit:
    kind = column.base_type
    if kind == "SimpleAggregateFunction":
        return _fit(column.element_type)
    fit, nullable = _fit_present(column, kind), column.nullable or kind in ("Dynamic", "Variant")

    def fit_value(value: Any) -> Any:
        if isinstance(value, Enum) or type(value).__module__ == "numpy":
            value = plain(value)
        if value is not None:
            return fit(value)
        if not nullable:
            raise ValueError("not nullable")
        return None

    return fit_value


def _fit_present(column: Any, kind: str) -> Fit:
    if sized := re.fullmatch(r"(U?Int|Enum)(\d+)", kind):
        count = 2 ** int(sized[2])
        allowed = range(count) if sized[1] == "UInt" else range(-count // 2, count // 2)
        return partial(_enum if sized[1] == "Enum" else _integer, allowed)
    if kind.startswith("Decimal"):
        return partial(_decimal, column.prec, column.scale)
    match kind:
        case "String" | "FixedString":
            return _string
        case "Float32" | "Float64" | "BFloat16":
            return partial(_float, "<d" if kind == "Float64" else "<f")
        case "Date" | "Date32":
            return partial(_date, *_DAYS[kind])
        case "DateTime":
            return partial(_datetime, _EPOCH, _EPOCH + timedelta(seconds=2**32), 0)
        case "DateTime64":
            end = datetime(2262, 4, 11, tzinfo=UTC) if column.scale == 9 else datetime(2300, 1, 1, tzinfo=UTC)
            return partial(_datetime, datetime(1900, 1, 1, tzinfo=UTC), end, column.scale)
        case "Time" | "Time64":
            return _time
        case "Array":
            return partial(_array, _fit(column.element_type))
        case "Nested":
            return partial(_array, _fit(column.tuple_array.element_type))
        case "Map":
            return partial(_map, _fit(column.key_type), _fit(column.value_type))
        case "Tuple":
            return partial(_tuple, column.element_names, [_fit(inner) for inner in column.element_types])
    return _as_json  # the server refuses what does not fit a Bool, UUID, IP address or JSON column


def _exact(value: Any) -> Decimal:
    if not isinstance(value, int | float | str | Decimal):
        raise TypeError("not a number")
    return Decimal(repr(value) if isinstance(value, float) else value)


def _integer(allowed: range, value: Any) -> int:
    number = value if type(value) is int else _exact(value)
    if not allowed.start <= number < allowed.stop or int(number) != number:
        raise ValueError("not a whole number in range")
    return int(number)


def _enum(allowed: range, value: Any) -> Any:
    return _string(value) if isinstance(value, str) else _integer(allowed, value)


def _float(layout: str, value: Any) -> float | str:
    number = value if isinstance(value, float) else float(exact := _exact(value))
    (stored,) = struct.unpack(layout, struct.pack(layout, number))
    if not isinstance(value, float) and exact.is_finite():
        # A float is already an approximation, but these have digits that are meant.
        kept = Decimal(stored) if isinstance(value, int) else Decimal(repr(number))
        if kept != exact:
            raise ValueError("too many digits")
    return number if math.isfinite(number) else str(number)


def _decimal(precision: int, scale: int, value: Any) -> str:
    context = Context(prec=precision, traps=[Inexact])
    number = _exact(value).quantize(Decimal(1).scaleb(-scale), context=context)
    if not number.is_finite():
        raise ValueError("too many digits")
    return f"{number:f}"


def _string(value: Any) -> str:
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="surrogateescape")  # the row's encoding turns these back into bytes
    if not isinstance(value, str | int | float | list | tuple | dict):
        value = plain(value)
    text = value if isinstance(value, str) else to_json(value)
    text.encode()  # refuses lone surrogates
    return text


def _as_json(value: Any) -> Any:
    to_json(value)  # refuses what JSON would alter
    return value


def _date(first: date, last: date, value: Any) -> str:
    day = date.fromisoformat(value) if isinstance(value, str) else value
    if not first <= day <= last:  # a datetime does not compare with a date, so it is refused too
        raise ValueError("out of range")
    return date.isoformat(day)


def _datetime(start: datetime, end: datetime, scale: int, value: Any) -> str:
    nanoseconds = ""
    if isinstance(value, str):
        moment = datetime.fromisoformat(value)
        nanoseconds = "".join(_NANOSECONDS.findall(value))
    elif isinstance(value, datetime):
        moment = value
    elif isinstance(value, date):
        moment = datetime(value.year, value.month, value.day)
    elif isinstance(value, bool):
        raise TypeError("not a time")
    else:
        micro, nano = divmod(math.floor(_exact(value).min(2**40).max(-(2**40)) * 10**9), 1000)
        moment, nanoseconds = _EPOCH + timedelta(microseconds=micro), f"{nano:03}"
    zoned = moment.utcoffset() is not None
    moment = moment.astimezone(UTC) if zoned else moment.replace(tzinfo=UTC)
    if not start <= moment < end:
        raise ValueError("out of range")
    fraction = f".{moment.microsecond:06}{nanoseconds}"[: scale + 1] if scale else ""
    return f"{moment:%Y-%m-%dT%H:%M:%S}{fraction}{'Z' if zoned else ''}"


def _time(value: Any) -> str:
    text = _string(value)
    if not re.fullmatch(r"-?\d{1,3}:[0-5]\d:[0-5]\d(\.\d+)?", text):
        raise ValueError("not a time")
    return text


def _array(fit: Fit, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | Set):
        raise TypeError("not a list")
    return [fit(element) for element in value]


def _map(fit_key: Fit, fit_value: Fit, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError("not a mapping")
    fitted = {fit_key(key): fit_value(inner) for key, inner in value.items()}
    if len(fitted) < len(value):
        raise ValueError("two keys are the same in this type")
    return fitted


def _tuple(names: tuple[str, ...], fits: list[Fit], value: Any) -> Any:
    if not isinstance(value, list | tuple):
        fields = as_mapping(value)
        if not names or fields.keys() != set(names):
            raise ValueError("other keys than the tuple's")
        value = [fields[name] for name in names]
    elements = [fit(element) for fit, element in zip(fits, value, strict=True)]
    return dict(zip(names, elements, strict=True)) if names else elements
