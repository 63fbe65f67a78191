"""A table as its database describes it, and rows laid out in its columns."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from forebay.errors import BadItem

Row: TypeAlias = dict[Any, Any]


class Default:
    """Stands for a missing value, in a column that has a default."""


DEFAULT = Default()


class Column(NamedTuple):
    name: str
    kind: str = ""
    """As much of its type as decides how a value is sent."""
    has_default: bool = False
    generated: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    sql: str
    """Its quoted, qualified name."""
    columns: dict[str, Column]
    """By `fold` of their names."""
    fold: Callable[[str], str]
    """Gives the same for names that the database takes to be the same."""
    ledger_sql: str
    has_ledger: bool
    traits: frozenset[str] = frozenset()
    """Whatever else its session needs to know."""

    def column(self, key: Any, remedy: str) -> Column:
        if not isinstance(key, str):
            raise BadItem(f"a row has a key of type {type(key).__name__}; use text, to name a column")
        column = self.columns.get(self.fold(key))
        if column is None:
            raise BadItem(f"table {shown(self.name)} has no column {shown(key)}; {remedy}")
        if column.generated:
            raise BadItem(f"the database generates column {shown(key)}; leave that key out of the row")
        return column


class Block(NamedTuple):
    """Consecutive rows, column by column."""

    size: int
    columns: list[Column]
    values: list[list[Any]]
    """One list for each column. A missing key is `DEFAULT`, or None where that is the default."""

    def flat(self, convert: Callable[[Column, list[Any]], list[Any]]) -> list[Any]:
        """The values row after row, once each column's have been through `convert`."""
        width = len(self.columns)
        flat: list[Any] = [None] * (width * self.size)
        for place, column in enumerate(self.columns):
            flat[place::width] = convert(column, self.values[place])
        return flat


class Layout:
    """Which column each key of some rows goes to."""

    def __init__(self, rows: Sequence[Row], keys: Iterable[Any], table: Table, remedy: str) -> None:
        self.columns = {key: table.column(key, remedy) for key in keys}
        self.rows = rows
        if len(set(self.columns.values())) < len(self.columns):
            self.rows = [self._respelt(row) for row in rows]
            self.columns = {column.name: column for column in self.columns.values()}

    def blocks(self, alike_in: Callable[[Column], bool] | None = None) -> Iterator[Block]:
        """The rows in order, in blocks within which each `alike_in` column is always or never given."""
        telling = {key for key, column in self.columns.items() if alike_in and alike_in(column)}
        if not telling or all_have(self.rows, len(self.columns)):
            yield self._block(self.rows, self.columns)
            return
        for given, run in groupby(self.rows, telling.intersection):
            yield self._block(list(run), [key for key in self.columns if key in given or key not in telling])

    def _block(self, rows: Sequence[Row], keys: Iterable[Any]) -> Block:
        block = Block(len(rows), [], [])
        for key in keys:
            column = self.columns[key]
            missing = DEFAULT if column.has_default else None
            block.columns.append(column)
            try:
                block.values.append(list(map(itemgetter(key), rows)))  # twice as fast as get
            except KeyError:
                block.values.append(list(map(dict.get, rows, repeat(key), repeat(missing))))
        return block

    def _respelt(self, row: Row) -> Row:
        respelt = {}
        for key, value in row.items():
            name = self.columns[key].name
            if name in respelt:
                raise BadItem(
                    f"two keys of a row differ only in case, and so name column {shown(name)}; rename one"
                )
            respelt[name] = value
        return respelt


def keys_of(rows: Sequence[Row]) -> list[Any]:
    """Every key, in the order first seen."""
    if len(set[Any]().union(*rows)) == len(rows[0]):
        return list(rows[0])
    merged: Row = {}
    for row in rows:
        merged |= row
    return list(merged)


def all_have(rows: Sequence[Row], count: int) -> bool:
    """Whether each row has all of the `count` keys that they have between them."""
    return sum(map(len, rows)) == len(rows) * count


def quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, mark * 2) + mark


def shown(name: str) -> str:
    """A name from a row, made fit for a message."""
    return json.dumps(name if len(name) <= 80 else name[:80] + "...", ensure_ascii=not name.isprintable())
