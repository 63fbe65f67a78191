"""The upsert rule, and arranging a batch of upserts by merging repeats of a key and sorting by key.

The rule, for a row that meets a stored row with the same key:

- An `add` column always gets the sum, in which NULL counts as nothing.
- Each other column that the row gives is set, and the rest are left alone.
- With `newer`, those other columns are not set if the row's value there is older. An equal value wins, and
  any value beats NULL.
- A row that is a delete removes the stored row, on the same condition.

`update_for` is its only statement in code. It is given `Operators`, which build SQL or work on values.

What must stay true of `arrange`: writing the arranged rows one after another leaves the table as writing the
original rows would. So rows whose keys may be equal in the database (see `keys`) keep their order, and two
rows are merged only if Python can be sure of the result. Otherwise both are sent, and the database decides.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

from forebay.sinks.sql.keys import ranks_of
from forebay.sinks.sql.table import Row, per_row
from forebay.sinks.sql.target import Target
from forebay.values import comparable

ZONED_TIME = "^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]+)?(Z|[+-][0-9]{2}:[0-9]{2})$"
"""In a server's text column, two values for `newer` that match this are compared as instants."""

_EXACT = frozenset({int, str, bytes, UUID, date})
"""Types whose equal values are spelt alike. Not so 1.0 and 1.00, or one instant in two zones."""


class Operators(NamedTuple):
    """The rule's two operations. Each takes the stored value and then the given one."""

    total: Callable[[Any, Any], Any]
    not_older: Callable[[Any, Any], Any]


class Update(NamedTuple):
    """What a row does to the stored row: it sets the `sums`, and the `values` if `condition` holds."""

    sums: dict[str, Any]
    values: dict[str, Any]
    condition: Any = True

    def changes(self) -> Row:
        """For an update that was worked out from values, and not as SQL."""
        return self.sums | self.values if self.condition else self.sums


def update_for(
    stored: Mapping[str, Any], given: Mapping[str, Any], target: Target, operators: Operators
) -> Update:
    """The rule. Of the `stored` row it reads only the columns that `add` and `newer` name."""
    sums = {name: operators.total(stored[name], given[name]) for name in target.add if name in given}
    values = {name: value for name, value in given.items() if name not in sums and name not in target.key}
    if target.newer is None:
        return Update(sums, values)
    return Update(sums, values, operators.not_older(stored[target.newer], given[target.newer]))


def _total(stored: Any, given: Any) -> Any:
    return given if stored is None else stored if given is None else stored + given


def _not_older_on_server(stored: Any, given: Any) -> bool:
    if type(stored) is type(given) is str and re.match(ZONED_TIME, stored) and re.match(ZONED_TIME, given):
        return bool(comparable(given) >= comparable(stored))
    return stored is None or bool(given >= stored)


def _not_older_in_sqlite(stored: Any, given: Any) -> bool:
    """SQLite keeps times and decimals as text. This raises if only one of the two is a time or a number."""
    if stored is not None and str in (type(stored), type(given)):
        stored, given = comparable(stored), comparable(given)
    return stored is None or bool(given >= stored)


SERVER_VALUES = Operators(_total, _not_older_on_server)
SQLITE_VALUES = Operators(_total, _not_older_in_sqlite)


def arrange(rows: Sequence[Row], target: Target, *, merge: bool) -> list[Row]:
    """The rows in the order in which every writer locks them. They must be spelt as `target` is.

    Args:
        merge: Fold repeats of a key into one row. A trigger would notice that.
    """
    if merge and not target.newer and (lasts := _last_of_each(rows, target)):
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


def sum_repeats(rows: Sequence[Row], target: Target) -> Sequence[Row]:
    """If the rows only add to counters, one row for each key. New keys are still inserted in order."""
    only_adds = target.add and not target.newer and rows[0].keys() <= {*target.key, *target.add}
    return (_last_of_each(rows, target) if only_adds else None) or rows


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
    return per_row([ranks_of(list(map(dict.get, rows, repeat(name)))) for name in key])


def _last_of_each(rows: Sequence[Row], target: Target) -> list[Row] | None:
    """A fast way to merge rows that all give the same columns: each key's last row, with the key's sums.

    It gives None if it cannot be sure.
    """
    width = len(rows[0]) if rows else 0
    if sum(map(len, rows)) != width * len(rows) or len(set[Any]().union(*rows)) != width:
        return None
    if not rows or not rows[0].keys() >= set(target.key):
        return None
    columns = [list(map(itemgetter(name), rows)) for name in target.key]
    amounts = {name: list(map(itemgetter(name), rows)) for name in target.add if name in rows[0]}
    if not all(_EXACT.issuperset(map(type, column)) for column in columns):
        return None
    if not all(set(map(type, column)) == {int} for column in amounts.values()):
        return None
    keys = per_row(columns)
    places = list(dict(zip(keys, range(len(rows)), strict=True)).values())  # in the order of first rows
    if width > len(columns) + len(amounts):
        places.sort()  # if only the database finds two keys equal, the later row must still win
    lasts = [rows[place] for place in places]
    for name, column in amounts.items():
        totals = dict.fromkeys(keys, 0)
        for key, amount in zip(keys, column, strict=True):
            totals[key] += amount
        lasts = [row | {name: totals[keys[place]]} for row, place in zip(lasts, places, strict=True)]
    return lasts


def _merged(earlier: Row, later: Row, target: Target) -> Row | None:
    """One row that does what these two do, or None if that is not certain."""
    if not all(_same(earlier.get(name), later.get(name)) for name in target.key):
        return None
    for name in filter(later.__contains__, target.add):
        # A new row that leaves the column out starts from its default. The column may round each fraction,
        # and floats do not add up as a decimal column does.
        if type(earlier.get(name)) is not int or type(later[name]) is not int:
            return None
    if target.newer and not _python_can_order(earlier[target.newer], later[target.newer]):
        return None
    update = update_for(earlier, later, target, SERVER_VALUES)
    # The stored row may be newer than `earlier` and not than `later`, and then gets only what `later` gives.
    if target.newer and update.condition and not earlier.keys() <= {*later, *target.add}:
        return None
    return earlier | update.changes()


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) in _EXACT:
        return bool(one == other)
    return type(one) in (datetime, Decimal, float) and str(one) == str(other)


def _python_can_order(one: Any, other: Any) -> bool:
    """Whether Python compares the two as the database will."""
    if type(one) is not type(other) or one != one or other != other:
        return False
    if type(one) is datetime:
        # Python compares two times of one zone by their digits, though an hour may repeat there.
        offsets = one.utcoffset(), other.utcoffset()
        return None not in offsets and (one.tzinfo is not other.tzinfo or offsets[0] == offsets[1])
    return type(one) in (int, float, date)
