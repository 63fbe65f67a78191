"""A table of MySQL or MariaDB.

Rows go as INSERTs of literals, cut to fit the server's `max_allowed_packet`. An ALTER commits the open
transaction here, so the table is altered first, under a named lock, before any row is written.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pymysql

from forebay.errors import Broken, Unavailable
from forebay.model.spelling import spell
from forebay.sinks.sql import creating
from forebay.sinks.sql.backend import cannot_roll_back
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.driver.server import ServerTable
from forebay.sinks.sql.driver.statements import Statements
from forebay.sinks.sql.mysql import catalog
from forebay.sinks.sql.mysql.backend import MySQLBackend
from forebay.sinks.sql.mysql.values import literals, text_literal
from forebay.sinks.sql.table import Block, Column, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import ZONED_TIME

_STATEMENT_BYTES = 2**20
_DATABASE_DENIED, _TABLE_DENIED = 1044, 1142
_LONGEST_KEY = 768  # characters of utf8mb4 in one InnoDB index
_NEXT_ID = re.compile(r" AUTO_\w+=\d+")


class MySQLTable(ServerTable):
    backend: MySQLBackend

    def __init__(self, schema: str, target: Target, backend: MySQLBackend) -> None:
        super().__init__(target, backend)
        self._schema, self._sql = schema, self.dialect.quote(schema, target.table)

    def describe(self) -> TableDefinition:
        name, sql = self.target.table, self._sql
        found = self._query_catalog(catalog.ENGINE)
        if not found and not self.target.create:
            remedy = f"create it, grant INSERT on it, or pass {spell('create=True')}"
            raise Broken(f"there is no table {sql} that this user can see; {remedy}")
        for table, engine, transactions in found:
            if transactions != "YES":
                raise cannot_roll_back(table, f"a {engine} table" if engine else "a view")
        if not found:
            return TableDefinition(name, self._schema, sql, {}, catalog.NAMES, None)

        # The version is read first, so that a change in between makes the description look older, not newer.
        version = definition, has_triggers = self.version()
        rows = self.backend.execute(f"SHOW FULL COLUMNS FROM {sql}")
        columns = [catalog.column_from(row, definition, self.target.json_text) for row in rows]
        self.backend.expect(columns)
        unique: dict[str, set[str]] = {}
        for index, column in self._query_catalog(catalog.UNIQUE):
            unique.setdefault(index, set()).add(column)
        described = TableDefinition(
            found[0][0],
            self._schema,
            sql,
            {column.name: column for column in columns},
            catalog.NAMES,
            version,
            unique=tuple(map(frozenset, unique.values())),
            merges=not has_triggers,
        )
        # MySQL's upsert names no key. It updates on a conflict in any unique index, and with no index never.
        if (
            self.target.on_conflict != "error"
            and not self.target.create
            and described.unindexed(self.target.key)
        ):
            raise Broken(
                f"no unique index of {sql} matches {spell(f'key={self.target.key}')}; add one, "
                f"or pass {spell('create=True')}"
            )
        return described

    def version(self) -> tuple[str, bool]:
        """The definition, and whether a table that is updated has triggers which this user may see."""
        has_triggers = self.target.updates and bool(self._query_catalog(catalog.TRIGGERS))
        return self._definition(), has_triggers

    def insert(self, sql: Statements, block: Block) -> int:
        written = sum(self.backend.change(statement) for statement in self._inserts(sql, block))
        return block.size - written if sql.target.on_conflict == "ignore" else 0

    def is_zoned_time(self, text: str) -> str:
        return f"{text} RLIKE {text_literal(ZONED_TIME)}"

    def instant(self, text: str) -> str:
        local = f"CAST(LEFT(REGEXP_REPLACE({text}, '(Z|[+-]..:..)$', ''), 26) AS DATETIME(6))"
        return f"SUBTIME({local}, IF(RIGHT({text}, 1) = 'Z', '00:00', REPLACE(RIGHT({text}, 6), '+', '')))"

    def literals(self, values: list[Any], column: Column) -> list[str]:
        return literals(values, column, self.backend.offset, self.backend.execute)

    def lock_definition(self, table: TableDefinition) -> None:
        self.backend.rollback()  # the transaction has done nothing yet, and any ALTER would commit it
        if self.backend.execute(f"SELECT GET_LOCK({_lock_name(table)}, {self.backend.seconds})") != [(1,)]:
            raise Unavailable(f"another writer is altering {table.sql}")

    def unlock_definition(self, table: TableDefinition) -> None:
        with suppress(pymysql.Error):  # if the connection is lost, so is the lock, and the next use fails
            self.backend.execute(f"DO RELEASE_LOCK({_lock_name(table)})")
        self.backend.begin()

    def alterations(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        quote, key = self.dialect.quote, creating.key_among(changes, table, self.target)
        parts, respellings = [], []
        for change in changes:
            name, kind, was, _ = change
            verb = "MODIFY " if was else "ADD " if table.columns else ""
            is_json = change.declared and kind == "json"
            declared = "json" if is_json else self._declared(kind, is_key=name in key)
            parts.append(f"{verb}{quote(name)} {declared} COMMENT '{change.comment}'")
            if kind == "text" and was in catalog.AS_TEXT:
                respellings.append(f"{quote(name)} = {catalog.AS_TEXT[was].format(quote(name))}")
        if table.columns:
            updates = [f"UPDATE {table.sql} SET {', '.join(respellings)}"] if respellings else []
            return [f"ALTER TABLE {table.sql} {', '.join(parts)}", *updates]
        parts += [f"PRIMARY KEY ({', '.join(map(quote, key))})"] if key else []
        return [f"CREATE TABLE {table.sql} ({', '.join(parts)}) ENGINE=InnoDB CHARSET=utf8mb4"]

    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        definition, *updates = self.alterations(table, changes)
        if updates:
            # No row may arrive between the ALTER and the UPDATE. If either fails, BEGIN ends this lock.
            try:
                self.backend.execute(f"LOCK TABLES {table.sql} WRITE")
            except pymysql.Error as error:
                if error.args[0] not in (_DATABASE_DENIED, _TABLE_DENIED):
                    raise
        self.backend.execute(definition)
        if updates:
            self.backend.execute(*updates, "UNLOCK TABLES")

    def is_column_name(self, name: str) -> bool:
        allowed = re.fullmatch(r"[ -\ud7ff\ue000-\uffff]+", name) is not None
        return allowed and not name[-1].isspace()

    def holds_decimal(self, value: Any) -> bool:
        exact = Decimal(repr(value) if type(value) is float else value)
        # NaN and infinity are refused later, and do not widen the column.
        return not exact.is_finite() or (exact.adjusted() < 35 and int(exact.as_tuple().exponent) >= -30)

    def would_alter(self, change: Change) -> str | None:
        if (change.was, change.kind) == ("float", "decimal"):
            column = self.dialect.quote(change.name)
            return f"{column} <> CAST({column} AS {catalog.TYPES['decimal']})"
        return super().would_alter(change)

    def _query_catalog(self, query: str) -> list[Any]:
        schema, table = text_literal(self._schema), text_literal(self.target.table)
        return self.backend.execute(query.format(schema=schema, table=table))

    def _definition(self) -> str:
        """Text that changes with the table's columns, indexes, checks and engine, and not with its rows."""
        try:
            return _NEXT_ID.sub("", str(self.backend.execute(f"SHOW CREATE TABLE {self._sql}")[0][1]))
        except pymysql.Error as error:
            if error.args[0] != _TABLE_DENIED:  # as for a user who has grants on columns only
                raise
            return str(self.backend.execute(f"SHOW FULL COLUMNS FROM {self._sql}"))

    def _declared(self, kind: str, *, is_key: bool) -> str:
        length = _LONGEST_KEY // max(len(self.target.key), 1)
        if kind == "bytes" and is_key:
            return f"varbinary({length}) NOT NULL"
        # Oracle's JSON type would round numbers. Its JSON functions read text too.
        if catalog.TYPES[kind] != "longtext" and (kind != "json" or self.backend.is_mariadb):
            return catalog.TYPES[kind] + (" NOT NULL" if is_key else "")
        if not is_key:
            return "longtext CHARACTER SET utf8mb4"
        # Under the default collation "a", "A" and "a " would be one key.
        collation = "utf8mb4_nopad_bin" if self.backend.is_mariadb else "utf8mb4_0900_bin"
        return f"varchar({length}) COLLATE {collation} NOT NULL"

    def _inserts(self, sql: Statements, block: Block) -> Iterator[bytes]:
        # The anchor is the column that `_on_duplicate` sets to itself, and it must be among the columns sent.
        # Otherwise MariaDB takes it for given, and fills it with 0 or '' if it has no default.
        anchor = next(each for each in (*block.columns, *sql.table.columns.values()) if not each.generated)
        ending = self._on_duplicate(sql, block, self.dialect.quote(anchor.name)).encode()
        block = block if block.columns else Block.of([{}] * block.size, [anchor])
        names = sql.names([each.name for each in block.columns])
        start = f"INSERT INTO {sql.table.sql} ({names}) VALUES ".encode()
        rows = [f"({','.join(row)})".encode() for row in self.literal_rows(block)]
        self.backend.check_size(len(start) + max(map(len, rows)) + len(ending))
        room = min(self.backend.packet_limit - len(start) - len(ending) - 16, _STATEMENT_BYTES)
        first = size = 0
        for place, row in enumerate(rows):
            if size and size + len(row) > room:
                yield start + b",".join(rows[first:place]) + ending
                first, size = place, 0
            size += len(row) + 1
        yield start + b",".join(rows[first:]) + ending

    def _on_duplicate(self, sql: Statements, block: Block, anchor: str) -> str:
        """The column `anchor` is set to itself, since the clause must set something.

        Never INSERT IGNORE, which would also cut text short and turn bad values into zeros.
        """
        if sql.target.on_conflict == "error":
            return ""
        quote, first = self.dialect.quote, f"{anchor} = {anchor}"
        if sql.target.key and len(sql.table.unique) > 1:
            # A clash on another index must not pass for the same row. A subquery that gives two rows is
            # the only way for an expression to raise.
            same = " AND ".join(f"{name} = VALUES({name})" for name in map(quote, sql.target.key))
            first = f"{anchor} = IF({same}, {anchor}, (SELECT NULL UNION ALL SELECT NULL))"
        given = {each.name: f"VALUES({quote(each.name)})" for each in block.columns}
        changes = sql.assignments(given) if sql.target.updates else ""
        return f" ON DUPLICATE KEY UPDATE {', '.join(filter(None, [first, changes]))}"


def _lock_name(table: TableDefinition) -> str:
    return f"'forebay {hashlib.sha256(table.sql.encode()).hexdigest()[:32]}'"
