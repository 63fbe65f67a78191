"""Values as SQLite binds them, such that a column's affinity does not alter them.

SQLite keeps a value of any type in any column, but first tries to convert it to the column's affinity, and
that can lose digits: a float becomes text with 15 of them, and a long numeral becomes a float. So those
conversions are done here, exactly, or the row is refused.
"""

from __future__ import annotations

import math
from datetime import timedelta
from decimal import Decimal
from operator import ne
from types import NoneType
from typing import Any

from forebay.errors import Refusal
from forebay.rows import each_to_json, to_json
from forebay.sinks.sql.table import Column, Kind, unfit
from forebay.sinks.sql.values import NUMERAL, as_text, each, simplified

# sqlite3 searches for an adapter for each None and bool, which takes ten times as long as binding a number.
# SQLite reads NaN as NULL.
_NULL = math.nan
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


def kind_and_affinity(declared: str, json_text: bool) -> tuple[Kind, str]:
    declared = declared.upper()
    if declared in ("", "ANY"):
        return "any", "BLOB"
    if declared in ("JSON", "JSONB"):
        return "json_text" if json_text else "json", "NUMERIC"
    for words, kind, affinity in _AFFINITIES:
        if any(word in declared for word in words):
            return kind, affinity
    return "other", "NUMERIC"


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
    if thorough or column.kind in ("json", "json_text") or not types <= _UNALTERED[column.type]:
        values = each(_convert, values, column)
        types = set(map(type, values))
    # A sum is the quickest way to rule out NaN.
    if float in types and (len(types) > 1 or math.isnan(sum(values))) and any(map(ne, values, values)):
        raise unfit("NaN, which SQLite would store as NULL", column, "put None")
    if bool in types:
        values = [+value if type(value) is bool else value for value in values]
    return [_NULL if value is None else value for value in values] if NoneType in types else values


def _convert(value: Any, column: Column) -> Any:
    value = simplified(value)
    if column.kind in ("json", "json_text") and value is not None:
        is_text = column.kind == "json_text" and type(value) in (str, bytes)
        value = value if is_text else to_json(value)
    if value is None or type(value) is bytes or (type(value) is float and value != value):
        return value
    if type(value) in (int, float, bool) and column.type != "TEXT":
        return _integer(value, column) if type(value) is int else value
    if type(value) is timedelta and column.type != "TEXT":
        return value.total_seconds()
    text = as_text(value, column)
    if not text.isascii():
        text.encode()  # raises for a lone surrogate
    if column.type in ("NUMERIC", "REAL") and NUMERAL.fullmatch(text):
        return _number(Decimal(text), column)
    return text


def _integer(value: int, column: Column) -> int:
    if not -(2**63) <= value < 2**63:
        raise unfit("an integer past 64 bits", column, "put it as text")
    if column.type == "REAL" and float(value) != value:
        raise unfit("every digit of this integer", column, "use another type of column, or put a float")
    return value


def _number(exact: Decimal, column: Column) -> int | float:
    if -(2**63) <= exact < 2**63 and exact == int(exact):
        return _integer(int(exact), column)
    nearest = float(exact)
    if exact.as_tuple().exponent == 0:  # a long integer, which may be an id
        is_kept = nearest == exact
    elif column.type == "REAL":  # which declares a precision. NUMERIC does not, and yet would round.
        is_kept = nearest != 0 and math.isfinite(nearest)
    else:
        is_kept = Decimal(repr(nearest)) == exact
    if is_kept:
        return nearest
    raise unfit("every digit of this number", column, "use a TEXT column, or one with no type")
