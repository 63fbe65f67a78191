"""Matching the keys of rows, and the names in a sink's options, to a table's columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import repeat
from typing import Any

from forebay.errors import Broken, Refusal
from forebay.model.spelling import spell
from forebay.rows import native, shown
from forebay.sinks.sql.table import Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.values import NUMERAL, SUMMABLE, Misfit, in_column, simplified

_MOST_NAMES_SHOWN = 50


def resolve(target: Target, table: TableDefinition, *, typed: bool) -> Target:
    """`target`, with its columns spelt as `table` spells them.

    Args:
        typed: The database's columns hold only their declared types, which is not so in SQLite.

    Raises:
        Broken: An option names a column that the table lacks, or that cannot serve it.
    """

    def spelt(option: str, name: str) -> str:
        if column := table.find(name):
            if option == "add" and typed and column.kind not in SUMMABLE:
                raise Broken(f"{spell('add=')} names column {shown(name)}, which does not hold numbers")
            return column.name
        # A key is never added to a table that exists: no row there would match, so all would be doubled.
        if target.create and (option != "key" or not table.columns):
            return name
        raise Broken(
            f"{spell(option + '=')} names {shown(name)}, but table {shown(table.name)} has no such "
            "column; check its spelling, or add the column"
        )

    return replace(
        target,
        key=tuple(spelt("key", name) for name in target.key),
        add=tuple(spelt("add", name) for name in target.add),
        newer=target.newer and spelt("newer", target.newer),
        extra_column=target.extra_column and spelt("extra_column", target.extra_column),
    )


def lay_out(
    rows: Sequence[Row], keys: Sequence[Any], table: TableDefinition, target: Target
) -> tuple[Sequence[Row], list[Column]]:
    """The rows with columns' exact names for keys, and the columns that they give. No row is changed.

    Args:
        keys: All that the rows have between them.
        target: As `resolve` gives it.

    Raises:
        Refusal: A row has a key that cannot be placed, or lacks a value that an option needs.
    """
    found = {key: table.find(key) for key in keys}
    unknown = [key for key, column in found.items() if column is None]
    if unknown and target.extra == "error" and not target.extra_column:
        raise _no_column(unknown, table)
    columns = {column.name: column for column in found.values() if column}
    if list(columns) != list(keys):
        rows = [_respelt(row, found, target.extra_column) for row in rows]
        if unknown and target.extra_column:
            columns[target.extra_column] = table.columns[target.extra_column]
    for name, column in list(columns.items()):
        # An upsert would give the existing row a new number, and PostgreSQL would refuse the NULL.
        if column.numbered and (target.updates or not column.nullable):
            rows = _without_none(rows, name)
            if not any(name in row for row in rows):
                del columns[name]
        if column.generated and name in columns:
            message = f"the database generates column {shown(name)}; leave that key out of the row"
            raise Refusal(message, code="column")

    if target.add and table.columns.keys().isdisjoint(target.add):
        raise Refusal(f"neither the row nor the table has a column that {spell('add=')} names", code="column")
    for name in target.add:
        if name in columns and set(map(type, map(dict.get, rows, repeat(name), repeat(0)))) != {int}:
            amount = partial(addend, name=name, takes_durations=columns[name].kind == "interval")
            rows = [row | {name: amount(row[name])} if name in row else row for row in rows]
    return rows, list(columns.values())


def addend(value: Any, name: str, *, takes_durations: bool = False) -> Any:
    """A value for the `add` column `name`, as a number, a duration or None."""
    with in_column(name):
        value = simplified(value)
        if value is None or takes_durations:
            return value
        if type(value) is str and NUMERAL.fullmatch(value):
            value = Decimal(value)
            return int(value) if value.as_tuple().exponent == 0 and value.adjusted() < 20 else value
        if type(value) not in (int, bool, float, Decimal) or not Decimal(value).is_finite():
            raise Misfit("a sum with something that is not a number", f"{spell('add=')} needs numbers")
        return +value if type(value) is bool else value


def _without_none(rows: Sequence[Row], name: str) -> Sequence[Row]:
    if set(map(type, map(dict.get, rows, repeat(name), repeat(0)))) <= {int, str}:
        return rows
    return [{key: v for key, v in row.items() if key != name or native(v) is not None} for row in rows]


def _respelt(row: Row, found: dict[Any, Column | None], extra_column: str | None) -> Row:
    respelt, extras = {}, {}
    for key, value in row.items():
        if (column := found[key]) is None:
            extras[key] = value
        elif column.name in respelt:
            message = f"two keys of a row differ only in case, and so name column {shown(column.name)}"
            raise Refusal(f"{message}; rename one", code="column")
        else:
            respelt[column.name] = value
    if extras and extra_column:
        own = {} if respelt.get(extra_column) is None else respelt[extra_column]
        if not isinstance(own, Mapping) or not extras.keys().isdisjoint(own):
            message = f"a row's extra keys cannot be merged with its own value for {shown(extra_column)}"
            raise Refusal(f"{message}; rename that key", code="column")
        respelt[extra_column] = {**own, **extras}
    return respelt


def _no_column(keys: list[Any], table: TableDefinition) -> Refusal:
    for key in keys:
        if not isinstance(key, str):
            message = f"a row has a key of type {type(key).__name__}; use text, to name a column"
            return Refusal(message, code="column")
    names = ", ".join(map(shown, keys[:_MOST_NAMES_SHOWN]))
    if len(keys) > _MOST_NAMES_SHOWN:
        names += f" and {len(keys) - _MOST_NAMES_SHOWN:,} more"
    what = f"column {names}; add it" if len(keys) == 1 else f"columns {names}; add them"
    ignore = spell('extra="ignore"')
    return Refusal(
        f"table {shown(table.name)} has no {what}, or pass {spell('create=True')}, {ignore} "
        f"or {spell('extra_column=')}",
        code="column",
    )
