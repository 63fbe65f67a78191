"""A connection to SQLite.

Each statement gives up the GIL several times, and beside a busy thread waits 5 ms to get it back. So a
batch is one INSERT of many rows, never `executemany`, and takes as few other statements as it can.
"""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from forebay.errors import Broken, Refusal, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.recognition import sqlite_codes
from forebay.rows import shown
from forebay.sinks.sql.backend import Backend, about_column, unexplained
from forebay.sinks.sql.creating import wanted_keys
from forebay.sinks.sql.dialects import ascii_lower
from forebay.sinks.sql.ledger import NAME
from forebay.sinks.sql.sqlite import functions
from forebay.sinks.sql.sqlite.values import bindable, column_type
from forebay.sinks.sql.statements import Statements
from forebay.sinks.sql.table import (
    Block,
    Column,
    NameRules,
    Row,
    TableDefinition,
    blocks_alike,
    row_after_row,
)
from forebay.sinks.sql.target import Target

_BUSY_TIMEOUT = 0.25
_MOST_VARIABLES = 32_766  # some builds allow more, but a prepared statement's memory grows with them
_NAMES_A_COLUMN = re.compile(
    r"(?:NOT NULL constraint failed:|cannot store \w+ value in \w+ column) (.*)", re.S
)


class Busy(Unavailable):
    """Nothing was written, and trying again at once may work."""


