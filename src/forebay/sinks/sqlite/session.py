"""A connection to SQLite.

Each statement gives up the GIL several times, and beside a busy thread waits 5 ms to get it back. So a
batch is one INSERT of many rows, never `executemany`, and takes as few other statements as it can.
"""

from __future__ import annotations

import math
import os
import sqlite3
import string
from collections.abc import Sequence
from operator import ne
from types import NoneType
from typing import Any
from urllib.parse import quote

from forebay.errors import BadItem, Broken, ForebayError, Unavailable
from forebay.rows import each_to_json, plain, to_json
from forebay.sinks.sql.dialects import SQLITE
from forebay.sinks.sql.ledger import NAME
from forebay.sinks.sql.session import Refused, Session
from forebay.sinks.sql.standard import conflict_clause
from forebay.sinks.sql.table import Block, Column, Layout, Table, quoted, shown
from forebay.sinks.sql.target import Target

_BUSY_TIMEOUT = 0.25
_MOST_VARIABLES = 32_766  # some builds allow more, but a prepared statement's memory grows with them
_NATIVE = frozenset({str, int, float, bool, bytes, NoneType})
_NESTED = frozenset({dict, list, NoneType})
# sqlite3 searches for an adapter for each None and bool, which takes ten times as long as binding a number.
# SQLite reads NaN as NULL.
_NULL = math.nan
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)

_BAD_ROW = {sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_MISMATCH, sqlite3.SQLITE_TOOBIG}
_PASSING = {sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL, sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_SCHEMA}
# SQLITE_ERROR covers much, and only its text says which.
_BAD_ROW_TEXT = ("malformed JSON", "integer overflow", "too many columns")
_BROKEN_TEXT = (
    "no such ",
    "has no column",
    "cannot modify",
    "foreign key mismatch",
    "reserved for",
    "UPSERT",
)


class Busy(Unavailable):
    """Nothing was written, and trying again at once may work."""


