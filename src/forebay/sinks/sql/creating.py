"""What `create=True` does on a server: choosing a new column's type, and widening one that it made.

`values.inference` chooses the kind, and a comment on the column records it. A column without that comment was
declared by someone else. It is never altered, and values are converted to its type or refused.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from itertools import repeat
from typing import Any, NamedTuple, cast

from forebay.errors import Refusal
from forebay.model.spelling import spell
from forebay.rows import shown
from forebay.rows.scalars import STANDARD_SCALARS
from forebay.sinks.sql.layout import addend
from forebay.sinks.sql.table import Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.values import (
    NUMERAL,
    Kind,
    Misfit,
    declared_kind,
    in_column,
    is_code,
    naming_column,
    narrowest,
    parse_date,
    simplified,
    sorts_of,
    widened,
)

log = logging.getLogger("forebay")

COMMENT = "made by forebay: "
UNDECIDED = "null"
"""The kind of a column that has had only NULLs. It is a text column until its first value arrives."""


class Change(NamedTuple):
    """A column to add, or one to widen from the kind `was`. If `declared`, it is never widened again."""

    name: str
    kind: str
    was: str | None = None
    declared: bool = False

    @property
    def comment(self) -> str:
        return "" if self.declared else COMMENT + self.kind


class MadeColumns:
    """What one sink's sessions share about the columns that `create=True` makes.

    Attributes:
        examples: For some columns that may be new, a value that they must hold.
        widenings: A sentence for each column that has been widened while the sink has been writing.
    """

    def __init__(self) -> None:
        self.examples: dict[str, Any] = {}
        self.widenings: list[str] = []
        self._kinds: dict[str, str] = {}

    def note(self, table: TableDefinition) -> None:
        """Log the widenings that a committed definition shows. One that is rolled back is never seen here."""
        for name, column in table.columns.items():
            was, kind = self._kinds.get(name, ""), column.made_as or column.kind
            self._kinds[name] = column.made_as
            if was not in ("", UNDECIDED, kind) and kind in ("decimal", "text", "timestamp"):
                self.widenings.append(message := f"widened column {shown(name)} from {was} to {kind}")
                log.warning("table %s: %s", shown(table.name), message)


def declared_as(name: str, table: TableDefinition, target: Target) -> Kind | None:
    """The kind that `types=` gives the column `name`."""
    return next((kind for given, kind in target.types.items() if table.fold(given) == table.fold(name)), None)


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
    return {table.names.shortened(same[0]): same for same in spellings.values()}


def plan(
    table: TableDefinition,
    target: Target,
    rows: Sequence[Row],
    keys: Sequence[Any],
    examples: Mapping[str, Any],
    holds_decimal: Callable[[Any], bool],
) -> list[Change]:
    """The changes that let `table` hold `rows`.

    Args:
        holds_decimal: Whether this database's type for decimals has room for a number.
    """

    def named(name: str, *options: str | None) -> bool:
        return table.fold(name) in {table.fold(option) for option in options if option}

    def values_of(name: str, spellings: Sequence[str]) -> list[Any]:
        values = [value for key in spellings for row in rows if (value := row.get(key)) is not None]
        if named(name, *target.add):
            values = [addend(value, name) for value in values] or [0]
        elif not STANDARD_SCALARS.issuperset(map(type, values)):
            with in_column(name):
                values = [value for value in map(simplified, values) if value is not None]
        return _as_compared(values) if named(name, target.newer) else values

    def with_room(kind: str, values: list[Any]) -> str:
        numbers = (value for value in values if type(value) is not bytes)
        return "text" if kind == "decimal" and not all(map(holds_decimal, numbers)) else kind

    def new_kind(name: str, spellings: Sequence[str], values: list[Any]) -> str:
        if named(name, target.extra_column):
            return "json"
        if declared := declared_as(name, table, target):
            return declared_kind(declared, values)
        if given := [examples[key] for key in {name, *spellings} if examples.get(key) is not None]:
            values = [*given, *values]
            values = _as_compared(values) if named(name, target.newer) else values
        return with_room(narrowest(sorts_of(values)) or UNDECIDED, values)

    changes = []
    for name, spellings in wanted_keys(keys, table, target).items():
        kind = new_kind(name, spellings, values_of(name, spellings))
        changes.append(Change(name, kind, declared=declared_as(name, table, target) is not None))
    for column, spellings in _widenable(keys, table):
        was, values = column.made_as, values_of(column.name, spellings)
        declared = declared_as(column.name, table, target)
        if was == UNDECIDED:
            kind = new_kind(column.name, spellings, values)
        elif declared:
            is_wider = declared == "text" or (declared == "decimal" and was in ("integer", "float"))
            kind = declared if is_wider else was
        elif was == "float" and set(map(type, values)) <= {float}:
            continue  # a short cut, since `sorts_of` would look at each float
        elif was == "date" and named(column.name, target.newer) and datetime in map(type, values):
            kind = "timestamp"
        else:
            kind = with_room(widened(cast(Kind, was), sorts_of(values)), values)
        # Text can be neither added to nor compared, so an `add` or `newer` column refuses a stray value.
        if kind != was and not (kind == "text" and named(column.name, *target.add, target.newer)):
            changes.append(Change(column.name, kind, was, declared is not None))
    return changes


def refuse_codes(table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any]) -> None:
    """For a sink that may not widen: a column's type was only a guess, so it must not turn "007" into 7."""
    for column, spellings in _widenable(keys, table):
        for key in spellings if column.made_as in ("integer", "float", "decimal") else ():
            values = list(map(dict.get, rows, repeat(key)))
            if str in set(map(type, values)) and any(type(v) is str and is_code(v.strip()) for v in values):
                remedy = f"pass {spell('create=True')} to widen it"
                raise naming_column(Misfit("text that a number would alter", remedy), column.name)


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


def _as_compared(values: list[Any]) -> list[Any]:
    """The values that choose the `newer` column's type. As text, times and numbers would be out of order."""
    values = list(map(_number_or_time, values))
    times = [value for value in values if isinstance(value, date)]
    # Dates, naive times and times with an offset can share only a timestamp column.
    return [datetime.min] if len(sorts_of(times)) > 1 else times or values


def _number_or_time(value: Any) -> Any:
    if type(value) is str:
        with suppress(ValueError):
            return Decimal(value) if NUMERAL.fullmatch(value) else parse_date(value)
    return value