class SQLiteBackend(Backend):
    """Owns one connection, and knows which file it opened, so as to notice that being replaced."""

    database = "sqlite"
    is_server = False

    def __init__(self, path: str, target: Target) -> None:
        self._path, self._target = path, target
        try:
            self._db = sqlite3.connect(
                f"file://{quote(os.fsencode(path))}?mode={'rwc' if target.create else 'rw'}",
                uri=True,
                timeout=_BUSY_TIMEOUT,
                isolation_level=None,
                check_same_thread=False,
                cached_statements=16,
            )
        except sqlite3.Error as error:
            remedy = (
                "that its folder exists and is writable"
                if target.create
                else f"it, or pass {spell('create=True')}"
            )
            raise Broken(f"cannot open {path}; check {remedy}", detail=str(error)) from None
        try:
            self._file = self._identify_file()
            functions.register(self._db)
            with self.translating():
                self.execute("PRAGMA foreign_keys = ON", "PRAGMA synchronous = FULL")
                # The journal mode outlasts the connection, so that of an existing database is left alone.
                if target.create and self.execute("PRAGMA page_count") == [(0,)]:
                    self.execute("PRAGMA journal_mode = WAL")
        except BaseException:
            self._db.close()
            raise

    def describe(self) -> TableDefinition:
        self._check_file()
        name, literal = self._target.table, self.dialect.name_literal(self._target.table)
        # Read first, so that a change in between makes the description look older than it is, not newer.
        version = self.execute("PRAGMA schema_version")
        found = self.execute(
            f'SELECT name, type, "notnull", dflt_value, hidden, pk FROM pragma_table_xinfo({literal})'
        )
        if not found and not self._target.create:
            raise Broken(
                f"{self._path} has no table {shown(name)}; create it, or pass {spell('create=True')}"
            )
        primary = frozenset(column for column, *_, pk in found if pk)
        columns = {}
        for column, declared, not_null, default, hidden, _ in found:
            is_rowid = primary == {column} and declared.upper() == "INTEGER"
            columns[column] = Column(
                column,
                column_type(declared, self._target.json_text),
                nullable=is_rowid or not not_null,
                has_default=default is not None or is_rowid,
                generated=hidden > 1,
                numbered=is_rowid,
            )
        has_ledger = bool(self.execute(f"SELECT 1 FROM sqlite_master WHERE name = '{NAME}'"))
        unique: dict[str, set[str]] = {}
        for index, column in self.execute(
            f"SELECT list.name, info.name FROM pragma_index_list({literal}) AS list, "
            'pragma_index_info(list.name) AS info WHERE list."unique" AND NOT list.partial'
        ):
            unique.setdefault(index, set()).add(column)
        indexes = (primary, *map(frozenset, unique.values()))
        return TableDefinition(
            name,
            None,
            self.dialect.quote(name),
            columns,
            NameRules(ascii_lower),
            version,
            has_ledger,
            indexes,
        )

    def version(self, table: TableDefinition) -> object:
        return self.execute("PRAGMA schema_version")

    def begin(self, *, wait: bool = True) -> None:
        self._check_file()
        self._db.executescript("BEGIN IMMEDIATE")  # gives up the GIL less often than execute

    def extend(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> TableDefinition:
        # This is part of the rows' transaction, so a bad row leaves no column behind.
        if not wanted_keys(keys, table, self._target) and not table.unindexed(self._target.key):
            return table
        table = self.describe()  # another writer may have been first
        self.execute(*self._alterations(table, list(wanted_keys(keys, table, self._target)), examples))
        if key := (table := self.describe()).unindexed(self._target.key):
            self._index(table, key)
            table = self.describe()
        return table

    def blocks(self, rows: Sequence[Row], columns: list[Column]) -> Iterable[Block]:
        return blocks_alike(rows, columns)  # VALUES has no way to ask for a default

    def insert(self, sql: Statements, block: Block) -> int:
        if not block.columns:
            self.execute(*[f"INSERT INTO {sql.table.sql} DEFAULT VALUES"] * block.size)
            return 0
        names = [column.name for column in block.columns]
        start, ending = f"INSERT INTO {sql.table.sql} ({sql.names(names)}) VALUES ", sql.on_conflict(names)
        width, flat = len(names), row_after_row(list(map(bindable, block.values, block.columns)))
        limit = min(self._db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), _MOST_VARIABLES)
        step, written = max(limit // width, 1) * width, 0
        for at in range(0, len(flat), step):
            values = flat if len(flat) <= step else flat[at : at + step]
            rows = f"({','.join('?' * width)})," * (len(values) // width)
            written += self._bind(start + rows[:-1] + ending, values, block).rowcount
        return block.size - written if sql.target.on_conflict == "ignore" else 0

    def for_each_row(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> list[Any]:
        text = statement({column.name: f"?{place}" for place, column in enumerate(block.columns, 1)})
        rows = zip(*map(bindable, block.values, block.columns), strict=True)
        return [answer for row in rows for answer in self._bind(text, row, block)]

    def statements(self, table: TableDefinition, target: Target) -> Statements:
        return Statements(self.dialect, table, target, functions.TOTAL, functions.NOT_OLDER)

    def execute(self, *statements: str) -> list[Any]:
        return [row for statement in statements for row in self._db.execute(statement)]

    def change(self, statement: str) -> int:
        return self._db.execute(statement).rowcount

    def commit(self) -> None:
        self._db.commit()

    def rollback(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def surely_uncommitted(self) -> bool:
        return self._db.in_transaction

    def translate(self, error: Exception) -> SinkError | None:
        if not isinstance(error, sqlite3.Error):
            return None
        code, text = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR), str(error)
        if code & 0xFF == sqlite3.SQLITE_BUSY:
            return Busy(f"another connection is keeping {self._path} locked", code="SQLITE_BUSY")
        if text == functions.FAILED:
            return Refusal("a column that add= or newer= names cannot take this value", code="value")
        meaning = sqlite_codes.meaning(code, text) or unexplained(str(code), text)
        if isinstance(meaning, Broken):
            meaning.args = (f"cannot write to {self._path}: {meaning}",)
        named = _NAMES_A_COLUMN.fullmatch(text)  # as "table.column", from the schema and not from the row
        return about_column(meaning, named[1][len(self._target.table) + 1 :] if named else None)

    def _bind(self, statement: str, values: Sequence[Any], block: Block) -> sqlite3.Cursor:
        try:
            return self._db.execute(statement, values)
        except (OverflowError, UnicodeEncodeError):
            # These are rare, so they are looked for only now, to name the column.
            for column_values, column in zip(block.values, block.columns, strict=True):
                bindable(column_values, column, thorough=True)
            raise Refusal("a value is over 2 GB, or a key holds a lone surrogate", code="value") from None

    def _alterations(
        self, table: TableDefinition, names: list[str], examples: Mapping[str, Any]
    ) -> list[str]:
        if len(table.columns) + len(names) > (most := self._db.getlimit(sqlite3.SQLITE_LIMIT_COLUMN)):
            message = f"a row's keys would take the table past {most} columns; nest them under one key"
            raise Refusal(message, code="column")
        key, definitions = set(map(ascii_lower, self._target.key)), []
        for name in names:
            if "\0" in name:
                message = f"the key {shown(name)} holds a NUL, which no column's name can; rename it"
                raise Refusal(message, code="column")
            # A column with no type keeps each value as it is given: "007" stays text and 1.0 stays real.
            declared = " TEXT" if isinstance(examples.get(name), str) else ""
            required = " NOT NULL" if ascii_lower(name) in key and not table.columns else ""
            definitions.append(self.dialect.quote(name) + declared + required)
        if table.columns:
            return [f"ALTER TABLE {table.sql} ADD COLUMN {definition}" for definition in definitions]
        forget = [self.ledger(table).forget()] if table.has_ledger else []  # a dropped table's rows are gone
        return [f"CREATE TABLE {table.sql} ({', '.join(definitions)})", *forget]

    def _index(self, table: TableDefinition, key: list[str]) -> None:
        names = ", ".join(map(self.dialect.quote, key))
        # A table that is renamed takes its index along, so the table's name alone would not be unique.
        [(version,)] = self.execute("PRAGMA schema_version")
        index = self.dialect.quote(f"{table.name}_key_{version}")
        try:
            self.execute(f"CREATE UNIQUE INDEX {index} ON {table.sql} ({names})")
        except sqlite3.IntegrityError:
            raise Broken(
                f"rows already in {table.sql} repeat the key ({names}); remove the repeats"
            ) from None

    def _check_file(self) -> None:
        """SQLite would go on reading and committing to a file that has been deleted."""
        if self._identify_file() != self._file:
            raise Busy(f"{self._path} was deleted or replaced")

    def _identify_file(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_dev, status.st_ino
