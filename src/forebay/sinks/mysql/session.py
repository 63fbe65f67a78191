"""A connection to MySQL or MariaDB."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import pymysql

from forebay.errors import BadItem, Broken, ForebayError
from forebay.sinks.mysql import errors as mysql_errors
from forebay.sinks.mysql.values import literal, text_literal
from forebay.sinks.sql.dialects import MYSQL
from forebay.sinks.sql.ledger import NAME
from forebay.sinks.sql.server import literals
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.table import DEFAULT, Block, Column, Layout, Table, quoted
from forebay.sinks.sql.target import Target

_GRACE = 2.0  # lets the server's own timeout come first, since that leaves no doubt about the outcome
_STATEMENT_BYTES = 2**20
# The whole mode is set, since some of a server's would alter values or change how text is escaped.
_MODE = "STRICT_ALL_TABLES,NO_ZERO_DATE,NO_ZERO_IN_DATE,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION"
_ON_DUPLICATE = "ON DUPLICATE KEY UPDATE"


def _name(name: str) -> str:
    return quoted(name, "`")


class MySQLSession(Session):
    _db: pymysql.Connection[pymysql.cursors.Cursor]
    dialect = MYSQL

    def __init__(
        self,
        settings: dict[str, Any],
        scrub: Callable[[object], str],
        database: str,
        target: Target,
        timeout: float,
    ) -> None:
        super().__init__(target)
        self._database = database
        self._seconds = math.ceil(timeout)
        self._patient = True
        patience = self._seconds + _GRACE
        try:
            self._db = pymysql.connect(
                autocommit=True, read_timeout=patience, write_timeout=patience, **settings
            )
        except Exception as error:  # a missing certificate file or authentication library is no pymysql.Error
            raise mysql_errors.failure_to_connect(error, scrub(error)) from None
        self._mariadb = "MariaDB" in self._db.get_server_info()
        # This frees the locks of a client that was lost in mid-transaction.
        idle = f", idle_write_transaction_timeout = {self._seconds}" if self._mariadb else ""
        try:
            with self._translating():
                [(self._packet_limit,)] = self.execute(
                    f"SET sql_mode = '{_MODE}', lock_wait_timeout = {self._seconds}, "
                    f"innodb_lock_wait_timeout = {self._seconds}{idle}",
                    "set session transaction isolation level read committed",
                    "SELECT @@max_allowed_packet",
                )
        except BaseException:
            self._db.close()
            raise

    def describe(self) -> Table:
        sql, ledger = (f"{_name(self._database)}.{_name(table)}" for table in (self.target.table, NAME))
        engine = (
            "SELECT table_name, engine, transactions FROM information_schema.tables "
            "LEFT JOIN information_schema.engines USING (engine) WHERE "
        )
        found = self.execute(engine + self._about(self.target.table))
        if not found:
            raise Broken(f"there is no table {sql} that this user can see; create it, or grant INSERT on it")
        ledgers = self.execute(engine + self._about(NAME))
        for table, kind, transactions in found + ledgers:
            if transactions != "YES":
                raise Broken(
                    f"{_name(table)} is {f'a {kind} table' if kind else 'a view'}, so a failed batch might "
                    "stay half written; write to a table with ENGINE=InnoDB"
                )
        columns = {
            # In this mode, DEFAULT would put 0 in an AUTO_INCREMENT column, where NULL draws a number.
            name.lower(): Column(name, kind, "auto_increment" not in extra, _is_generated(extra))
            for name, kind, extra in self.execute(
                "SELECT column_name, CAST(data_type AS CHAR), extra FROM information_schema.columns "
                f"WHERE {self._about(self.target.table)} ORDER BY ordinal_position"
            )
        }
        return Table(found[0][0], sql, columns, str.lower, ledger, bool(ledgers), self._check_key(sql))

    def begin(self, *, patient: bool = True) -> None:
        if patient != self._patient:
            self.execute(f"SET innodb_lock_wait_timeout = {self._seconds if patient else 1}")
            self._patient = patient
        self._db.begin()

    def check_defaults(self) -> None:
        """There is no need: a missing key is sent as DEFAULT."""

    def insert(self, table: Table, layout: Layout) -> None:
        updating = self.target.on_conflict == "update"
        for block in layout.blocks(lambda _: updating):
            for statement in self._inserts(table, block):
                self._db.query(statement)

    def execute(self, *statements: str) -> list[Any]:
        rows: list[Any] = []
        with self._db.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
                rows += cursor.fetchall()
        return rows

    def change(self, statement: str) -> int:
        with self._db.cursor() as cursor:
            return int(cursor.execute(statement))

    def literal(self, text: str) -> str:
        return text_literal(text)

    def translate(self, error: Exception) -> ForebayError | None:
        return (
            mysql_errors.meaning(error, mariadb=self._mariadb) if isinstance(error, pymysql.Error) else None
        )

    def _about(self, table: str) -> str:
        return f"table_schema = {self.literal(self._database)} AND table_name = {self.literal(table)}"

    def _check_key(self, sql: str) -> frozenset[str]:
        """An upsert here names no key. It fires on any unique index, or with none, never."""
        if self.target.on_conflict == "error" or not self.target.key:
            return frozenset()
        unique: dict[str, set[str]] = {}
        for index, column in self.execute(
            "SELECT index_name, column_name FROM information_schema.statistics "
            f"WHERE {self._about(self.target.table)} AND NOT non_unique"
        ):
            unique.setdefault(index, set()).add((column or "").lower())
        if {name.lower() for name in self.target.key} not in unique.values():
            raise Broken(f"no unique index of {sql} matches key={self.target.key}; add one")
        return frozenset({"other unique indexes"} if len(unique) > 1 else ())

    def _inserts(self, table: Table, block: Block) -> Iterator[bytes]:
        # The anchor must be among the columns sent. MariaDB takes one that only the ending assigns for
        # given, and fills it with 0 or '' if it has no default.
        anchor = next(column for column in (*block.columns, *table.columns.values()) if not column.generated)
        ending = self._on_duplicate(table, block, _name(anchor.name)).encode()
        if not block.columns:
            block = Block(block.size, [anchor], [[DEFAULT if anchor.has_default else None] * block.size])
        names = ", ".join(_name(column.name) for column in block.columns)
        start = f"INSERT INTO {table.sql} ({names}) VALUES ".encode()
        rows = [f"({','.join(row)})".encode() for row in literals(block, literal)]
        # Past the limit the server hangs up, often with no word of why, which would pass for an outage.
        room = self._packet_limit - len(start) - len(ending) - 16
        if (longest := max(map(len, rows))) > room:
            raise BadItem(
                f"a row takes {longest} bytes as SQL, and the server's max_allowed_packet is "
                f"{self._packet_limit}; raise that, or shorten the row"
            )
        first = size = 0
        for place, row in enumerate(rows):
            if size and size + len(row) > min(room, _STATEMENT_BYTES):
                yield start + b",".join(rows[first:place]) + ending
                first, size = place, 0
            size += len(row) + 1
        yield start + b",".join(rows[first:]) + ending

    def _on_duplicate(self, table: Table, block: Block, anchor: str) -> str:
        """The column `anchor` is set to itself, since the clause must set something.

        Never INSERT IGNORE, which would also cut text short and turn bad values into zeros.
        """
        if self.target.on_conflict == "error":
            return ""
        key = [_name(table.columns[name.lower()].name) for name in self.target.key]
        changes = [f"{anchor} = {anchor}"]
        if table.traits:
            # A clash on another index must not pass for the same row. A subquery that gives two rows is
            # the only way for an expression to raise.
            same = " AND ".join(f"{name} = VALUES({name})" for name in key)
            fail = "(SELECT NULL UNION ALL SELECT NULL)"
            changes = [f"{anchor} = IF({same}, {anchor}, {fail})"]
        if self.target.on_conflict == "update":
            given = [_name(column.name) for column in block.columns]
            changes += [f"{name} = VALUES({name})" for name in given if name not in key]
        return f" {_ON_DUPLICATE} {', '.join(changes)}"


def _is_generated(extra: str) -> bool:
    return "VIRTUAL GENERATED" in extra or "STORED GENERATED" in extra
