"""Values made ready for PostgreSQL, which parses each from text according to its column."""

from __future__ import annotations

from collections.abc import Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from forebay.sinks._rows import plain, to_json
from forebay.sinks._sql.server import each, in_utc, unfit, whole
from forebay.sinks._sql.table import Column, Default

# A column's kind is the name of its type's output function, which a domain inherits. An array's is its
# element's, after this prefix.
ARRAY_OF = "array_out "
_JSON = ("json_out", "jsonb_out")
_INTEGERS = ("int2out", "int4out", "int8out")

_ABSENT = frozenset({type(None), Default})
_SCALARS = _ABSENT | {str, int, float, Decimal, UUID, date, datetime, time}
_READY = {
    **dict.fromkeys([*_JSON, "byteaout"], _ABSENT),
    **dict.fromkeys(_INTEGERS, _SCALARS - {float, Decimal}),
    "boolout": _SCALARS | {bool},
    "interval_out": _SCALARS | {timedelta},
    "timestamp_out": _SCALARS - {str, datetime},
    "time_out": _SCALARS - {time},
}
"""The types that psycopg's own text is right for, by kind of column."""


def ready(column: Column, values: list[Any]) -> list[Any]:
    if _READY.get(column.kind, _SCALARS).issuperset(map(type, values)):
        return values
    return each(_convert, values, column)


def _convert(value: Any, column: Column) -> Any:
    kind = column.kind
    if type(value) in _READY.get(kind, _SCALARS) or type(value).__module__.startswith("psycopg"):
        return value
    if kind in _JSON:
        return to_json(value)
    if isinstance(value, bytes | bytearray | memoryview):
        if kind != "byteaout":
            raise unfit("bytes", column)  # a text column would keep their hex digits
        return "\\x" + value.hex()
    if kind.startswith(ARRAY_OF) and isinstance(value, list | tuple | Set):
        return _array(value, column._replace(kind=kind.removeprefix(ARRAY_OF)))
    if isinstance(value, dict | list | tuple | bool):
        return _convert(to_json(value), column)
    if type(value) not in _SCALARS:
        return _convert(plain(value), column)
    if kind == "byteaout":
        return _convert(str(value).encode(), column)  # or its backslashes would be read as escapes
    if kind in _INTEGERS:
        return whole(value, column)
    if kind == "time_out" and value.utcoffset() is not None:
        raise unfit("a time with an offset", column)
    return in_utc(value) or value


def _array(values: Any, element: Column) -> str:
    """An array's text. psycopg's would refuse [1, 2.5], and skip the conversions above."""
    parts = []
    for value in values:
        if isinstance(value, list | tuple) and element.kind not in _JSON:
            parts.append(_array(value, element))
        elif value is None:
            parts.append("NULL")
        else:
            converted = _convert(value, element)
            if isinstance(converted, timedelta):
                converted = f"{converted.days} days {converted.seconds}.{converted.microseconds:06} seconds"
            elif type(converted) not in _SCALARS and type(converted) is not bool:
                raise unfit(f"a list of {type(converted).__name__}", element)
            parts.append('"' + str(converted).replace("\\", "\\\\").replace('"', '\\"') + '"')
    return "{" + ",".join(parts) + "}"
