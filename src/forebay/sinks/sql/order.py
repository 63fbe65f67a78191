"""The order in which `Tables` sends a batch's rows.

Each table's rows are sent together, which is fast, but the tables must end as if the items had been applied
one by one. So the batch is cut into *parts* wherever the order would show, and each part is sent table by
table: parents first, or last for deletes. There is a cut:

- between a delete and a row that is no delete, since a delete can cascade or be refused because of any row;
- before an item that gives a parent which an earlier item refers to;
- before an item that changes which parent an earlier item's row refers to, or the two rows might be merged;
- before an item that deletes a child, if an earlier item has deleted a parent.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count, groupby, repeat
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from forebay.sinks.sql.keys import ranks_of
from forebay.sinks.sql.table import Row, per_row
from forebay.sinks.sql.table_writer import TableWriter
from forebay.values import DEFAULT, Default

Items: TypeAlias = defaultdict[TableWriter, dict[int, int]]
"""For some rows of each writer: by the row's place among that writer's rows, the place of its item."""


class ForeignKey(NamedTuple):
    """Each of `columns` pairs a name in the child's rows with the name in the parent's that it refers to."""

    child: TableWriter
    parent: TableWriter
    columns: list[tuple[str, str]]


class Part(NamedTuple):
    """Rows that may be sent table by table. `places` says which of each writer's rows they are."""

    deletes: bool
    places: Mapping[TableWriter, Sequence[int]]


def foreign_keys(child: TableWriter, writers: Iterable[TableWriter]) -> list[ForeignKey]:
    """Ask the database which of the tables of `writers` the table of `child` refers to."""
    backend, scope = child.backend, child.scope()
    if not backend.has_dialect:
        return []
    parents = {writer: writer.target.table.lower() for writer in writers}
    constraints = defaultdict(list)
    for name, table, *pair in backend.execute(backend.dialect.foreign_keys(scope.schema, scope.name)):
        constraints[name, table.lower()].append(pair)
    return [
        ForeignKey(
            child, parent, [(child.name_in_rows(own), parent.name_in_rows(other)) for own, other in pairs]
        )
        for (_, table), pairs in constraints.items()
        for parent in parents
        if parents[parent] == table
    ]


def parts(
    rows: Mapping[TableWriter, Sequence[Row]],
    order: Sequence[tuple[int, TableWriter]],
    keys: Sequence[ForeignKey],
) -> Iterator[Part]:
    """Cut a batch.

    Args:
        rows: Each writer's rows, as its `prepare` gave them.
        order: For each row, in the order in which they were routed, the place of its item and its writer.
    """
    references = [_References(key, rows) for key in keys if key.child in rows]
    for deletes, items in _runs(rows, order):
        if deletes:
            parents = {item for key in keys for item in items[key.parent].values()}
            children = {item for key in keys for item in items[key.child].values()}
            cuts = _cuts(_deletes_to_keep_apart(parents, children))
        else:
            cuts = _cuts(pair for each in references for pair in each.to_keep_apart(items))
        yield from (Part(deletes, places) for places in _divided(items, cuts))


def _runs(
    writers: Collection[TableWriter], order: Sequence[tuple[int, TableWriter]]
) -> Iterator[tuple[bool, Items]]:
    """Consecutive rows that are all deletes, or none of which is."""
    if not any(writer.deletes for writer in writers):
        of_each = {
            each: dict(enumerate([item for item, writer in order if writer is each])) for each in writers
        }
        yield False, defaultdict(dict, of_each)
        return
    unread = {writer: zip(writer.deletes or repeat(False), count()) for writer in writers}
    for deletes, run in groupby(((*next(unread[row[1]]), *row) for row in order), itemgetter(0)):
        items: Items = defaultdict(dict)
        for _, place, item, writer in run:
            items[writer][place] = item
        yield deletes, items


class _References:
    """The values in a batch of one foreign key's columns."""

    def __init__(self, key: ForeignKey, rows: Mapping[TableWriter, Sequence[Row]]) -> None:
        self._child, self._parent = child, parent = key.child, key.parent
        children, parents = rows[child], rows.get(parent, [])
        columns = [child.values_of(children, own) for own, _ in key.columns]
        for values, (_, other) in zip(columns, key.columns, strict=True):
            values += parent.values_of(parents, other) if parents else []
        both = _comparable(columns)
        self._referring, self._referred = both[: len(children)], both[len(children) :]
        names = child.target.key if child.target.updates else ()
        self._child_keys = _comparable([child.values_of(children, name) for name in names])

    def to_keep_apart(self, items: Items) -> Iterator[tuple[int, int]]:
        """Pairs of an item that refers to a parent, and a later item that could hide that there is none."""
        first = {self._referred[place]: item for place, item in reversed(items[self._parent].items())}
        parent_not_in_batch: dict[Any, tuple[Any, int]] = {}  # by the child's key, its parent and its item
        for place, item in items[self._child].items():
            if (parent := self._referring[place]) is DEFAULT:
                continue
            earlier = parent_not_in_batch.get(self._child_keys[place]) if parent_not_in_batch else None
            if earlier and earlier[0] != parent and earlier[1] < item:
                yield earlier[1], item
            if parent is None:
                continue
            if (given_by := first.get(parent, -1)) > item:
                yield item, given_by
            elif given_by < 0 and self._child_keys:
                parent_not_in_batch[self._child_keys[place]] = parent, item


def _comparable(columns: list[list[Any]]) -> list[Any]:
    """For each row, its values in one object. Those that a database may find equal, as 7 and "7", are equal.

    None and `DEFAULT` stay as they are, in a single column.
    """
    for index, values in enumerate(columns):
        if set(map(type, values)) - {NoneType, Default} not in ({int}, {str}, {UUID}):
            ranked = zip(values, ranks_of(values), strict=True)
            columns[index] = [value if value is None or value is DEFAULT else rank for value, rank in ranked]
    return per_row(columns)


def _deletes_to_keep_apart(parents: set[int], children: set[int]) -> Iterator[tuple[int, int]]:
    """Pairs of an item that deletes a parent, and a later item that deletes a child."""
    last_parent = None
    for item in sorted(parents | children):
        if item in children and last_parent is not None:
            yield last_parent, item
        if item in parents:
            last_parent = item


def _cuts(apart: Iterable[tuple[int, int]]) -> list[int]:
    """The fewest items before which to cut, so that no pair of an earlier and a later item shares a part."""
    cuts: list[int] = []
    for earlier, later in sorted(apart, key=itemgetter(1)):
        if not cuts or earlier >= cuts[-1]:
            cuts.append(later)
    return cuts


def _divided(items: Items, cuts: list[int]) -> Sequence[Mapping[TableWriter, list[int]]]:
    if not cuts:
        return [{writer: list(places) for writer, places in items.items() if places}]
    divided = [defaultdict[TableWriter, list[int]](list) for _ in range(len(cuts) + 1)]
    for writer, places in items.items():
        for place, item in places.items():
            divided[bisect_right(cuts, item)][writer].append(place)
    return divided
