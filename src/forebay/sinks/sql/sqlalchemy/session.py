"""The steps of a write, on a SQLAlchemy connection."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from forebay.sinks.sql.dialects import DIALECTS
from forebay.sinks.sql.orm.conflicts import Match
from forebay.sinks.sql.orm.mysql import MySQLSettings
from forebay.sinks.sql.orm.session import OrmSession
from forebay.sinks.sql.sqlalchemy.columns import Columns
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.target import Target
from forebay.values import in_column, skipped_time


class SQLAlchemySession(OrmSession):
    """Writes with Core statements, so the columns' types, `default` and `onupdate` apply on any dialect."""

    def __init__(self, connection: sa.Connection, columns: Columns, target: Target) -> None:
        super().__init__(columns, target)
        self.vendor = connection.dialect.name
        self.schema = connection.schema_for_object(columns.table)
        self.in_test = connection.in_transaction()  # one from the pool never is
        self._connection = connection
        self._columns = columns

    @contextmanager
    def transaction(self) -> Iterator[None]:
        connection = self._connection
        if self.in_test:
            self._begin_in_sqlite()
            with connection.begin_nested():
                yield
            return
        if self.vendor != "sqlite" and connection.default_isolation_level:
            # An engine set to AUTOCOMMIT would have no transaction. The pool restores the engine's setting.
            level = "READ COMMITTED" if self.vendor in DIALECTS else connection.default_isolation_level
            connection.execution_options(isolation_level=level)
        with connection.begin():
            self._begin_in_sqlite()
            yield

    def execute(self, statement: str) -> Sequence[Sequence[Any]]:
        connection = self._connection
        # A statement by itself would begin a transaction and leave it open.
        with nullcontext() if connection.in_transaction() else connection.begin():
            result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
            return result.all() if result.returns_rows else []

    def rows_of(self, items: Sequence[Any], mysql: MySQLSettings | None) -> list[Row]:
        rows = super().rows_of(items, mysql)
        for name in self._columns.zoned:
            if mysql is not None:
                mysql.localize(rows, name, self._columns.by_name[name].nullable)
            elif self.vendor == "postgresql":
                self._add_zones(rows, name)
        return rows

    def _add_zones(self, rows: Sequence[Row], name: str) -> None:
        """Have the server place each naive time. asyncpg would place it in the client's zone."""
        if naive := [row for row in rows if isinstance(at := row.get(name), datetime) and not at.tzinfo]:
            local = sa.ARRAY(sa.DateTime())
            placed = sa.cast(
                sa.cast([row[name] for row in naive], local), sa.ARRAY(sa.DateTime(timezone=True))
            )
            instants, read_back = self._connection.execute(sa.select(placed, sa.cast(placed, local))).one()
            for row, aware, same in zip(naive, instants, read_back, strict=True):
                if same != row[name]:
                    with in_column(name):
                        raise skipped_time()
                row[name] = aware

    def find(self, names: tuple[str, ...], matches: Sequence[Match], *, lock: bool) -> Sequence[Row]:
        by_name, target = self._columns.by_name, self.target
        conditions = [
            sa.and_(by_name[name].in_(values), *(by_name[other] == value for other, value in fixed))
            for fixed, name, values in matches
        ]
        wanted = [*names, *target.add, *([target.newer] if target.newer else [])]
        query = sa.select(*(by_name[name] for name in wanted)).where(sa.or_(*conditions))
        if lock:
            query = query.order_by(*(by_name[name] for name in names)).with_for_update(key_share=True)
        return [dict(zip(wanted, row, strict=True)) for row in self._connection.execute(query)]

    def insert(self, rows: Sequence[Row]) -> None:
        # A statement takes its columns from its first row, and would drop the other rows' extra keys.
        rows = [self._columns.subclass | row for row in rows] if self._columns.subclass else rows
        for _, alike in groupby(rows, dict.keys):
            self._connection.execute(self._columns.table.insert(), list(map(self._parameters, alike)))

    def update(self, changes: Sequence[tuple[Row, Row]]) -> None:
        by_name = self._columns.by_name
        key = {f"forebay_key_{place}": name for place, name in enumerate(self.target.key)}
        statement = self._columns.table.update().where(*(by_name[key[at]] == sa.bindparam(at) for at in key))
        parameters = [self._parameters(new) | {at: old[key[at]] for at in key} for old, new in changes]
        self._connection.execute(statement, parameters)

    def _parameters(self, row: Row) -> Row:
        by_name = self._columns.by_name
        return {by_name[name].key: value for name, value in row.items()}

    def _begin_in_sqlite(self) -> None:
        """Python's driver begins a transaction only at the first write, and in autocommit mode never."""
        if self.vendor == "sqlite":
            driver: Any = self._connection.connection.driver_connection
            if not driver.in_transaction:
                self.execute("BEGIN IMMEDIATE")
            else:
                self._connection.execute(self._columns.table.delete().where(sa.false()))  # takes the lock