class SQLiteSession(Session):
    _db: sqlite3.Connection
    dialect = SQLITE
    no_column = "add it, or pass create=True"

    def __init__(self, path: str, target: Target, create: bool) -> None:
        super().__init__(target)
        self._path, self._create = path, create
        self._schema_version = None
        try:
            self._db = sqlite3.connect(
                f"file://{quote(os.fsencode(path))}?mode={'rwc' if create else 'rw'}",
                uri=True,
                timeout=_BUSY_TIMEOUT,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=16,
            )
        except sqlite3.Error as error:
            remedy = (
                "check that its folder exists and is writable" if create else "check it, or pass create=True"
            )
            raise Broken(f"cannot open {path}: {error}; {remedy}") from None
        try:
            self._file = self._identify_file()
            with self._translating():
                self.execute("PRAGMA foreign_keys = ON", "PRAGMA synchronous = FULL")
                # The journal mode outlasts the connection, so that of an existing database is left alone.
                if create and self.execute("PRAGMA page_count") == [(0,)]:
                    self.execute("PRAGMA journal_mode = WAL")
        except BaseException:
            self._db.close()
            raise

    def describe(self) -> Table:
        name = self.target.table
        # Read first, so that a change in between makes the description look older than it is, not newer.
        [(self._schema_version,)] = self.execute("PRAGMA schema_version")
        found = self.execute(f"SELECT name, dflt_value, hidden FROM pragma_table_xinfo({self.literal(name)})")
        if not found and not self._create:
            raise Broken(f"{self._path} has no table {shown(name)}; create it, or pass create=True")
        columns = {
            _fold(column): Column(column, has_default=default is not None, generated=hidden > 1)
            for column, default, hidden in found
        }
        has_ledger = bool(self.execute(f"SELECT 1 FROM sqlite_master WHERE name = '{NAME}'"))
        traits = frozenset({"unindexed"} if self._create and self.target.key and not self._indexed() else ())
        return Table(_fold(name), quoted(name), columns, _fold, NAME, has_ledger, traits)

    def begin(self, *, patient: bool = True) -> None:
        # SQLite would go on committing to a file that has been deleted.
        if self._identify_file() != self._file:
            raise Busy(f"{self._path} was deleted or replaced")
        self._db.executescript("BEGIN IMMEDIATE")  # gives up the GIL less often than execute

    def make_room(self, keys: Sequence[Any]) -> None:
        # This is part of the rows' transaction, so a bad row leaves no column behind.
        if self._create and (self._alterations(self.table(), keys) or self.table().traits):
            self._table, table = None, self.describe()
            self.execute(*self._alterations(table, keys))
            if "unindexed" in table.traits:
                self._index(table)

    def check_defaults(self) -> None:
        if self.execute("PRAGMA schema_version") != [(self._schema_version,)]:
            super().check_defaults()

    def insert(self, table: Table, layout: Layout) -> None:
        # VALUES has no way to ask for a default, so rows that need one go in statements of their own.
        updating = self.target.on_conflict == "update"
        for block in layout.blocks(lambda column: updating or column.has_default):
            if block.columns:
                self._insert_block(table, block)
            else:
                self.execute(*[f"INSERT INTO {table.sql} DEFAULT VALUES"] * block.size)

    def execute(self, *statements: str) -> list[Any]:
        return [row for statement in statements for row in self._db.execute(statement)]

    def change(self, statement: str) -> int:
        return self._db.execute(statement).rowcount

    def surely_uncommitted(self) -> bool:
        return self._db.in_transaction

    def literal(self, text: str) -> str:
        return quoted(text, "'")

    def translate(self, error: Exception) -> ForebayError | None:
        if isinstance(error, OverflowError):
            return BadItem(
                "a number is beyond SQLite's 64-bit integers, or a value over 2 GB; put such a number as text"
            )
        if not isinstance(error, sqlite3.Error):
            return None
        code, text = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF, str(error)
        if code == sqlite3.SQLITE_BUSY:
            return Busy(f"another connection is keeping {self._path} locked")
        if code in _PASSING:
            return Unavailable(text)
        if code in _BAD_ROW or text.startswith(_BAD_ROW_TEXT):
            return BadItem(text)
        if text.startswith("ON CONFLICT clause does not match"):
            return Broken(f"no unique index matches key={self.target.key}; add one, or pass create=True")
        if code == sqlite3.SQLITE_ERROR and not any(part in text for part in _BROKEN_TEXT):
            return Refused(text)
        return Broken(f"cannot write to {self._path}: {text}")

    def _insert_block(self, table: Table, block: Block) -> None:
        width, flat = len(block.columns), block.flat(_bindable)
        names = [quoted(column.name) for column in block.columns]
        start = f"INSERT INTO {table.sql} ({','.join(names)}) VALUES "
        ending = conflict_clause(self.target, names)
        row = f"({','.join('?' * width)})"
        limit = min(self._db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), _MOST_VARIABLES)
        step = max(limit // width, 1) * width
        for at in range(0, len(flat), step):
            values = flat[at : at + step]
            self._db.execute(start + ",".join([row] * (len(values) // width)) + ending, values)

    def _alterations(self, table: Table, keys: Sequence[Any]) -> list[str]:
        new: dict[str, str] = {}
        for name in (*keys, *self.target.key):
            if isinstance(name, str) and _fold(name) not in table.columns:
                if "\0" in name:
                    raise BadItem(f"the key {shown(name)} holds a NUL, which no column's name can; rename it")
                new.setdefault(_fold(name), quoted(name))
        if len(table.columns) + len(new) > (most := self._db.getlimit(sqlite3.SQLITE_LIMIT_COLUMN)):
            raise BadItem(f"a row's keys would take the table past {most} columns; nest them under one key")
        # A column with no type keeps each value as it is given: "007" stays text and 1.0 stays real.
        if table.columns:
            statements = [f"ALTER TABLE {table.sql} ADD COLUMN {name}" for name in new.values()]
        elif new:
            # NULLs never conflict, so without NOT NULL a misspelt key would let every repeat in.
            key = set(map(_fold, self.target.key))
            columns = [f"{name} NOT NULL" if folded in key else name for folded, name in new.items()]
            statements = [f"CREATE TABLE {table.sql} ({', '.join(columns)})"]
            if table.has_ledger:
                statements.append(self.ledger(table).forget())  # what went into a dropped table is gone
        else:
            raise BadItem("a row has no keys from which to make the table's columns; give it one")
        return statements

    def _index(self, table: Table) -> None:
        key = ", ".join(map(quoted, self.target.key))
        # A table that is renamed takes its index along, so the table's name alone would not be unique.
        index = quoted(f"{table.name}_key_{self._schema_version}")
        try:
            self.execute(f"CREATE UNIQUE INDEX {index} ON {table.sql} ({key})")
        except sqlite3.IntegrityError:
            raise Broken(f"rows already in {table.sql} repeat the key ({key}); remove the repeats") from None

    def _indexed(self) -> bool:
        table = self.literal(self.target.table)
        unique: dict[str | None, set[str]] = {}
        for index, column in self.execute(
            f"SELECT NULL, name FROM pragma_table_info({table}) WHERE pk",
            f"SELECT list.name, info.name FROM pragma_index_list({table}) AS list, "
            'pragma_index_info(list.name) AS info WHERE list."unique" AND NOT list.partial',
        ):
            unique.setdefault(index, set()).add(_fold(column or ""))
        return set(map(_fold, self.target.key)) in unique.values()

    def _identify_file(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_dev, status.st_ino


def _fold(name: str) -> str:
    return name.lower() if name.isascii() else name.translate(_LOWER_CASE)


def _bindable(column: Column, values: list[Any]) -> list[Any]:
    kinds = set(map(type, values))
    if kinds <= _NESTED:
        texts = iter(each_to_json([value for value in values if value is not None]))
        return [_NULL if value is None else next(texts) for value in values]
    if not kinds <= _NATIVE:
        values = [value if type(value) in _NATIVE else _native(value) for value in values]
        kinds = set(map(type, values))
    if float in kinds and any(map(ne, values, values)):
        raise BadItem(f"column {shown(column.name)} is given NaN, which SQLite would store as NULL; put None")
    if bool in kinds:
        values = [+value if type(value) is bool else value for value in values]
    return [_NULL if value is None else value for value in values] if NoneType in kinds else values


def _native(value: Any) -> Any:
    while type(value) not in _NATIVE:
        if isinstance(value, dict | list | tuple):
            return to_json(value)
        value = bytes(value) if isinstance(value, bytes | bytearray | memoryview) else plain(value)
    return value
