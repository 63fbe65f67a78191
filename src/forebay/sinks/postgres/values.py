"""Values as the text that PostgreSQL parses, for COPY and for INSERT.

The work is done a column at a time, where one look shows that most columns need none.
"""

from __future__ import annotations

from collections.abc import Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

from psycopg import Error
from psycopg.adapt import PyFormat, Transformer

from forebay.errors import BadItem
from forebay.rows import plain, to_json
from forebay.sinks.sql.server import each, in_utc, unfit, whole
from forebay.sinks.sql.table import DEFAULT, Block, Column, Default

# A column's kind is the name of its type's output function, which a domain inherits. An array's is its
# element's, after this prefix.
_ARRAY_OF = "array_out "
_JSON = ("json_out", "jsonb_out")
_INTEGERS = ("int2out", "int4out", "int8out")

_ABSENT = frozenset({NoneType, Default})
_SCALARS = _ABSENT | {str, int, float, Decimal, UUID, date, datetime, time}
_READY = {
    **dict.fromkeys([*_JSON, "byteaout"], _ABSENT),
    **dict.fromkeys(_INTEGERS, _SCALARS - {float, Decimal}),
    "boolout": _SCALARS | {bool},
    "timestamp_out": _SCALARS - {str, datetime},
    "time_out": _SCALARS - {time},
}
"""The types whose `str` is right, by kind of column."""

_COPY_ESCAPES = {"\\": r"\\", "\t": r"\t", "\n": r"\n", "\r": r"\r"}


def copy_text(block: Block) -> bytes:
    """The rows in COPY's text format."""
    line, values = "\t".join(["%s"] * len(block.columns)) + "\n", tuple(block.flat(_copy_fields))
    try:
        text = line * block.size % values
    except ValueError:
        raise BadItem("an integer has too many digits to be written out; put it as a Decimal") from None
    return text.encode()


def _copy_fields(column: Column, values: list[Any]) -> list[Any]:
    kinds = set(map(type, values))
    if not kinds <= _READY.get(column.kind, _SCALARS):
        values = each(_convert, values, column)
        kinds = set(map(type, values))
    if str in kinds:
        text = "".join(values if len(kinds) == 1 else [value for value in values if type(value) is str])
        for special, escape in _COPY_ESCAPES.items():
            if special in text:
                values = [v.replace(special, escape) if type(v) is str else v for v in values]
    return [r"\N" if value is None else value for value in values] if NoneType in kinds else values


def literal(value: Any, column: Column) -> str:
    """A value for INSERT. It has no type, so the server parses it just as COPY would."""
    if value is None:
        return "NULL"
    if value is DEFAULT:
        return "DEFAULT"
    text = str(value if type(value) in _READY.get(column.kind, _SCALARS) else _convert(value, column))
    if "\0" in text:
        raise unfit("text with a NUL in it", column)
    return text_literal(text)


def text_literal(text: str) -> str:
    """The E form reads the same whatever `standard_conforming_strings` is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _convert(value: Any, column: Column) -> Any:
    """Something whose `str` is right."""
    kind = column.kind
    if type(value) in _READY.get(kind, _SCALARS):
        return value
    if type(value).__module__.startswith("psycopg"):
        return _unwrap(value, column)
    if kind in _JSON:
        return to_json(value)
    if isinstance(value, bytes | bytearray | memoryview):
        if kind != "byteaout":
            raise unfit("bytes", column)  # a text column would keep their hex digits
        return "\\x" + value.hex()
    if kind.startswith(_ARRAY_OF) and isinstance(value, list | tuple | Set):
        return _array(value, column._replace(kind=kind.removeprefix(_ARRAY_OF)))
    if kind == "interval_out" and isinstance(value, timedelta):
        return f"{value.days} days +{value.seconds}.{value.microseconds:06} seconds"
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


def _unwrap(wrapper: Any, column: Column) -> str:
    """The text of one of psycopg's own types, such as `Jsonb` or `Range`."""
    try:
        return bytes(Transformer().get_dumper(wrapper, PyFormat.TEXT).dump(wrapper) or b"").decode()
    except (TypeError, Error):
        raise unfit(f"what is in this {type(wrapper).__name__}", column) from None


def _array(values: Any, element: Column) -> str:
    parts = []
    for value in values:
        if isinstance(value, list | tuple) and element.kind not in _JSON:
            parts.append(_array(value, element))
        elif value is None:
            parts.append("NULL")
        else:
            text = str(_convert(value, element))
            parts.append('"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"')
    return "{" + ",".join(parts) + "}"
