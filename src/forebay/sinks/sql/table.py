"""A table as its database describes it, and rows held column by column."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from forebay.values import DEFAULT, ColumnType, Kind

Row: TypeAlias = dict[Any, Any]

_LONGEST_PREFIX = 64


class Column(NamedTuple):
    """What a sink needs to know of a column.

    Attributes:
        numbered: The database numbers the rows in it, so None there means that a row gives no value.
        made_as: The kind that `create=True` made it for, if it did. Only such a column is ever widened.
    """

    name: str
    type: ColumnType
    nullable: bool = True
    has_default: bool = False
    generated: bool = False
    numbered: bool = False
    made_as: str = ""

    @property
    def kind(self) -> Kind:
        return self.type.kind

    @property
    def required(self) -> bool:
        """Whether a new row must give it."""
        return not (self.nullable or self.has_default or self.generated)


class NameRules(NamedTuple):
    """How a database compares the names of columns, and which names are too long for it."""

    lower: Callable[[str], str]
    is_too_long: Callable[[str], bool] = lambda name: False

    def shortened(self, key: str) -> str:
        """The name of the column for a row's key. A digest keeps apart long keys that begin alike."""
        if not self.is_too_long(key):
            return key
        digest = hashlib.sha256(self.lower(key).encode(errors="surrogatepass")).hexdigest()[:8]
        names = (f"{key[:length]}_{digest}" for length in range(_LONGEST_PREFIX, -1, -1))
        return next(name for name in names if not self.is_too_long(name))


@dataclass(frozen=True)
class TableDefinition:
    """One reading of a table's definition. A table that `create=True` has yet to make has no columns.

    Attributes:
        sql: Its quoted, qualified name.
        columns: By their exact names.
        version: Changes whenever the definition does.
        unique: The columns of each unique index.
        merges: Repeats of a key may be merged before they are sent. Never so if it has triggers.
        copies: PostgreSQL's COPY would do all that an INSERT does.
    """

    name: str
    schema: str | None
    sql: str
    columns: dict[str, Column]
    names: NameRules
    version: object
    unique: tuple[frozenset[str], ...] = ()
    merges: bool = False
    copies: bool = False

    def fold(self, key: str) -> str:
        """Gives the same for all the keys that name one column."""
        return self.names.lower(self.names.shortened(key))

    def find(self, key: Any) -> Column | None:
        """The column that a row's key names: exactly, or else in another letter case or shortened."""
        if not isinstance(key, str):
            return None
        folded = self.fold(key)
        return self.columns.get(key) or self.columns.get(folded) or self._by_folded_name.get(folded)

    def unindexed(self, key: Sequence[str]) -> list[str]:
        """The columns of `key`, if the table has them all and no unique index matches them."""
        names = [column.name for name in key if (column := self.find(name))]
        return names if len(names) == len(key) and frozenset(names) not in self.unique else []

    @cached_property
    def _by_folded_name(self) -> dict[str, Column | None]:
        """None for a name that several columns share."""
        found: dict[str, Column | None] = {}
        for name, column in self.columns.items():
            found[self.fold(name)] = None if self.fold(name) in found else column
        return found


class Block(NamedTuple):
    """Consecutive rows, with one list of values for each column.

    A missing key is `DEFAULT`, or None where that is the column's default.
    """

    size: int
    columns: list[Column]
    values: list[list[Any]]

    @classmethod
    def of(cls, rows: Sequence[Row], columns: Iterable[Column]) -> Block:
        block = cls(len(rows), list(columns), [])
        for column in block.columns:
            try:
                block.values.append(list(map(itemgetter(column.name), rows)))  # twice as fast as get
            except KeyError:
                missing = DEFAULT if column.has_default else None
                block.values.append(list(map(dict.get, rows, repeat(column.name), repeat(missing))))
        return block


def blocks_alike(rows: Sequence[Row], columns: list[Column]) -> Iterator[Block]:
    """The rows in order, in blocks that hold no `DEFAULT`: such a column is left out of the block."""
    defaulted = {column.name for column in columns if column.has_default}
    if not defaulted or sum(map(len, rows)) == len(rows) * len(columns):
        yield Block.of(rows, columns)
        return
    for given, run in groupby(rows, defaulted.intersection):
        yield Block.of(list(run), (each for each in columns if each.name in given or not each.has_default))


def row_after_row(columns: Sequence[list[Any]]) -> list[Any]:
    """The values of some columns in one list, a row at a time."""
    width = len(columns)
    flat: list[Any] = [None] * sum(map(len, columns))
    for place, values in enumerate(columns):
        flat[place::width] = values
    return flat


def per_row(columns: Sequence[list[Any]]) -> list[Any]:
    """For each row, its values in some columns as one object: a tuple, or the value of a lone column."""
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def keys_of(rows: Sequence[Row]) -> list[Any]:
    """Every key, in the order first seen."""
    if len(set[Any]().union(*rows)) == len(rows[0]):
        return list(rows[0])
    merged: Row = {}
    for row in rows:
        merged |= row
    return list(merged)
