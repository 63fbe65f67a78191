"""Values as SQLite binds them, such that a column's affinity does not alter them.

SQLite keeps a value of any type in any column, but first tries to convert it to the column's affinity, and
that can lose digits: a float becomes text with 15 of them, and a long numeral becomes a float. So those
conversions are done here, exactly, or the row is refused.
"""

from __future__ import annotations

import math
import re
import struct
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from functools import partial
from operator import ne
from types import NoneType
from typing import Any

from forebay.errors import Refusal
from forebay.rows import JSONText, each_to_json
from forebay.sinks.sql.table import Column
from forebay.values import (
    NUMERAL,
    ColumnType,
    Kind,
    Misfit,
    as_text,
    fit_value,
    in_column,
    integers,
    simplified,
    sorts_of,
)

# sqlite3 searches for an adapter for each None and bool, which takes ten times as long as binding a number.
# SQLite reads NaN as NULL.
_NULL = math.nan
_LEAST, _GREATEST = integers(64)
_INTEGER, _REAL, _TEXT = ColumnType("integer", limits=integers(64)), ColumnType("float"), ColumnType("text")
_NUMERIC = ColumnType("decimal", doubles=True)
_VAST_NUMERAL = re.compile(r"\s*[+-]?[\d.]+[eE][+-]?\d+\s*", re.ASCII)  # SQLite reads any exponent
_NESTED = frozenset({dict, list, NoneType})
_UNALTERED: dict[str, set[type]] = {
    "BLOB": {NoneType, bytes, str, int, float, bool},
    "TEXT": {NoneType, bytes, str},
    "REAL": {NoneType, bytes, float},
    "NUMERIC": {NoneType, bytes, int, float, bool},
}
"""The types that need no conversion, by affinity."""

# In the order in which SQLite looks for these words in a declared type. INTEGER stores as NUMERIC does.
_AFFINITIES: list[tuple[tuple[str, ...], Kind, str]] = [
    (("INT",), "integer", "NUMERIC"),
    (("CHAR", "CLOB", "TEXT"), "text", "TEXT"),
    (("BLOB",), "bytes", "BLOB"),
    (("REAL", "FLOA", "DOUB"), "float", "REAL"),
    (("BOOL",), "boolean", "NUMERIC"),
    (("DATETIME", "TIMESTAMP"), "timestamp", "NUMERIC"),
    (("DATE",), "date", "NUMERIC"),
    (("NUM", "DEC"), "decimal", "NUMERIC"),
]


def column_type(declared: str, json_text: bool) -> ColumnType:
    """Its name is the column's affinity."""
    declared = declared.upper()
    if declared in ("", "ANY"):
        return ColumnType("any", "BLOB")
    if declared in ("JSON", "JSONB"):
        return ColumnType("json", "NUMERIC", json_text=json_text)
    for words, kind, affinity in _AFFINITIES:
        if any(word in declared for word in words):
            return ColumnType(kind, affinity)
    return ColumnType("other", "NUMERIC")


def converting(column: ColumnType, kind: Kind) -> ColumnType:
    """The type of a column that `types=` declares. It refuses a value that SQLite would keep unconverted."""
    if kind != column.kind or kind in ("text", "json"):
        return column
    strict = ColumnType("timestamptz" if kind == "timestamp" else kind)  # a time keeps its offset
    return replace(column, finish=partial(fit_value, column=strict))


def kind_held(values: list[Any]) -> Kind:
    """What a column with no type is for, judged by some of its values. It is "any" if they are all NULL."""
    types = set(map(type, values))
    if types & {int, float}:
        return "float" if float in types else "integer"
    sorts = sorts_of([value for value in values if value is not None][:1])
    if sorts & {"date text", "timestamp text", "timestamptz text"}:
        return "timestamp"
    return "text" if sorts else "any"


def bindable(values: list[Any], column: Column, *, thorough: bool = False) -> list[Any]:
    """A column's values as parameters.

    Args:
        thorough: Also look for what `sqlite3` itself refuses to bind, without naming the column.

    Raises:
        Refusal: The column would not store some value as it was meant.
    """
    types = set(map(type, values))
    if types <= _NESTED:
        try:
            texts = iter(each_to_json([value for value in values if value is not None]))
            return [_NULL if value is None else next(texts) for value in values]
        except Refusal:
            thorough = True
    if column.kind == "any" and int in types and not _are_64_bits(values, types):
        thorough = True
    with in_column(column.name):
        if (
            thorough
            or column.kind == "json"
            or column.type.finish
            or not types <= _UNALTERED[column.type.name]
        ):
            values = [_convert(value, column.type) for value in values]
            types = set(map(type, values))
        # A sum is the quickest way to rule out NaN.
        if float in types and (len(types) > 1 or math.isnan(sum(values))) and any(map(ne, values, values)):
            raise Misfit("NaN, which SQLite would store as NULL", "put None")
    if bool in types:
        values = [+value if type(value) is bool else value for value in values]
    return [_NULL if value is None else value for value in values] if NoneType in types else values


def _are_64_bits(values: list[Any], types: set[type]) -> bool:
    """Whether all the integers among `values` are. Packing them is much quicker than `min` and `max`."""
    whole = values if len(types) == 1 else [value for value in values if type(value) is int]
    try:
        struct.pack(f"{len(whole)}q", *whole)
    except struct.error:
        return False
    return True


def _convert(value: Any, column: ColumnType) -> Any:
    if type(value) is not JSONText or column.kind != "json":
        value = column.finish(value) if column.finish else simplified(value)
    affinity = column.name
    if column.kind == "json" and not (column.json_text and type(value) is bytes):
        value = fit_value(value, column)
    if value is None or type(value) is bytes or (type(value) is float and value != value):
        return value
    if affinity != "TEXT":
        if type(value) in (float, bool):
            return value
        if type(value) is timedelta:
            return value.total_seconds()
        # A column with no type keeps a longer integer as text, as it keeps a Decimal.
        if type(value) is int and (column.kind != "any" or _LEAST <= value <= _GREATEST):
            return _number(value, affinity)
    text = as_text(value)
    if not text.isascii():
        fit_value(text, _TEXT)  # refuses a lone surrogate
    if affinity in ("NUMERIC", "REAL"):
        if NUMERAL.fullmatch(text):
            return _number(Decimal(text), affinity)
        if _VAST_NUMERAL.fullmatch(text):
            raise Misfit("a number so large or so small")
    return text


def _number(exact: int | Decimal, affinity: str) -> Any:
    if type(exact) is int or (_LEAST <= exact <= _GREATEST and exact == int(exact)):
        whole = fit_value(exact, _INTEGER)
        return fit_value(whole, _REAL) if affinity == "REAL" else whole
    # REAL declares a precision, so it may round a fraction. NUMERIC declares none, and yet would round.
    nearest = fit_value(exact, _REAL)
    if affinity == "NUMERIC" and nearest != exact:
        fit_value(exact, _NUMERIC)
    return nearest
