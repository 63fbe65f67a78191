"""A connection to MySQL or MariaDB.

The session sets its own `sql_mode`, timeouts and time zone, so that no setting of the server's can alter a
value, or leave the ledger locked by a client that is gone.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC
from typing import Any

import pymysql

from forebay.errors import Refusal, SinkError, Unavailable
from forebay.recognition import mysql_numbers
from forebay.sinks.sql.backend import note_packet_limit
from forebay.sinks.sql.dialects import MYSQL
from forebay.sinks.sql.driver.backend import DriverBackend
from forebay.sinks.sql.driver.login import GRACE, Login
from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.mysql import errors
from forebay.sinks.sql.mysql.catalog import fixed_zone
from forebay.sinks.sql.mysql.tls import tls_settings
from forebay.sinks.sql.table import Column

# The whole mode is set, since some of a server's would alter values or change how text is escaped.
_MODE = "STRICT_ALL_TABLES,NO_ZERO_DATE,NO_ZERO_IN_DATE,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION"
_SERVERS_OFFSET = (
    "TIMESTAMPDIFF(MINUTE, UTC_TIMESTAMP(), CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', @@global.time_zone))"
)


class MySQLBackend(DriverBackend):
    """Owns one connection, and knows the settings that it has given the session.

    Attributes:
        connection: PyMySQL's.
        seconds: The most to wait for a lock.
        offset: The session's zone, in a transaction that may write a TIMESTAMP.
        packet_limit: The most bytes in a statement.
    """

    dialect = MYSQL
    limit_codes = frozenset(map(str, mysql_numbers.OVER_LIMIT))

    def __init__(self, login: Login, schema: str, timeout: float) -> None:
        self.schema = schema
        self.seconds = math.ceil(timeout)
        self.offset, self._zone = UTC, "@@global.time_zone"
        self.packet_limit = 2**20
        self._waits = True
        self._was_lent = False
        self._column_names: set[str] = set()
        self._writes_instants = False
        password = login.current_password()
        try:
            settings = tls_settings(login.settings)
            if password is not None:
                settings = settings | {"password": password.encode()}  # PyMySQL would encode text as Latin-1
            limit = self.seconds + GRACE
            self.connection = pymysql.connect(
                autocommit=True, read_timeout=limit, write_timeout=limit, **settings
            )
        except Exception as error:  # a missing certificate file or login library is no pymysql.Error
            raise errors.failure_to_connect(error, login.scrubbed(error, password)) from None
        self.is_mariadb = "MariaDB" in self.connection.get_server_info()
        # This timeout frees the locks of a client that was lost in mid-transaction.
        idle = f", idle_write_transaction_timeout = {self.seconds}" if self.is_mariadb else ""
        try:
            with self.translating():
                [(self.packet_limit, self._wait_timeout)] = self.execute(
                    f"SET sql_mode = '{_MODE}', lock_wait_timeout = {self.seconds}, "
                    f"innodb_lock_wait_timeout = {self.seconds}{idle}",
                    "set session transaction isolation level read committed",
                    "SELECT @@max_allowed_packet, @@wait_timeout",
                )
        except BaseException:
            self.connection.close()
            raise

    def expect(self, columns: Iterable[Column]) -> None:
        """Note columns that later transactions may write."""
        for column in columns:
            self._column_names.add(column.name)
            self._writes_instants |= column.kind == "timestamptz"

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[None]:
        """Oracle's MySQL has no timeout for an idle transaction, so that for an idle session stands in."""
        try:
            if not self.is_mariadb:
                self.execute(f"SET wait_timeout = {self.seconds}")
            with super().transaction(wait=wait):
                yield
        finally:
            if not self.is_mariadb:
                with suppress(pymysql.Error):  # if the connection is lost, the next use fails
                    self.execute(f"SET wait_timeout = {self._wait_timeout}")

    def begin(self, *, wait: bool = True) -> None:
        if wait != self._waits:
            self.execute(f"SET innodb_lock_wait_timeout = {self.seconds if wait else 1}")
            self._waits = wait
        self._set_zone()
        self.connection.begin()

    def _set_zone(self) -> None:
        """A TIMESTAMP is written in the session's zone, and in a zone with summer time one hour repeats.

        So the session uses the server's present offset. UTC would do too, but would change what NOW() gives
        in defaults and triggers.
        """
        zone = "@@global.time_zone"
        if self._writes_instants:
            [(minutes,)] = self.execute(f"SELECT {_SERVERS_OFFSET}")
            self.offset, offset = fixed_zone(minutes)
            zone = f"'{offset}'"
        if zone != self._zone:
            self.execute(f"SET time_zone = {zone}")
            self._zone = zone

    def execute(self, *statements: str) -> list[Any]:
        rows: list[Any] = []
        with self.connection.cursor(pymysql.cursors.Cursor) as cursor:
            for statement in statements:
                self.check_size(len(statement.encode()))
                cursor.execute(statement)
                rows += cursor.fetchall()
        return rows

    def change(self, statement: str | bytes) -> int:
        return int(self.connection.query(statement))

    def lend(self) -> Loan:
        self._was_lent = True
        return PyMySQLLoan(self)

    def commit(self) -> None:
        self.connection.commit()
        self.connection.autocommit(True)  # sends nothing unless `lend` has turned autocommit off

    def rollback(self) -> None:
        self.connection.rollback()
        self.connection.autocommit(True)

    def note_limit(self, error: Unavailable, batch: Sequence[Any]) -> None:
        super().note_limit(error, batch)
        if self._was_lent:  # the user's statements do not pass through `check_size`
            note_packet_limit(error, batch, self.packet_limit)

    def close(self) -> None:
        self.connection.close()

    def translate(self, error: Exception) -> SinkError | None:
        return errors.meaning(error, self._column_names) if isinstance(error, pymysql.Error) else None

    def check_size(self, size: int) -> None:
        """Past the limit the server hangs up, often with no word of why, which would pass for an outage."""
        if size + 16 > self.packet_limit:
            raise Refusal(
                f"a row takes {size} bytes as SQL, and the server's max_allowed_packet is "
                f"{self.packet_limit}; raise that, or shorten the row",
                code="value",
            )


class PyMySQLLoan(Loan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.idle_seconds = backend.seconds
        # If the server rolls back and `write` swallows that error, no later statement may commit.
        self.connection.autocommit(False)

    def end(self, error: Exception | None) -> None:
        self.ended_by_write = self.connection._closed  # `open` is also false if the connection was lost
