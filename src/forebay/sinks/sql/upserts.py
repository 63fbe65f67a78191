"""Arranging a batch of upserts: merging the rows that repeat a key, and sorting them by key.

What must stay true: writing the arranged rows one after another leaves the table as writing the original
rows would. So rows whose keys may be equal in the database (see `keys`) keep their order, and two rows are
merged only if Python can be sure of the result. Otherwise both are sent, and the database decides.

The rule for one row that meets an existing one:

- With `newer`, it is skipped if its value there is older. An equal value wins, and any value beats NULL.
  A row with no value there is refused.
- Each column that it gives is set, and the others are left alone.
- An `add` column gets the sum, in which NULL counts as nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any
from uuid import UUID

from forebay.sinks.sql.keys import rank
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.target import Target

_EXACT = frozenset({int, str, bytes, UUID, date})
"""Types whose equal values are spelt alike. Not so 1.0 and 1.00, or one instant in two zones."""


def arrange(rows: Sequence[Row], target: Target, *, merge: bool) -> list[Row]:
    """The rows in the order in which every writer locks them. They must be spelt as `target` is.

    Args:
        merge: Fold repeats of a key into one row. A trigger would notice that.
    """
    if merge and not target.add and not target.newer and (lasts := _last_of_each(rows, target.key)):
        rows, merge = lasts, False
    ranks = _ranks(rows, target.key)
    ordered = [rows[place] for place in sorted(range(len(rows)), key=ranks.__getitem__)]
    if not merge:
        return ordered
    arranged: list[Row] = []
    for row in ordered:
        if arranged and (merged := _merged(arranged[-1], row, target)) is not None:
            arranged[-1] = merged
        else:
            arranged.append(row)
    return arranged


def statements(rows: Sequence[Row], target: Target, *, repeats: bool) -> Iterator[list[Row]]:
    """Consecutive rows that one statement can upsert: they give the same columns.

    Args:
        repeats: A statement may meet a key twice, which PostgreSQL forbids.
    """
    for _, group in groupby(rows, dict.keys):
        alike, first, seen = list(group), 0, set[Any]()
        for place, ranks in enumerate(() if repeats else _ranks(alike, target.key)):
            if ranks in seen:
                yield alike[first:place]
                first, seen = place, set()
            seen.add(ranks)
        yield alike[first:]


def _ranks(rows: Sequence[Row], key: Sequence[str]) -> list[Any]:
    """For each row, something that sorts and compares as the ranks of its key do."""
    columns = [list(map(dict.get, rows, repeat(name))) for name in key]
    columns = [values if set(map(type, values)) == {int} else list(map(rank, values)) for values in columns]
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _last_of_each(rows: Sequence[Row], key: Sequence[str]) -> list[Row] | None:
    """A fast way to merge rows that all give the same columns. It gives None if it cannot be sure."""
    width = len(rows[0]) if rows else 0
    if sum(map(len, rows)) != width * len(rows) or len(set[Any]().union(*rows)) != width:
        return None
    if not rows or not rows[0].keys() >= set(key):
        return None
    columns = [list(map(itemgetter(name), rows)) for name in key]
    if not all(_EXACT.issuperset(map(type, column)) for column in columns):
        return None
    keys = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
    last_places = dict(zip(keys, range(len(rows)), strict=True))
    return [rows[place] for place in sorted(last_places.values())]


def _merged(earlier: Row, later: Row, target: Target) -> Row | None:
    """One row that does what these two do, or None if that is not certain."""
    if not all(_same(earlier.get(name), later.get(name)) for name in target.key):
        return None
    if target.newer:
        # The table's row may be newer than one of the two and not the other.
        before, after = (_comparable(row.get(target.newer)) for row in (earlier, later))
        if target.add or before is None or type(before) is not type(after):
            return None
        if after < before:
            return earlier
        return later if later.keys() >= earlier.keys() else None
    merged = earlier | later
    for name in target.add:
        if name in earlier and name in later:
            # The column may round each fraction, and floats do not add up as a decimal column does.
            if type(earlier[name]) is not int or type(later[name]) is not int:
                return None
            merged[name] += earlier[name]
    return merged


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) in _EXACT:
        return bool(one == other)
    return type(one) in (datetime, Decimal, float) and str(one) == str(other)


def _comparable(value: Any) -> Any:
    """`value` in a form that Python orders as the database will, or None."""
    if type(value) is datetime:
        return None if value.utcoffset() is None else value.astimezone(UTC)
    return value if type(value) in (int, float, date) and value == value else None
