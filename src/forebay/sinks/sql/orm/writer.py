"""Rows into a model's table: look for their keys, update the rows that exist, and insert the others.

An ORM's own upsert cannot add to a column, compare times, or set only the columns that a row gives. Its way
of ignoring conflicts also hides bad values in SQLite and MySQL. So this works from plain queries, and applies
the rule in `upserts` to the rows that they find.

What must stay true: the table ends as it would if the rows were written one after another. Existing rows are
locked from when they are read. A key that is taken for new when it is not, through a race or because the
database compares more loosely than Python, fails the INSERT on the unique index. The batch is then tried
again, or split until the database's own match is unambiguous.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from forebay.errors import BadItem, Refusal, SinkError
from forebay.recognition import recognize
from forebay.redaction import full_text
from forebay.sinks.sql import upserts
from forebay.sinks.sql.backend import cannot_roll_back
from forebay.sinks.sql.mysql.exact_json import exact_json
from forebay.sinks.sql.orm.backend import OrmBackend, original
from forebay.sinks.sql.orm.columns import ModelColumns
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.table_writer import IgnoredRows, TableWriter
from forebay.sinks.sql.target import OnConflict, Target
from forebay.values import DEFAULT, in_column

Key: TypeAlias = tuple[Any, ...]

_KEYS_PER_QUERY = 200
_TRIES_PER_KEY_RACE = 3
_WRONG_TYPE = ("42804", "42846")


class Match(NamedTuple):
    """Some keys, as the condition that the columns `fixed` have those values and `name` is among `values`.

    None in `fixed` matches NULL. If the key has a NULL in `name` too, that is in `fixed` and `name` is None.
    """

    fixed: tuple[tuple[str, Any], ...]
    name: str | None
    values: list[Any]


class OrmWriter(TableWriter):
    """Decides which rows to insert and what to update. A subclass runs the queries with its ORM."""

    backend: OrmBackend

    def __init__(
        self, columns: ModelColumns, target: Target, ignored: IgnoredRows, backend: OrmBackend
    ) -> None:
        super().__init__(target, ignored, backend)
        self._columns = columns
        self._operators = upserts.SERVER_VALUES if backend.is_server else upserts.SQLITE_VALUES
        self._inserting = False
        """An INSERT is under way, or has just failed."""
        self._races_lost = 0

    @abstractmethod
    def has_default(self, name: str) -> bool:
        """Whether the model or the database supplies a value for a new row that leaves the column out."""

    @abstractmethod
    def json_encoders(self) -> dict[str, Callable[[Any], Any]]:
        """For each of MySQL's JSON columns, what gives the text that the ORM would send for a value."""

    @abstractmethod
    def as_value(self, sql: str) -> Any:
        """An expression, as a value that `create` and `update` take."""

    @abstractmethod
    def find(self, names: tuple[str, ...], matches: Sequence[Match], *, lock: bool) -> Sequence[Row]:
        """The existing rows that meet any of `matches`, locked in the order of the columns `names`."""

    @abstractmethod
    def create(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def update(self, changes: Sequence[tuple[Row, Row]]) -> None:
        """Apply pairs of a row that `find` gave and its new values. They all set the same columns."""

    @abstractmethod
    def destroy(self, matches: Sequence[Match]) -> None:
        """Delete the rows that meet any of `matches`."""

    def has_another_way(self, error: SinkError) -> bool:
        """A duplicate key may be one that another writer has inserted since it was looked for."""
        if not (self._inserting and _is_duplicate(error)) or self.target.on_conflict == "error":
            return False
        self._races_lost = (self._races_lost + 1) % _TRIES_PER_KEY_RACE
        return self._races_lost > 0

    def committed(self) -> None:
        super().committed()
        self._races_lost = 0

    def fills(self, name: str, *, missing: bool) -> bool:
        return name in self._columns.primary_key or (missing and self.has_default(name))

    def key_columns(self) -> set[str]:
        return {self._columns.in_database[name] for name in self.target.key}

    def name_in_rows(self, column: str) -> str:
        names = self._columns.in_database
        return next((name for name in names if names[name].lower() == column.lower()), column)

    def as_dicts(self, items: Sequence[Any]) -> Sequence[Row]:
        with _refusing_values():
            return [self._columns.read(item, self.target.delete) for item in items]

    def rows_of(self, items: Sequence[Any]) -> Sequence[Row]:
        self._inserting = False
        with _refusing_values():
            return self._columns.converted(items, self.backend.vendor())

    def values_of(self, rows: Sequence[Row], name: str) -> list[Any]:
        return [row.get(name, DEFAULT) for row in rows]

    def lay_out(self, rows: Sequence[Row], on_create: Callable[[], None]) -> Sequence[Row]:
        if self.backend.mysql is not None:
            schema, name, *_ = self.scope()
            for (engine,) in self.backend.execute(self.backend.dialect.find_table(schema, name)):
                if engine:
                    raise cannot_roll_back(name, f"a {engine} table")
        if self.backend.vendor() == "mysql":
            for name, encode in self.json_encoders().items():
                self._keep_floats_exact(rows, name, encode)
        return rows

    def _keep_floats_exact(self, rows: Sequence[Row], name: str, encode: Callable[[Any], Any]) -> None:
        with _refusing_values(), in_column(name):
            for row in rows:
                text = None if row.get(name) is None else encode(row[name])
                if isinstance(text, str) and (sql := exact_json(text)):
                    row[name] = self.as_value(sql)

    def put(self, rows: Sequence[Row]) -> None:
        with _refusing_values():
            super().put(rows)

    def remove(self, rows: Sequence[Row]) -> None:
        with _refusing_values():
            super().remove(rows)

    def exist(self, rows: Sequence[Row]) -> list[bool]:
        existing = self._existing(rows, self.target.key, lock=False)
        return [self._key(row, self.target.key) in existing for row in rows]

    def insert(self, rows: Sequence[Row], on_conflict: OnConflict) -> int:
        new = self._unseen(rows) if on_conflict == "ignore" else rows
        if on_conflict == "ignore" and not self.target.key and self.one_item:
            return len(rows) - sum(map(self._create_unless_duplicate, new))
        self._create(new)
        return len(rows) - len(new)

    def upsert(self, rows: Sequence[Row]) -> None:
        while rows:
            rows = self._upsert(rows)

    def delete(self, rows: Sequence[Row]) -> None:
        names = self.target.key
        if self.target.newer:
            existing = self._existing(rows, names, lock=True)
            rows = [row for row in rows if self._is_not_older(row, existing)]
        for keys in _in_queries([tuple(row[name] for name in names) for row in rows]):
            self.destroy(_matches(names, keys))

    def _is_not_older(self, row: Row, existing: dict[Key, Row]) -> bool:
        names = self.target.key
        key = tuple(row[name] for name in names)
        # A key that the database spells differently is found only when it is looked for alone.
        stored = existing.get(key) or self._existing([row], names, lock=True).get(key)
        return stored is not None and upserts.update_for(stored, row, self.target, self._operators).condition

    def _create_unless_duplicate(self, row: Row) -> bool:
        """The row may repeat a unique index that the model does not describe."""
        try:
            with self.backend.translating(), _refusing_values(), self.backend.savepoint():
                self.create([row])
        except BadItem as error:
            if _is_duplicate(error):
                return False
            raise
        return True

    def _create(self, rows: Sequence[Row]) -> None:
        self._inserting = True
        self.create(rows)
        self._inserting = False

    def _unseen(self, rows: Sequence[Row]) -> list[Row]:
        """The rows that repeat no key of the table's, or of an earlier row's."""
        indexes = [self.target.key] if self.target.key else self._columns.unique_keys
        seen = {(names, key) for names in indexes for key in self._existing(rows, names, lock=False)}
        unseen = []
        for row in rows:
            keys = [(names, key) for names in indexes if (key := self._key(row, names)) is not None]
            if seen.isdisjoint(keys):
                seen.update(keys)
                unseen.append(row)
        return unseen

    def _upsert(self, rows: Sequence[Row]) -> list[Row]:
        """Write the rows, but for later repeats of a new key. Give those back: they need its defaults."""
        target = self.target
        existing = self._existing(rows, target.key, lock=True)
        changes: dict[Key, Row] = {}
        new_keys: set[Key | None] = set()
        new, repeats = [], []
        for row in rows:
            key = self._key(row, target.key)
            if key is not None and key in existing:
                changed = changes.setdefault(key, {})
                changed |= upserts.update_for(existing[key] | changed, row, target, self._operators).changes()
            elif key is not None and key in new_keys:
                repeats.append(row)
            else:
                new_keys.add(key)
                new.append(row)
        for name in target.add:  # a sum may be more than the column can hold
            sums = [changed[name] for changed in changes.values() if name in changed]
            self._columns.fitted(sums, name, self.backend.vendor())
        alike = defaultdict(list)
        for key, changed in changes.items():
            if changed := {name: v for name, v in changed.items() if name not in self._columns.primary_key}:
                alike[frozenset(changed)].append((existing[key], changed))
        for pairs in alike.values():
            self.update(pairs)
        self._create(new)
        return repeats

    def _existing(self, rows: Sequence[Row], names: tuple[str, ...], *, lock: bool) -> dict[Key, Row]:
        wanted = dict.fromkeys(key for row in rows if (key := self._key(row, names)) is not None)
        keys = list(wanted)
        found = [
            row for some in _in_queries(keys) for row in self.find(names, _matches(names, some), lock=lock)
        ]
        if len(keys) == len(found) == 1:
            return {keys[0]: found[0]}  # the database may spell the key differently, as MySQL does its case
        return {key: row for row in found if (key := tuple(row[name] for name in names)) in wanted}

    def _key(self, row: Row, names: tuple[str, ...]) -> Key | None:
        """None if the row has a NULL there, which conflicts with nothing, or leaves a column to a default."""
        key = tuple(map(row.get, names))
        if all(value is not None for value in key):
            return key
        is_known = self.nulls_conflict and all(name in row or not self.has_default(name) for name in names)
        return key if is_known else None


def _is_duplicate(error: SinkError) -> bool:
    return isinstance(error, BadItem) and not isinstance(error, Refusal) and error.code is not None


def _in_queries(keys: list[Key]) -> Iterator[list[Key]]:
    return (keys[start : start + _KEYS_PER_QUERY] for start in range(0, len(keys), _KEYS_PER_QUERY))


def _matches(names: tuple[str, ...], keys: Sequence[Key]) -> list[Match]:
    """An ORM builds a few INs much faster than a condition for each key, and not all have IN for tuples."""
    varied = max(range(len(names)), key=lambda place: len({key[place] for key in keys}))
    groups = defaultdict(list)
    for key in keys:
        listed = None if key[varied] is None else names[varied]
        fixed = tuple(pair for pair in zip(names, key, strict=True) if pair[0] != listed)
        groups[fixed, listed].append(key[varied])
    return [Match(fixed, listed, values) for (fixed, listed), values in groups.items()]


@contextmanager
def _refusing_values() -> Iterator[None]:
    """An ORM or a driver that cannot encode a value raises one of Python's own errors.

    A driver also sends each value with a type, and PostgreSQL blames the statement if that is the wrong one.
    """
    try:
        yield
    except Exception as error:
        cause = original(error)
        name = type(cause).__name__
        if isinstance(cause, ValueError | TypeError | LookupError | ArithmeticError | RecursionError) or (
            name == "ValidationError"
        ):
            message = f"converting a value for the database raised {name}"
            raise Refusal(message, code=name, detail=full_text(cause)) from None
        if (meaning := recognize(error)) is not None and meaning.code in _WRONG_TYPE:
            message = f"a value is not of its column's type (SQLSTATE {meaning.code})"
            raise Refusal(message, code=meaning.code, detail=full_text(cause)) from None
        raise
