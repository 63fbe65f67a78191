"""A SQLite table.

Each statement gives up the GIL several times, and beside a busy thread waits 5 ms to get it back. So a
batch is one INSERT of many rows, never `executemany`, and takes as few other statements as it can.
"""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forebay.errors import Broken, Refusal
from forebay.model.spelling import spell
from forebay.rows import shown
from forebay.sinks.sql.backend import about_column
from forebay.sinks.sql.creating import Change, declared_as, key_among, wanted_keys
from forebay.sinks.sql.dialects import SQLITE, ascii_lower
from forebay.sinks.sql.driver.statements import Statements
from forebay.sinks.sql.driver.table import DriverTable
from forebay.sinks.sql.sqlite import functions
from forebay.sinks.sql.sqlite.backend import SQLiteBackend
from forebay.sinks.sql.sqlite.values import bindable, column_type, converting, kind_held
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
from forebay.sinks.sql.upserts import Operators
from forebay.values import ColumnType, TableColumn

_ROWS_SAMPLED = 1000
_MOST_VARIABLES = 32_766  # some builds allow more, but a prepared statement's memory grows with them
_NAMES_A_COLUMN = re.compile(
    r"(?:NOT NULL constraint failed:|cannot store \w+ value in \w+ column) (.*)", re.S
)


class SQLiteTable(DriverTable):
    backend: SQLiteBackend

    def __init__(self, target: Target, backend: SQLiteBackend) -> None:
        super().__init__(target, backend)
        self._db = backend.connection

    def describe(self) -> TableDefinition:
        self.backend.check_file()
        name, literal = self.target.table, SQLITE.name_literal(self.target.table)
        # The version is read first, so that a change in between makes the description look older, not newer.
        version = self.version()
        found = self.backend.execute(
            f'SELECT name, type, "notnull", dflt_value, hidden, pk FROM pragma_table_xinfo({literal})'
        )
        if not found and not self.target.create:
            raise Broken(
                f"{self.backend.path} has no table {shown(name)}; create it, or pass {spell('create=True')}"
            )
        primary = frozenset(column for column, *_, pk in found if pk)
        columns = {}
        for column, declared, not_null, default, hidden, _ in found:
            is_rowid = primary == {column} and declared.upper() == "INTEGER"
            columns[column] = Column(
                column,
                column_type(declared, self.target.json_text),
                nullable=is_rowid or not not_null,
                has_default=(default is not None and default.upper() != "NULL") or is_rowid,
                generated=hidden > 1,
                numbered=is_rowid,
            )
        unique: dict[str, set[str]] = {}
        for index, column in self.backend.execute(
            f"SELECT list.name, info.name FROM pragma_index_list({literal}) AS list, "
            'pragma_index_info(list.name) AS info WHERE list."unique" AND NOT list.partial'
        ):
            unique.setdefault(index, set()).add(column)
        indexes = (primary, *map(frozenset, unique.values()))
        rules = NameRules(ascii_lower)
        triggers = self.backend.execute(
            f"SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = {literal} COLLATE NOCASE"
        )
        table = TableDefinition(
            name, None, SQLITE.quote(name), columns, rules, version, indexes, merges=not triggers
        )
        for each in list(columns.values()):
            if kind := declared_as(each.name, table, self.target):
                columns[each.name] = each._replace(type=converting(each.type, kind))
        return table

    def loader_columns(self, table: TableDefinition) -> dict[str, TableColumn]:
        """A column with no type is described by the values in the table's first rows."""
        described = super().loader_columns(table)
        for name in [name for name, column in table.columns.items() if column.kind == "any"]:
            first_rows = f"SELECT {SQLITE.quote(name)} AS v FROM {table.sql} LIMIT {_ROWS_SAMPLED}"
            start = "CASE WHEN typeof(v) IN ('text', 'blob') THEN substr(v, 1, 50) ELSE v END"
            values = [value for (value,) in self.backend.execute(f"SELECT {start} FROM ({first_rows})")]
            described[name] = described[name]._replace(type=ColumnType(kind_held(values)), made=True)
        return described

    def version(self) -> object:
        """The DDL of this table alone, since a transaction may also alter other tables."""
        name = SQLITE.name_literal(self.target.table)
        return self.backend.execute(
            f"SELECT group_concat(sql) FROM sqlite_master WHERE tbl_name = {name} COLLATE NOCASE"
        )

    def plan(
        self, table: TableDefinition, rows: Sequence[Row], keys: Sequence[Any], examples: Mapping[str, Any]
    ) -> list[Change]:
        # A column with no type keeps each value as it is given: "007" stays text and 1.0 stays real.
        def kind(name: str) -> str:
            is_text = isinstance(examples.get(name), str)
            return declared_as(name, table, self.target) or ("text" if is_text else "")

        return [Change(name, kind(name)) for name in wanted_keys(keys, table, self.target)]

    def planned_ddl(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        key = key_among(changes, table, self.target)  # its index is made after the table
        return super().planned_ddl(table, changes) + ([self.unique_index(table, key)] if key else [])

    def insert_rows(self, sql: Statements, rows: Sequence[Row], columns: list[Column]) -> int:
        # VALUES has no way to ask for a default.
        return sum(self.insert(sql, block) for block in blocks_alike(rows, columns))

    def insert(self, sql: Statements, block: Block) -> int:
        if not block.columns:
            self.backend.execute(*[f"INSERT INTO {sql.table.sql} DEFAULT VALUES"] * block.size)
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

    def operators(self, table: TableDefinition, target: Target) -> Operators:
        return functions.OPERATORS

    def _bind(self, statement: str, values: Sequence[Any], block: Block) -> sqlite3.Cursor:
        try:
            return self._db.execute(statement, values)
        except sqlite3.IntegrityError as error:
            # SQLite gives the name as "table.column", from the schema and not from the row.
            named = _NAMES_A_COLUMN.fullmatch(str(error))
            name = named[1][len(self.target.table) + 1 :] if named else None
            raise about_column(self.backend.meaning(error), name) from None
        except (OverflowError, UnicodeEncodeError):
            # Values that cannot be bound are rare, so they are looked for only now, to name their column.
            for column_values, column in zip(block.values, block.columns, strict=True):
                bindable(column_values, column, thorough=True)
            raise Refusal("a value is over 2 GB, or a key holds a lone surrogate", code="value") from None

    def alterations(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        if len(table.columns) + len(changes) > (most := self._db.getlimit(sqlite3.SQLITE_LIMIT_COLUMN)):
            message = f"a row's keys would take the table past {most} columns; nest them under one key"
            raise Refusal(message, code="column")
        key, definitions = set(map(ascii_lower, self.target.key)), []
        for name, kind, *_ in changes:
            if "\0" in name:
                message = f"the key {shown(name)} holds a NUL, which no column's name can; rename it"
                raise Refusal(message, code="column")
            declared = f" {kind.upper()}" if kind else ""
            required = " NOT NULL" if ascii_lower(name) in key and not table.columns else ""
            definitions.append(SQLITE.quote(name) + declared + required)
        if table.columns:
            return [f"ALTER TABLE {table.sql} ADD COLUMN {definition}" for definition in definitions]
        return [f"CREATE TABLE {table.sql} ({', '.join(definitions)})"]

    def unique_index(self, table: TableDefinition, key: list[str]) -> str:
        # A table that is renamed takes its index along, so the table's name alone would not be unique.
        [(version,)] = self.backend.execute("PRAGMA schema_version")
        index = SQLITE.quote(f"{table.name}_key_{version}")
        return f"CREATE UNIQUE INDEX {index} ON {table.sql} ({', '.join(map(SQLITE.quote, key))})"
