"""Choosing the kind of a new column from its values, and widening it for later ones.

Each value has a *sort*, such as "integer" or "date text". A column gets the narrowest kind that gives back
values of all its sorts unaltered, and the last resort is text. Sets of sorts can be joined, so the values may
come a chunk or a file at a time.

A string in a row is text. A CSV cell has no type of its own, so `read_cell` first gives it one. If its column
turns out to be text, the cell itself is stored, and not what was read from it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from forebay.values.column_type import Kind, Spelling, integers
from forebay.values.numbers import BOOLEANS, is_code, plain_number
from forebay.values.times import nanoseconds, parse_date

_HOLDS: dict[Kind, set[str]] = {
    "boolean": {"boolean"},
    "integer": {"integer", "long integer", "whole float"},
    "float": {"integer", "whole float", "float"},
    "decimal": {"integer", "long integer", "whole float", "float", "decimal"},
    # Rows that have been through JSON hold their times and UUIDs as text.
    "date": {"date", "date text"},
    "time": {"time", "time text"},
    "timestamp": {"timestamp", "timestamp text"},
    "timestamptz": {"timestamptz", "timestamptz text"},
    "uuid": {"uuid", "uuid text"},
    "interval": {"interval"},
    "bytes": {"bytes"},
}
"""The sorts that each kind gives back unaltered, narrowest kind first. JSON holds all but bytes."""

_SORTS: dict[type, str] = {
    bool: "boolean",
    Decimal: "decimal",
    date: "date",
    timedelta: "interval",
    UUID: "uuid",
    bytes: "bytes",
}
"""The types whose values all have one sort."""

DECLARABLE: tuple[Kind, ...] = ("text", "integer", "decimal", "float", "boolean", "date", "timestamp", "json")
"""The kinds that `types=` may give a column."""

EXAMPLES: dict[Kind, Any] = {
    "text": "",
    "integer": 0,
    "decimal": Decimal(0),
    "float": 0.0,
    "boolean": False,
    "date": date(2000, 1, 1),
    "timestamp": datetime(2000, 1, 1),
    "timestamptz": datetime(2000, 1, 1, tzinfo=UTC),
}
"""For each kind that a cell can have, a value for which `narrowest` chooses that kind."""

_FLOAT_INTEGERS = 2**53
_LEAST, _GREATEST = integers(64)


def sorts_of(values: list[Any]) -> set[str]:
    """The sorts of some simplified values. None has no sort."""
    types = set(map(type, values)) - {type(None)}
    sorts = set()
    for each in types:
        if each in _SORTS:
            sorts.add(_SORTS[each])
            continue
        alike: list[Any] = [value for value in values if type(value) is each]
        if each is datetime:
            sorts |= {"timestamp" if value.tzinfo is None else "timestamptz" for value in alike}
            continue
        # The largest integers on either side decide for those between them.
        for sort in map(_sort_of, (min(alike), max(alike)) if each is int else alike):
            sorts.add(sort)
            if sort in ("text", "json"):
                break  # no other value of this type can change the column's kind
    return sorts


def narrowest(sorts: Set[str]) -> Kind | None:
    """The kind of a new column, or None if there is no value to go by."""
    if not sorts:
        return None
    if "json" in sorts:
        return "text" if "bytes" in sorts else "json"
    if all(sort.endswith("text") for sort in sorts):
        return "text"
    # A float that happens to be whole, or NaN, is likely to be followed by a fraction.
    floats = {"float" if sort in ("whole float", "nan") else sort for sort in sorts}
    for candidate in floats, sorts - {"nan"}:
        for kind, held in _HOLDS.items():
            if candidate <= held:
                return kind
    return "text"


def widened(kind: Kind, sorts: Set[str]) -> Kind:
    """The kind that holds both what a column of `kind` may have already, and values of `sorts`."""
    sorts = sorts - {"nan", "bytes"}  # a column stores these or refuses them, and text would refuse them too
    if kind not in _HOLDS or kind == "bytes" or sorts <= _HOLDS[kind]:
        return kind
    return "decimal" if _HOLDS[kind] | sorts <= _HOLDS["decimal"] else "text"


def check_types(types: object) -> dict[str, Kind]:
    """The option `types`, which maps the names of columns to `DECLARABLE` kinds. Raises `ValueError`."""
    if types is None:
        return {}
    if not isinstance(types, Mapping) or not all(isinstance(name, str) and name for name in types):
        raise ValueError(f'types must map names of columns to types, as in {{"zip": "text"}}, not {types!r}')
    for name, kind in types.items():
        if kind not in DECLARABLE:
            raise ValueError(f"the type of {name!r} is {kind!r}; choose from {', '.join(DECLARABLE)}")
    return dict(types)


def declared_kind(kind: Kind, values: list[Any]) -> Kind:
    """The kind to make for a column that `types=` declares. A timestamp has a zone if its first time does."""
    for value in values if kind == "timestamp" else ():
        with suppress(ValueError):
            moment = parse_date(value) if type(value) is str else value
            if isinstance(moment, datetime):
                return "timestamp" if moment.tzinfo is None else "timestamptz"
    return kind


def read_cell(cell: str, spelling: Spelling) -> Any:
    """The number, boolean, date or timestamp that a cell spells, if that loses nothing. Else the cell."""
    text = cell.strip()
    if text.lower() in ("true", "false"):  # other words for booleans are also names, such as NO and Y
        return BOOLEANS[text.lower()]
    if plain := plain_number(text, spelling.mark or "."):
        is_doubtful = spelling.mark is None and "," in text and plain_number(text, ",")
        number = None if is_doubtful or is_code(text) else _lossless_number(plain)
        return cell if number is None else number
    with suppress(ValueError):
        if not nanoseconds(text):
            return parse_date(text, spelling.order)
    return cell


def _lossless_number(numeral: str) -> int | float | Decimal | None:
    exact = Decimal(numeral)
    if numeral.removeprefix("-").isdigit():
        return int(exact) if _LEAST <= exact <= _GREATEST else None  # a longer integer is likely an id
    nearest = float(exact)
    if math.isinf(nearest) or (exact and not nearest):
        return None
    return nearest if Decimal(repr(nearest)) == exact else exact


def _sort_of(value: Any) -> str:
    if type(value) is int:
        if abs(value) <= _FLOAT_INTEGERS:
            return "integer"
        return "long integer" if _LEAST <= value <= _GREATEST else "decimal"
    if type(value) is float:
        if value.is_integer() and abs(value) <= _FLOAT_INTEGERS:
            return "whole float"
        return "nan" if math.isnan(value) else "float"
    if type(value) is datetime:
        return "timestamp" if value.tzinfo is None else "timestamptz"
    if type(value) is time:
        return "time" if value.tzinfo is None else "text"
    if type(value) is str:
        meant = _as_json_spells(value)
        return "text" if meant is None else f"{_sort_of(meant)} text"
    return _SORTS.get(type(value), "json")


def _as_json_spells(text: str) -> date | time | UUID | None:
    """The value for which `to_json` would write this text."""
    with suppress(ValueError):
        if nanoseconds(text):
            return None  # no column for times would keep them
        if text[4:5] == "-" and text[7:8] == "-":
            return parse_date(text)
        if text[2:3] == ":":
            return time.fromisoformat(text)
        if str(UUID(text)) == text:
            return UUID(text)
    return None
