"""The queries that write a SQLAlchemy table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import groupby
from operator import eq
from typing import Any

import sqlalchemy as sa

from forebay.sinks.sql.orm.writer import Match, OrmWriter
from forebay.sinks.sql.sqlalchemy.backend import SQLAlchemyBackend
from forebay.sinks.sql.sqlalchemy.columns import SQLAlchemyColumns
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.writer import Scope
from forebay.values import in_column, skipped_time


class SQLAlchemyWriter(OrmWriter):
    """Writes with Core statements, so the columns' types, `default` and `onupdate` apply on any dialect."""

    backend: SQLAlchemyBackend
    _columns: SQLAlchemyColumns

    def scope(self) -> Scope:
        return Scope(self.backend.connection.schema_for_object(self._columns.table), self.target.table)

    def has_default(self, name: str) -> bool:
        column = self._columns.by_name[name]
        return column.default is not None or column.server_default is not None

    def json_encoders(self) -> dict[str, Callable[[Any], Any]]:
        dialect = self.backend.connection.dialect
        types = {name: column.type.dialect_impl(dialect) for name, column in self._columns.by_name.items()}
        return {
            name: kind.bind_processor(dialect)
            for name, kind in types.items()
            if isinstance(getattr(kind, "impl", kind), sa.JSON)  # a `TypeDecorator` has an `impl`
        }

    def as_value(self, sql: str) -> Any:
        return sa.literal_column(sql)

    def lay_out(self, rows: Sequence[Row], on_create: Callable[[], None]) -> Sequence[Row]:
        rows = super().lay_out(rows, on_create)
        for name in self._columns.zoned:
            if (mysql := self.backend.mysql) is not None:
                mysql.localize(rows, name, self._columns.by_name[name].nullable)
            elif self.backend.database == "postgresql":
                self._add_zones(rows, name)
        return rows

    def _add_zones(self, rows: Sequence[Row], name: str) -> None:
        """Have the server place each naive time. asyncpg would place it in the client's zone."""
        if naive := [row for row in rows if isinstance(at := row.get(name), datetime) and not at.tzinfo]:
            local = sa.ARRAY(sa.DateTime())
            placed = sa.cast(
                sa.cast([row[name] for row in naive], local), sa.ARRAY(sa.DateTime(timezone=True))
            )
            instants, read_back = self.backend.connection.execute(
                sa.select(placed, sa.cast(placed, local))
            ).one()
            for row, aware, same in zip(naive, instants, read_back, strict=True):
                if same != row[name]:
                    with in_column(name):
                        raise skipped_time()
                row[name] = aware

    def find(self, names: tuple[str, ...], matches: Sequence[Match], *, lock: bool) -> Sequence[Row]:
        by_name, target = self._columns.by_name, self.target
        wanted = [*names, *target.add, *([target.newer] if target.newer else [])]
        query = sa.select(*(by_name[name] for name in wanted)).where(self._condition(matches))
        if lock:
            query = query.order_by(*(by_name[name] for name in names)).with_for_update(key_share=True)
        return [dict(zip(wanted, row, strict=True)) for row in self.backend.connection.execute(query)]

    def create(self, rows: Sequence[Row]) -> None:
        # A statement takes its columns from its first row, and would drop the other rows' extra keys.
        rows = [self._columns.subclass | row for row in rows] if self._columns.subclass else rows
        for _, alike in groupby(rows, dict.keys):
            statement, parameters = self._columns.table.insert(), list(map(self._parameters, alike))
            if self._has_expressions(parameters):
                self.backend.connection.execute(statement.values(parameters))
            else:
                self.backend.connection.execute(statement, parameters)

    def update(self, changes: Sequence[tuple[Row, Row]]) -> None:
        by_name = self._columns.by_name
        key = {f"forebay_key_{place}": name for place, name in enumerate(self.target.key)}
        same: Any = sa.ColumnOperators.is_not_distinct_from if self.nulls_conflict else eq
        statement = self._columns.table.update().where(
            *(same(by_name[key[at]], sa.bindparam(at)) for at in key)
        )
        pairs = [(self._parameters(new), {at: old[key[at]] for at in key}) for old, new in changes]
        if self._has_expressions([values for values, _ in pairs]):
            for values, keys in pairs:
                self.backend.connection.execute(statement.values(values), keys)
        else:
            self.backend.connection.execute(statement, [values | keys for values, keys in pairs])

    def destroy(self, matches: Sequence[Match]) -> None:
        self.backend.connection.execute(self._columns.table.delete().where(self._condition(matches)))

    def _has_expressions(self, rows: Sequence[Row]) -> bool:
        """What `as_value` gave cannot be a parameter, so it has to go into the statement."""
        return self.backend.vendor() == "mysql" and any(
            isinstance(value, sa.ColumnClause) for row in rows for value in row.values()
        )

    def _parameters(self, row: Row) -> Row:
        by_name = self._columns.by_name
        return {by_name[name].key: value for name, value in row.items()}

    def _condition(self, matches: Sequence[Match]) -> Any:
        by_name = self._columns.by_name
        conditions = [
            [by_name[other] == value for other, value in fixed]
            + ([by_name[name].in_(values)] if name else [])
            for fixed, name, values in matches
        ]
        return sa.or_(*(sa.and_(*parts) for parts in conditions))
