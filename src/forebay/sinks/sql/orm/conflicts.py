"""`on_conflict` for ORMs: look for the rows' keys, update the rows that exist, and insert the others.

An ORM's own upsert cannot add to a column, compare times, or set only the columns that a row gives. Its way
of ignoring conflicts also hides bad values in SQLite and MySQL. So this works from plain queries.

What must stay true: the table ends as it would if the rows were written one after another, by the rule in
`sinks/sql/upserts.py`. Existing rows are locked from when they are read. A key that is taken for new when it
is not, through a race or because the database compares more loosely than Python, fails the INSERT on the
unique index. The batch is then tried again, or split until the database's own match is unambiguous.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from forebay.errors import Refusal
from forebay.rows import shown
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.target import Target, stale_letter

Key: TypeAlias = tuple[Any, ...]

_KEYS_PER_QUERY = 200


class Match(NamedTuple):
    """Some keys, as the condition that the columns `fixed` have those values and `name` is among `values`."""

    fixed: tuple[tuple[str, Any], ...]
    name: str
    values: list[Any]


class Table(ABC):
    """The queries that settle conflicts.

    Attributes:
        unique_keys: The names of the columns of each unique index that the model describes.
    """

    primary_key: tuple[str, ...]
    unique_keys: Sequence[tuple[str, ...]]

    @abstractmethod
    def find(self, names: tuple[str, ...], matches: Sequence[Match], *, lock: bool) -> Sequence[Row]:
        """The existing rows that meet any of `matches`, locked in the order of the columns `names`."""

    @abstractmethod
    def check(self, name: str, values: list[Any]) -> None:
        """Raise `Refusal` unless the column can hold each of `values`."""

    @abstractmethod
    def insert(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def update(self, changes: Sequence[tuple[Row, Row]]) -> None:
        """Apply pairs of a row that `find` gave and its new values. They all set the same columns."""


def write(table: Table, rows: Sequence[Row], target: Target, may_be_stale: bool) -> int:
    """Write the rows, and give the number that `on_conflict="ignore"` skipped."""
    if target.on_conflict == "ignore":
        unseen = _unseen(table, rows, [target.key] if target.key else table.unique_keys)
        table.insert(unseen)
        return len(rows) - len(unseen)
    if target.on_conflict == "error":
        table.insert(rows)
    else:
        if target.newer and any(row.get(target.newer) is None for row in rows):
            raise Refusal(f"a row has no value for {shown(target.newer)}, which newer= needs", code="newer")
        while rows:
            rows, may_be_stale = _upsert(table, rows, target, may_be_stale), False
    return 0


def _unseen(table: Table, rows: Sequence[Row], indexes: Sequence[tuple[str, ...]]) -> list[Row]:
    """The rows that repeat no key of the table's, or of an earlier row's."""
    seen = {(names, key) for names in indexes for key in _existing(table, rows, names, lock=False)}
    unseen = []
    for row in rows:
        keys = [(names, key) for names in indexes if (key := _key(row, names)) is not None]
        if seen.isdisjoint(keys):
            seen.update(keys)
            unseen.append(row)
    return unseen


def _upsert(table: Table, rows: Sequence[Row], target: Target, may_be_stale: bool) -> list[Row]:
    """Write the rows, but for later repeats of a new key. Those are given back, as they need its defaults."""
    existing = _existing(table, rows, target.key, lock=True)
    if existing and may_be_stale:
        raise stale_letter()
    changes: dict[Key, Row] = {}
    new: dict[Key, Row] = {}
    keyless, repeats = [], []
    for row in rows:
        key = _key(row, target.key)
        if key is None:
            keyless.append(row)
        elif key in existing:
            changed = changes.setdefault(key, {})
            changed |= _changes(existing[key] | changed, row, target)
        elif key in new:
            repeats.append(row)
        else:
            new[key] = row
    for name in target.add:
        table.check(name, [changed[name] for changed in changes.values() if name in changed])
    alike = defaultdict(list)
    for key, changed in changes.items():
        if changed := {name: value for name, value in changed.items() if name not in table.primary_key}:
            alike[frozenset(changed)].append((existing[key], changed))
    for pairs in alike.values():
        table.update(pairs)
    table.insert([new[key] for key in _in_lock_order(new)] + keyless)
    return repeats


def _changes(current: Row, row: Row, target: Target) -> Row:
    if target.newer and current[target.newer] is not None and row[target.newer] < current[target.newer]:
        return {}
    changes = {name: value for name, value in row.items() if name not in target.key}
    for name in target.add:
        if name in row and current[name] is not None:
            changes[name] = current[name] if row[name] is None else current[name] + row[name]
    return changes


def _existing(table: Table, rows: Sequence[Row], names: tuple[str, ...], *, lock: bool) -> dict[Key, Row]:
    wanted = {key for row in rows if (key := _key(row, names)) is not None}
    keys = _in_lock_order(wanted)
    found = [
        row
        for start in range(0, len(keys), _KEYS_PER_QUERY)
        for row in table.find(names, _matches(names, keys[start : start + _KEYS_PER_QUERY]), lock=lock)
    ]
    if len(keys) == len(found) == 1:
        return {keys[0]: found[0]}  # the database may spell it differently, as with letter case in MySQL
    return {key: row for row in found if (key := tuple(row[name] for name in names)) in wanted}


def _matches(names: tuple[str, ...], keys: Sequence[Key]) -> list[Match]:
    """An ORM builds a few INs much faster than a condition for each key, and not all have IN for tuples."""
    varied = max(range(len(names)), key=lambda place: len({key[place] for key in keys}))
    groups = defaultdict(list)
    for key in keys:
        fixed = tuple(pair for place, pair in enumerate(zip(names, key, strict=True)) if place != varied)
        groups[fixed].append(key[varied])
    return [Match(fixed, names[varied], values) for fixed, values in groups.items()]


def _key(row: Row, names: tuple[str, ...]) -> Key | None:
    """None if the row cannot conflict on this index, since NULLs never do."""
    key = tuple(map(row.get, names))
    return None if any(value is None for value in key) else key


def _in_lock_order(keys: Iterable[Key]) -> list[Key]:
    """Writers that all take their locks in one order cannot deadlock."""
    return sorted(
        keys, key=lambda key: [(value,) if type(value) is int else (0, str(value)) for value in key]
    )
