"""What `create=True` does on a server: choosing a new column's type, and widening one that it made.

A column gets the narrowest kind that holds its values unaltered, and a comment that records that kind.
When a value arrives that it cannot hold so, an integer or float column becomes a decimal one, and the last
resort is text. A column without the comment was declared by someone else. It is never altered, and values
are converted to its type or refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from forebay.errors import Refusal
from forebay.sinks.sql.table import Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.times import parse_datetime
from forebay.sinks.sql.values import NUMERAL, addend, each, simplified

COMMENT = "made by forebay: "
UNDECIDED = "null"
"""The kind of a column that has had only NULLs. It is a text column until its first value arrives."""

_KINDS: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "float",
    Decimal: "decimal",
    date: "date",
    time: "time",
    datetime: "timestamp",
    timedelta: "interval",
    UUID: "uuid",
    bytes: "bytes",
    str: "text",
}
_ALWAYS_HELD: dict[str, type] = {"boolean": bool, "float": float, "text": str, "date": date, "uuid": UUID}
_NARROWEST_FIRST = [*list(_KINDS.values())[:-1], "timestamptz", "json"]


class Change(NamedTuple):
    """A column to add, or one to widen from the kind `was`."""

    name: str
    kind: str
    was: str | None = None


def wanted_keys(keys: Sequence[Any], table: TableDefinition, target: Target) -> dict[str, list[str]]:
    """The columns to add, each with the keys that name it."""
    names = [key for key in keys if isinstance(key, str)]
    if table.columns and (target.extra == "ignore" or target.extra_column):
        named = {table.fold(name) for name in (*target.add, target.newer) if name}
        names = [name for name in names if table.fold(name) in named]
    spellings: dict[str, list[str]] = {}
    for name in (*names, *filter(None, [target.extra_column])):
        if table.find(name) is None:
            spellings.setdefault(table.fold(name), []).append(name)
    if not spellings and not table.columns:
        raise Refusal("a row has no keys from which to make the table's columns; give it one", code="column")
    return {same[0]: same for same in spellings.values()}


def plan(
    table: TableDefinition,
    target: Target,
    rows: Sequence[Row],
    keys: Sequence[Any],
    examples: Mapping[str, Any],
    can_hold: Callable[[str, Any], bool],
) -> list[Change]:
    """The changes that let `table` hold `rows`.

    Args:
        can_hold: Whether this database's type for a kind has room for a value of that kind.
    """

    def named(name: str, *options: str | None) -> bool:
        return table.fold(name) in {table.fold(option) for option in options if option}

    def values_of(name: str, spellings: Sequence[str]) -> list[Any]:
        values = [value for key in spellings for row in rows if (value := row.get(key)) is not None]
        column = Column(name, "any")
        if named(name, *target.add):
            values = [addend(value, column) for value in values] or [0]
        elif not _KINDS.keys() >= set(map(type, values)):
            values = each(lambda value, _: simplified(value), values, column)
            values = [value for value in values if value is not None]
        return _as_compared(values) if named(name, target.newer) else values

    def first_to_hold(kinds: Sequence[str], values: list[Any]) -> str:
        held = (kind for kind in kinds if all(_holds(kind, v) and can_hold(kind, v) for v in values))
        return next(held, "text")

    def new_kind(name: str, values: list[Any]) -> str:
        if named(name, target.extra_column):
            return "json"
        if examples.get(name) is not None:
            values = [examples[name], *values]
            values = _as_compared(values) if named(name, target.newer) else values
        present = set(map(_kind_of, values))
        if present & {"integer", "float"}:
            present.add("decimal")
        if "float" in present:
            present.discard("integer")  # though 1.0 would fit, the next is unlikely to
        return first_to_hold([k for k in _NARROWEST_FIRST if k in present], values) if values else UNDECIDED

    changes = [
        Change(name, new_kind(name, values_of(name, spellings)))
        for name, spellings in wanted_keys(keys, table, target).items()
    ]
    for column, spellings in _widenable(keys, table):
        was, values = column.made_as, values_of(column.name, spellings)
        if was == UNDECIDED:
            kind = new_kind(column.name, values)
        elif set(map(type, values)) <= {_ALWAYS_HELD.get(was)} or (was == "integer" and _are_bigints(values)):
            continue
        elif was == "date" and named(column.name, target.newer) and datetime in map(type, values):
            kind = "timestamp"
        else:
            values = [value for value in values if type(value) is not bytes]  # text would refuse them too
            kind = first_to_hold([was, "decimal"] if was in ("integer", "float") else [was], values)
        # Text can be neither added to nor compared, so there a stray value is refused.
        if kind != was and not (kind == "text" and named(column.name, *target.add, target.newer)):
            changes.append(Change(column.name, kind, was))
    return changes


def key_among(changes: Sequence[Change], table: TableDefinition, target: Target) -> list[str]:
    """The names of those `changes` that are to the key's columns, in the key's order."""
    names = {table.fold(change.name): change.name for change in changes}
    return [names[table.fold(name)] for name in target.key if table.fold(name) in names]


def made_as(comment: str | None, declared: str, types: Mapping[str, str]) -> str:
    """The kind in a column's comment, unless someone has since given the column another type."""
    kind = (comment or "").removeprefix(COMMENT)
    return kind if kind != comment and types.get(kind, "").lower() == declared.lower() else ""


