"""The values of NumPy and pandas as those of the standard library.

Several of them subclass a standard type without meaning the same: `pandas.NaT` is a `datetime` in the year 1,
and a `Timestamp` has nanoseconds that `datetime` hides. So a sink trusts only a value's exact type, and
passes any other through `native` first.
"""

from __future__ import annotations

import sys
from datetime import MAXYEAR, MINYEAR, date, datetime, time, timedelta
from decimal import Decimal
from operator import is_
from typing import Any
from uuid import UUID

STANDARD_SCALARS = frozenset(
    {str, int, float, bool, type(None), bytes, datetime, date, time, timedelta, Decimal, UUID}
)
"""Exact types that cannot change and need no conversion."""

_JSON_DEPTH = 200


def native(value: Any) -> Any:
    """`value` without NumPy's or pandas' types, at any depth of dicts, lists and tuples.

    `NaT` and `NA` become None, and an array a list. A time that has nanoseconds becomes ISO 8601 text, and
    such a duration a `Decimal` of seconds, so that no digit is lost. Anything else is given back as it is.
    """
    if "numpy" not in sys.modules:  # pandas imports it too
        return value
    try:
        return _native(value, 0)
    except RecursionError:
        return value  # it holds itself or is too deep, which whatever encodes it reports


def _native(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in STANDARD_SCALARS:
        return value
    if depth > _JSON_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        if STANDARD_SCALARS.issuperset(map(type, value.values())):
            return value
        fields = {key: _native(inner, depth + 1) for key, inner in value.items()}
        return value if all(map(is_, fields.values(), value.values())) else fields
    if isinstance(value, list) or kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        if STANDARD_SCALARS.issuperset(map(type, value)):
            return value
        elements = [_native(inner, depth + 1) for inner in value]
        if all(map(is_, elements, value)):
            return value
        return elements if isinstance(value, list) else tuple.__new__(kind, elements)
    library = kind.__module__.partition(".")[0]
    if library == "numpy" and hasattr(value, "dtype"):
        return _from_numpy(value, depth)
    return _from_pandas(value) if library == "pandas" else value


def _from_numpy(value: Any, depth: int) -> Any:
    kind = value.dtype.kind
    if kind == "V":  # a structured value, whose field names `tolist` would drop
        return value
    if value.ndim:
        return value.tolist() if kind in "biufUS" else _native(list(value), depth + 1)
    if kind in "Mm":
        return _from_numpy_time(value)
    converted = value.tolist()  # a long double stays as it is
    return _native(converted, depth + 1) if kind == "O" else converted


def _from_numpy_time(value: Any) -> Any:
    converted = value.item()
    if not isinstance(converted, int):  # which NumPy gives where the standard types have no equal
        return converted
    if not value.dtype.name.endswith("[ns]"):
        return value
    if converted % 1000 == 0:
        return value.astype(value.dtype.name.replace("[ns]", "[us]")).item()
    return str(value) if value.dtype.kind == "M" else seconds_of(converted)


def _from_pandas(value: Any) -> Any:
    match type(value).__name__:
        case "NaTType" | "NAType":
            return None
        case "Timestamp":
            fits = not value.nanosecond and MINYEAR <= value.year <= MAXYEAR
            return value.to_pydatetime() if fits else value.isoformat()
        case "Timedelta":
            return seconds_of(value.value) if value.nanoseconds else value.to_pytimedelta()
    return value


def seconds_of(nanoseconds: int) -> Decimal:
    return Decimal(f"{nanoseconds}e-9")
