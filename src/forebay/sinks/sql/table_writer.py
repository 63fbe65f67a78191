"""Writing rows into one table, as its `Target` says, through a driver or an ORM.

A subclass says what the table is like, and sends the rows: `driver.writer` has the database apply the rule in
`upserts`, and `orm.writer` applies that rule to rows that it has read and locked.
"""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, repeat
from operator import itemgetter
from types import NoneType
from typing import Any

from forebay.errors import BadItem, Refusal
from forebay.model.spelling import spell
from forebay.rows import native, shown
from forebay.sinks.sql import upserts
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.target import OnConflict, Target
from forebay.sinks.sql.writer import BatchWriter, Scope
from forebay.values import ColumnType, Default, fit

_BOOLEAN = ColumnType("boolean")


class IgnoredRows:
    """Counts the rows that a sink's writers have skipped. Each thread has a count, so it needs no lock."""

    def __init__(self) -> None:
        self._by_thread = Counter[int]()

    def add(self, count: int) -> None:
        self._by_thread[threading.get_ident()] += count

    def total(self) -> int:
        return sum(list(self._by_thread.values()))


class TableWriter(BatchWriter):
    """Owns the order of the steps that put rows into a table.

    Attributes:
        target: During a write, its columns are spelt as the rows that `lay_out` gives spell them.
        nulls_conflict: The key's index is known to take NULLs for equal.
        deletes: For each row of the present attempt, whether it deletes. It is empty if none does.
        one_item: The present attempt is for a lone item, so a failure will make a dead letter.
    """

    def __init__(self, target: Target, ignored: IgnoredRows, backend: Backend) -> None:
        self.target = target
        self.backend = backend
        self.nulls_conflict = self.one_item = False
        self.deletes: list[bool] = []
        self._options = target
        """The target with its columns spelt as the user gave them."""
        self._all_ignored = ignored
        self._ignored = 0
        """The rows that the present transaction has skipped."""
        self._stale = False

    def prepare(self, items: Sequence[Any], *, stale: bool, one_item: bool | None = None) -> Sequence[Row]:
        """As for any `BatchWriter`. `one_item` says whether the rows come from one item of another sink."""
        target = self.target
        if stale and target.delete:
            raise BadItem(
                "rows of this table may have been deleted or replaced since this letter was made; "
                "to apply it anyway, retry with --overwrite (overwrite=True)"
            )
        # With `add` or `newer`, the order in which rows arrive does not matter.
        self._stale = stale and target.updates and not (target.add or target.newer)
        self._ignored, self.nulls_conflict = 0, False
        self.one_item = len(items) == 1 if one_item is None else one_item
        rows = self.rows_of(self._without_flags(items, target.delete) if target.delete else items)
        self._check_given(rows)
        return rows

    def write(self, prepared: Sequence[Row], on_create: Callable[[], None]) -> None:
        if self.target.delete:
            lock_batch(self.backend, self.scope(), alone=bool(self.deletes))
        rows = self.lay_out(prepared, on_create)
        if not self.deletes:
            self.put(rows)
        # A delete can cascade, or be refused, because of any row. So no row is moved past a delete.
        for deletes, run in groupby(zip(self.deletes, rows, strict=False), itemgetter(0)):
            (self.remove if deletes else self.put)([row for _, row in run])
        self.confirm()

    def committed(self) -> None:
        self._all_ignored.add(self._ignored)

    def put(self, rows: Sequence[Row]) -> None:
        """Insert or upsert rows that `lay_out` gave."""
        target = self.target
        if self._stale:
            rows = upserts.arrange(rows, target, merge=True)
            if any(self.exist(rows)):
                raise BadItem(
                    "the table has a row with this key, which may be newer than this letter; "
                    "to update it anyway, retry with --overwrite (overwrite=True)"
                )
            self.insert(rows, "error")  # a key that turns up from now on is a duplicate
            return
        if self.backend.is_server and target.key and target.on_conflict != "error":
            rows = upserts.arrange(rows, target, merge=target.updates and self.merges())
        elif self.merges():
            rows = upserts.sum_repeats(rows, target)
        if target.updates:
            self.upsert(rows)
        else:
            self._ignored += self.insert(rows, target.on_conflict)

    def remove(self, rows: Sequence[Row]) -> None:
        """Delete the stored rows that have the keys of rows that `lay_out` gave."""
        for name in self.target.key:
            # What the database would fill in for a new row says nothing of which row to delete.
            if any(
                name not in row or (native(row[name]) is None and not self.nulls_conflict) for row in rows
            ):
                raise _no_value(name, "key=")
        self.delete(rows)

    def _without_flags(self, items: Sequence[Any], flag: str) -> list[Row]:
        """Set `deletes`, and give the rows without `flag`. A delete keeps only its key and its `newer`."""
        rows = self.as_dicts(items)
        lowered = {key: key.lower() for key in set[Any]().union(*rows) if isinstance(key, str)}
        flags = {key for key, lower in lowered.items() if lower == flag.lower()}
        needed = {name.lower() for name in (*self._options.key, self._options.newer) if name}
        kept = {key for key, lower in lowered.items() if lower in needed}
        truths = [fit([_empty_as_none(row.get(key)) for row in rows], _BOOLEAN, key) for key in flags]
        deletes = list(map(any, zip(repeat(False, len(rows)), *truths, strict=True)))
        self.deletes = deletes if any(deletes) else []
        return [
            {key: value for key, value in row.items() if (key in kept if deleted else key not in flags)}
            for row, deleted in zip(rows, deletes, strict=True)
        ]

    def _check_given(self, rows: Sequence[Row]) -> None:
        """Refuse a row that has no value for `newer`, or for a key that it must have.

        NULLs do not conflict, so each repeat of a row with no key would make a new row.
        """
        target = self.target
        for name in target.key if target.updates or target.create else ():
            types = set(map(type, native(self.values_of(rows, name))))  # pandas has its own spellings of None
            has_null = NoneType in types and not self.fills(name, missing=False)
            if has_null or (Default in types and not self.fills(name, missing=True)):
                self.nulls_conflict = self.nulls_conflict or self._has_nulls_not_distinct()
                if not self.nulls_conflict:
                    raise _no_value(name, "key=")
        if target.newer and {NoneType, Default} & set(map(type, native(self.values_of(rows, target.newer)))):
            raise _no_value(target.newer, "newer=")

    def _has_nulls_not_distinct(self) -> bool:
        backend, scope = self.backend, self.scope()
        if not backend.has_dialect or backend.dialect.nulls_not_distinct is None:
            return False
        query = backend.dialect.nulls_not_distinct(scope.schema, scope.name)
        with self.backend.translating():
            return self.key_columns() in [set(names) for (names,) in self.backend.execute(query)]

    # What the table is like.

    @abstractmethod
    def fills(self, name: str, *, missing: bool) -> bool:
        """Whether the column is kept from being NULL when a row leaves it out or, if not `missing`, has None.

        The database may supply a value, or refuse the row.
        """

    @abstractmethod
    def key_columns(self) -> set[str]:
        """The database's own names for the columns of the key."""

    def name_in_rows(self, column: str) -> str:
        """What `values_of` calls the column that has this name in the database."""
        return column

    def merges(self) -> bool:
        """Whether to fold the repeats of a key into one row before they are sent."""
        return False

    # Before the transaction.

    @abstractmethod
    def as_dicts(self, items: Sequence[Any]) -> Sequence[Row]:
        """The items' keys and values, in a form that `rows_of` takes too."""

    @abstractmethod
    def rows_of(self, items: Sequence[Any]) -> Sequence[Row]:
        """One row for each item."""

    @abstractmethod
    def values_of(self, rows: Sequence[Row], name: str) -> list[Any]:
        """What each of the rows that `rows_of` gave has for a column, or `DEFAULT`."""

    # In the transaction.

    @abstractmethod
    def lay_out(self, rows: Sequence[Row], on_create: Callable[[], None]) -> Sequence[Row]:
        """Get the table ready for the rows, and give them as the methods below take them, one for one."""

    @abstractmethod
    def exist(self, rows: Sequence[Row]) -> list[bool]:
        """For each row, whether the table has its key."""

    @abstractmethod
    def insert(self, rows: Sequence[Row], on_conflict: OnConflict) -> int:
        """Insert rows, with "error" or "ignore". Gives the number that were skipped."""

    @abstractmethod
    def upsert(self, rows: Sequence[Row]) -> None:
        """Leave the table as writing the rows one after another would, by the rule in `upserts`."""

    @abstractmethod
    def delete(self, rows: Sequence[Row]) -> None:
        """Delete the stored row that has each key, unless the rule in `upserts` finds the delete older."""

    def confirm(self) -> None:
        """The last step, once all rows are written. It checks what the write has assumed, if anything."""


def lock_batch(backend: Backend, scope: Scope, *, alone: bool) -> None:
    """Have a batch run `alone` if it cannot lock its rows in the order that other batches do."""
    if backend.has_dialect and backend.dialect.advisory_lock is not None:
        backend.execute(backend.dialect.advisory_lock(scope.schema, scope.name, alone))


def _empty_as_none(flag: Any) -> Any:
    """A CSV reader gives "" for the delete flag of a row that leaves it blank."""
    return None if isinstance(flag, str) and not flag else flag


def _no_value(name: str, option: str) -> Refusal:
    message = f"a row has no value for {shown(name)}, which {spell(option)} names"
    return Refusal(message, code="column", column=name)