def _widenable(keys: Sequence[Any], table: TableDefinition) -> Iterator[tuple[Column, list[str]]]:
    spellings: dict[str, list[str]] = {}
    for key in keys:
        if (column := table.find(key)) and column.made_as not in ("", "text", "json", "bytes"):
            spellings.setdefault(column.name, []).append(key)
    return ((table.columns[name], same) for name, same in spellings.items())


def _kind_of(value: Any) -> str:
    if type(value) in (datetime, time) and value.tzinfo is not None:
        return "timestamptz" if type(value) is datetime else "text"
    return _KINDS.get(type(value), "json")


def _are_bigints(values: list[Any]) -> bool:
    return set(map(type, values)) == {int} and min(values) >= -(2**63) and max(values) < 2**63


def _holds(kind: str, value: Any) -> bool:
    """Whether a column of `kind` would give back a value equal to `value`."""
    own = _kind_of(value)
    if own == "float" and math.isnan(value):
        return True  # it is stored or refused, and widens nothing
    if kind == "integer":
        return (own == "integer" and _are_bigints([value])) or (own == "float" and _is_small_whole(value))
    if kind == "float":
        return own == "float" or (own == "integer" and abs(value) <= 2**53)
    if kind == "decimal":
        return own in ("integer", "float", "decimal")
    if kind == "json":
        return own != "bytes"
    # Rows that have been through JSON hold their times and UUIDs as text.
    return own == kind or (own == "text" and _kind_of(_parsed(value)) == kind)


def _is_small_whole(value: float) -> bool:
    return value.is_integer() and abs(value) <= 2**53


def _as_compared(values: list[Any]) -> list[Any]:
    """What chooses the type of the column for `newer`. As text, times and numbers would be out of order."""
    values = list(map(_parsed, values))
    times = [value for value in values if isinstance(value, date)]
    for text in (value for value in values if type(value) is str):
        with suppress(ValueError):
            times.append(parse_datetime(text))
    return [datetime.min] if len(set(map(_kind_of, times))) > 1 else times or values


def _parsed(value: Any) -> Any:
    """The number, time or UUID that some text spells in the standard way, or else `value`."""
    if type(value) is not str:
        return value
    if NUMERAL.fullmatch(value):
        return Decimal(value)
    with suppress(ValueError):
        if value[4:5] == "-":
            return date.fromisoformat(value) if len(value) == 10 else datetime.fromisoformat(value)
        if value[2:3] == ":":
            return time.fromisoformat(value)
        if str(UUID(value)) == value:
            return UUID(value)
    return value
