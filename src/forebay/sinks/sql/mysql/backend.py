"""A connection to MySQL or MariaDB.

Rows go as INSERTs of literals, cut to fit the server's `max_allowed_packet`. The session sets its own
`sql_mode`, lock timeouts and time zone, so that no setting of the server's can alter a value. An ALTER
commits the open transaction here, so the table is altered first, under a named lock, before any row.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, timedelta, timezone
from decimal import Decimal
from typing import Any

import pymysql

from forebay.errors import Broken, Refusal, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.recognition import mysql_numbers
from forebay.sinks.sql import creating
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.ledger import NAME
from forebay.sinks.sql.mysql import catalog, errors
from forebay.sinks.sql.mysql.tls import tls_settings
from forebay.sinks.sql.mysql.values import literals, text_literal
from forebay.sinks.sql.server import GRACE, Login, ServerBackend
from forebay.sinks.sql.statements import Statements, assignments
from forebay.sinks.sql.table import Block, Column, TableDefinition
from forebay.sinks.sql.target import Target

_STATEMENT_BYTES = 2**20
_DATABASE_DENIED, _TABLE_DENIED = 1044, 1142
_LONGEST_KEY = 768  # characters of utf8mb4 in one InnoDB index
# The whole mode is set, since some of a server's would alter values or change how text is escaped.
_MODE = "STRICT_ALL_TABLES,NO_ZERO_DATE,NO_ZERO_IN_DATE,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION"
_NEXT_ID = re.compile(r" AUTO_\w+=\d+")
_SERVERS_OFFSET = (
    "TIMESTAMPDIFF(MINUTE, UTC_TIMESTAMP(), CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', @@global.time_zone))"
)


class MySQLBackend(ServerBackend):
    """Owns one PyMySQL connection, and knows the settings that it has given the session."""

    database = "mysql"
    limit_codes = frozenset(map(str, mysql_numbers.OVER_LIMIT))

    def __init__(self, login: Login, schema: str, timeout: float, target: Target) -> None:
        self.target, self._schema = target, schema
        self._seconds = math.ceil(timeout)
        self._waits = True
        self._zone, self._offset = "@@global.time_zone", UTC
        self._packet_limit = _STATEMENT_BYTES
        self._columns: dict[str, Column] = {}
        password = login.current_password()
        try:
            settings = tls_settings(login.settings)
            if password is not None:
                settings = settings | {"password": password.encode()}  # PyMySQL would encode text as Latin-1
            limit = self._seconds + GRACE
            self._db = pymysql.connect(autocommit=True, read_timeout=limit, write_timeout=limit, **settings)
        except Exception as error:  # a missing certificate file or login library is no pymysql.Error
            raise errors.failure_to_connect(error, login.scrubbed(error, password)) from None
        self._mariadb = "MariaDB" in self._db.get_server_info()
        # This frees the locks of a client that was lost in mid-transaction.
        idle = f", idle_write_transaction_timeout = {self._seconds}" if self._mariadb else ""
        try:
            with self.translating():
                [(self._packet_limit,)] = self.execute(
                    f"SET sql_mode = '{_MODE}', lock_wait_timeout = {self._seconds}, "
                    f"innodb_lock_wait_timeout = {self._seconds}{idle}",
                    "set session transaction isolation level read committed",
                    "SELECT @@max_allowed_packet",
                )
        except BaseException:
            self._db.close()
            raise

    def describe(self) -> TableDefinition:
        name, sql = self.target.table, self.dialect.quote(self._schema, self.target.table)
        found, ledgers = self._about(catalog.ENGINE, name), self._about(catalog.ENGINE, NAME)
        if not found and not self.target.create:
            remedy = f"create it, grant INSERT on it, or pass {spell('create=True')}"
            raise Broken(f"there is no table {sql} that this user can see; {remedy}")
        for table, engine, transactions in found + ledgers:
            if transactions != "YES":
                what = f"a {engine} table" if engine else "a view"
                raise Broken(
                    f"{self.dialect.quote(table)} is {what}, so a failed batch might stay half written; "
                    "write to a table with ENGINE=InnoDB"
                )
        if not found:
            return TableDefinition(name, self._schema, sql, {}, catalog.NAMES, None, bool(ledgers))

        # Read first, so that a change in between makes the description look older than it is, not newer.
        definition = self._definition(sql)
        rows = self.execute(f"SHOW FULL COLUMNS FROM {sql}")
        columns = [catalog.column_from(row, definition, self.target.json_text) for row in rows]
        self._columns = {column.name: column for column in columns}
        unique: dict[str, set[str]] = {}
        for index, column in self._about(catalog.UNIQUE, name):
            unique.setdefault(index, set()).add(column)
        indexes = tuple(map(frozenset, unique.values()))
        # Repeats are never merged, because a user without the TRIGGER privilege cannot see triggers.
        described = TableDefinition(
            found[0][0], self._schema, sql, self._columns, catalog.NAMES, definition, bool(ledgers), indexes
        )
        # An upsert here names no key. It fires on any unique index, or with none, never.
        if (
            self.target.on_conflict != "error"
            and not self.target.create
            and described.unindexed(self.target.key)
        ):
            raise Broken(
                f"no unique index of {sql} matches key={self.target.key}; add one, "
                f"or pass {spell('create=True')}"
            )
        return described

    def version(self, table: TableDefinition) -> object:
        return self._definition(table.sql)

    def begin(self, *, wait: bool = True) -> None:
        if wait != self._waits:
            self.execute(f"SET innodb_lock_wait_timeout = {self._seconds if wait else 1}")
            self._waits = wait
        self._set_zone()
        self._db.begin()

    def _set_zone(self) -> None:
        """A TIMESTAMP is written in the session's zone, and in a zone with summer time one hour repeats.

        So the session uses the server's present offset. UTC would do too, but would change what NOW() gives
        in defaults and triggers.
        """
        zone = "@@global.time_zone"
        if any(column.kind == "timestamptz" for column in self._columns.values()):
            [(minutes,)] = self.execute(f"SELECT {_SERVERS_OFFSET}")
            minutes = min(minutes, 13 * 60)  # MariaDB takes no offset past +13:00
            self._offset = timezone(timedelta(minutes=minutes))
            zone = f"'{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}'"
        if zone != self._zone:
            self.execute(f"SET time_zone = {zone}")
            self._zone = zone

    def insert(self, sql: Statements, block: Block) -> int:
        written = sum(self._db.query(statement) for statement in self._inserts(sql, block))
        return block.size - written if sql.target.on_conflict == "ignore" else 0

    def execute(self, *statements: str) -> list[Any]:
        rows: list[Any] = []
        with self._db.cursor() as cursor:
            for statement in statements:
                self._check_size(len(statement.encode()))
                cursor.execute(statement)
                rows += cursor.fetchall()
        return rows

    def change(self, statement: str) -> int:
        return int(self._db.query(statement))

    def commit(self) -> None:
        self._db.commit()

    def rollback(self) -> None:
        self._db.rollback()

    def close(self) -> None:
        self._db.close()

    def translate(self, error: Exception) -> SinkError | None:
        return errors.meaning(error, self._columns) if isinstance(error, pymysql.Error) else None

    def literals(self, values: list[Any], column: Column) -> list[str]:
        return literals(values, column, self._offset, self.execute)

    def lock_definition(self, table: TableDefinition) -> None:
        self._db.rollback()  # it has done nothing yet, and any ALTER would commit it
        if self.execute(f"SELECT GET_LOCK({_lock_name(table)}, {self._seconds})") != [(1,)]:
            raise Unavailable(f"another writer is altering {table.sql}")

    def unlock_definition(self, table: TableDefinition) -> None:
        with suppress(pymysql.Error):  # if the connection is lost, so is the lock, and the next use fails
            self.execute(f"DO RELEASE_LOCK({_lock_name(table)})")
        self.begin()

    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        quote, key = self.dialect.quote, creating.key_among(changes, table, self.target)
        parts, respellings = [], []
        for name, kind, was in changes:
            verb = "MODIFY " if was else "ADD " if table.columns else ""
            declared = self._declared(kind, is_key=name in key)
            parts.append(f"{verb}{quote(name)} {declared} COMMENT '{creating.COMMENT}{kind}'")
            if kind == "text" and was in catalog.AS_TEXT:
                respellings.append(f"{quote(name)} = {catalog.AS_TEXT[was].format(quote(name))}")
        if respellings:
            # No row may arrive between the ALTER and the UPDATE. If either fails, BEGIN ends this lock.
            try:
                self.execute(f"LOCK TABLES {table.sql} WRITE")
            except pymysql.Error as error:
                if error.args[0] not in (_DATABASE_DENIED, _TABLE_DENIED):
                    raise
        if table.columns:
            self.execute(f"ALTER TABLE {table.sql} {', '.join(parts)}")
        else:
            parts += [f"PRIMARY KEY ({', '.join(map(quote, key))})"] if key else []
            self.execute(f"CREATE TABLE {table.sql} ({', '.join(parts)}) ENGINE=InnoDB CHARSET=utf8mb4")
        if respellings:
            self.execute(f"UPDATE {table.sql} SET {', '.join(respellings)}", "UNLOCK TABLES")

    def is_column_name(self, name: str) -> bool:
        allowed = re.fullmatch(r"[ -\ud7ff\ue000-\uffff]+", name) is not None
        return allowed and not name[-1].isspace()

    def can_hold(self, kind: str, value: Any) -> bool:
        if kind != "decimal":
            return True
        exact = Decimal(repr(value) if type(value) is float else value)
        # NaN and infinity are refused later, and do not widen the column.
        return not exact.is_finite() or (exact.adjusted() < 35 and int(exact.as_tuple().exponent) >= -30)

    def would_alter(self, change: Change) -> str | None:
        if (change.was, change.kind) == ("float", "decimal"):
            column = self.dialect.quote(change.name)
            return f"{column} <> CAST({column} AS {catalog.TYPES['decimal']})"
        return super().would_alter(change)

    def _about(self, query: str, table: str) -> list[Any]:
        return self.execute(query.format(schema=text_literal(self._schema), table=text_literal(table)))

    def _definition(self, sql: str) -> str:
        """Text that changes with the table's columns, indexes, checks and engine, and not with its rows."""
        try:
            return _NEXT_ID.sub("", str(self.execute(f"SHOW CREATE TABLE {sql}")[0][1]))
        except pymysql.Error as error:
            if error.args[0] != _TABLE_DENIED:  # as for a user who has grants on columns only
                raise
            return str(self.execute(f"SHOW FULL COLUMNS FROM {sql}"))

    def _declared(self, kind: str, *, is_key: bool) -> str:
        length = _LONGEST_KEY // max(len(self.target.key), 1)
        if kind == "bytes" and is_key:
            return f"varbinary({length}) NOT NULL"
        # Oracle's JSON type would round numbers. Its JSON functions read text too.
        if catalog.TYPES[kind] != "longtext" and (kind != "json" or self._mariadb):
            return catalog.TYPES[kind] + (" NOT NULL" if is_key else "")
        if not is_key:
            return "longtext CHARACTER SET utf8mb4"
        # Under the default collation "a", "A" and "a " would be one key.
        return f"varchar({length}) COLLATE utf8mb4_{'nopad' if self._mariadb else '0900'}_bin NOT NULL"

    def _check_size(self, size: int) -> None:
        """Past the limit the server hangs up, often with no word of why, which would pass for an outage."""
        if size + 16 > self._packet_limit:
            raise Refusal(
                f"a row takes {size} bytes as SQL, and the server's max_allowed_packet is "
                f"{self._packet_limit}; raise that, or shorten the row",
                code="value",
            )

    def _inserts(self, sql: Statements, block: Block) -> Iterator[bytes]:
        # The anchor must be among the columns sent. MariaDB takes one that only the ending assigns for
        # given, and fills it with 0 or '' if it has no default.
        anchor = next(each for each in (*block.columns, *sql.table.columns.values()) if not each.generated)
        ending = self._on_duplicate(sql, block, self.dialect.quote(anchor.name)).encode()
        block = block if block.columns else Block.of([{}] * block.size, [anchor])
        names = sql.names([each.name for each in block.columns])
        start = f"INSERT INTO {sql.table.sql} ({names}) VALUES ".encode()
        rows = [f"({','.join(row)})".encode() for row in self.literal_rows(block)]
        self._check_size(len(start) + max(map(len, rows)) + len(ending))
        room = min(self._packet_limit - len(start) - len(ending) - 16, _STATEMENT_BYTES)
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
        # Each assignment sees those before it, so the column that `newer` compares comes last.
        names = sorted((each.name for each in block.columns), key=lambda name: name == sql.target.newer)
        given = {name: f"VALUES({quote(name)})" for name in names}
        changes = sql.changes(given) if sql.target.updates else {}
        if changes and (condition := sql.condition(given)):
            changes = {name: f"IF({condition}, {value}, {name})" for name, value in changes.items()}
        return f" ON DUPLICATE KEY UPDATE {', '.join(filter(None, [first, assignments(changes)]))}"


def _lock_name(table: TableDefinition) -> str:
    return f"'forebay {hashlib.sha256(table.sql.encode()).hexdigest()[:32]}'"
