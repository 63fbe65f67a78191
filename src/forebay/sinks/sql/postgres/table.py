"""A PostgreSQL table. Rows go by COPY where that can say what is meant, and otherwise by INSERT."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import contains
from typing import Any

import psycopg

from forebay.errors import Broken, Refusal
from forebay.model.spelling import spell
from forebay.sinks.sql import creating
from forebay.sinks.sql.backend import about_column
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.dialects import postgres_literal
from forebay.sinks.sql.driver.server import ServerTable
from forebay.sinks.sql.driver.statements import Statements
from forebay.sinks.sql.postgres import catalog
from forebay.sinks.sql.postgres.backend import Deferred, PostgresBackend
from forebay.sinks.sql.postgres.copy_data import CopyEncoder
from forebay.sinks.sql.postgres.values import arrays, literals
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.upserts import ZONED_TIME

_ALTER_TIMEOUT = 3600.0  # widening a column rewrites the table
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_USED_BY_A_VIEW = "0A000"


class PostgresTable(ServerTable):
    """Leaves its statements with the backend, so that many can share a message."""

    backend: PostgresBackend
    upserts_repeats = False

    def __init__(self, schema: str | None, target: Target, backend: PostgresBackend) -> None:
        super().__init__(target, backend)
        self._schema = schema
        self._given_name = self.dialect.quote(schema, target.table)
        self._name_literal = postgres_literal(self._given_name)
        self._encoder = CopyEncoder(backend.connection)

    def describe(self) -> TableDefinition:
        # The version is read first, so that a change in between makes the description look older, not newer.
        queries = catalog.VERSION, catalog.TABLE, catalog.COLUMNS, catalog.UNIQUE
        version, found, attributes, indexes = self.backend.query_each(
            [query.format(name=self._name_literal) for query in queries]
        )
        if not found:
            return self._describe_missing()
        [(name, schema, ordinary, has_triggers)] = found
        return TableDefinition(
            name,
            schema,
            self.dialect.quote(schema, name),
            {row[0]: catalog.column_from(row, ordinary=ordinary) for row in attributes},
            catalog.NAMES,
            version[0][0] if version else None,
            unique=tuple(frozenset(names) for (names,) in indexes),
            merges=ordinary and not has_triggers,
            copies=ordinary,
        )

    def version(self) -> object:
        found = self.backend.execute(catalog.VERSION.format(name=self._name_literal))
        return found[0][0] if found else None

    def check_version(self, table: TableDefinition) -> None:
        version = catalog.VERSION.format(name=self._name_literal)
        self.backend.require(f"({version}) = {postgres_literal(str(table.version))}")

    def insert_rows(self, sql: Statements, rows: Sequence[Row], columns: list[Column]) -> int:
        if not _can_copy(sql, rows, columns):
            return super().insert_rows(sql, rows, columns)
        names = [column.name for column in columns]
        data_format, data = self._encoder.encode(rows, columns)
        copy = f"COPY {sql.table.sql} ({sql.names(names)}) FROM STDIN (FORMAT {data_format})"
        self.backend.defer([Deferred(copy, data, names)])
        return 0

    def insert(self, sql: Statements, block: Block) -> int:
        names = [column.name for column in block.columns]
        into, ending = f"{sql.table.sql} ({sql.names(names)})", sql.on_conflict(names)
        if not names:
            statements = [f"INSERT INTO {sql.table.sql} DEFAULT VALUES{ending}"] * block.size
        elif block.size > 1 and (unnested := arrays(block)):
            statements = [f"INSERT INTO {into} SELECT * FROM unnest({unnested}){ending}"]
        else:
            tuples = "),(".join(map(",".join, self.literal_rows(block)))
            statements = [f"INSERT INTO {into} VALUES ({tuples}){ending}"]
        self._defer(statements, block)
        if sql.target.updates:
            return 0  # a batch of upserts can be many blocks, which go in one message
        written = sum(self.backend.send_deferred()[-len(statements) :])
        return block.size - written if sql.target.on_conflict == "ignore" else 0

    def change_each(self, statement: Callable[[Mapping[str, str]], str], block: Block) -> None:
        self._defer(self.row_statements(statement, block), block)

    def is_zoned_time(self, text: str) -> str:
        return f"{text}::text ~ {postgres_literal(ZONED_TIME)}"

    def instant(self, text: str) -> str:
        # PostgreSQL would parse a literal with a direct cast before it evaluates the CASE.
        return f"{text}::text::timestamptz"

    def literals(self, values: list[Any], column: Column) -> list[str]:
        return literals(values, column)

    def lock_definition(self, table: TableDefinition) -> None:
        """The lock, and the longer timeout, last until the transaction ends."""
        self.backend.allow_seconds(_ALTER_TIMEOUT)
        name = postgres_literal(table.sql)
        self.backend.execute(f"SELECT 1 FROM pg_advisory_xact_lock(hashtext('forebay'), hashtext({name}))")

    def alterations(self, table: TableDefinition, changes: list[Change]) -> list[str]:
        quote, parts, comments = self.dialect.quote, [], []
        for change in changes:
            name, kind, was, _ = change
            column, declared = quote(name), catalog.TYPES[kind]
            if was is None:
                parts.append(f"{'ADD ' if table.columns else ''}{column} {declared}")
            elif declared != catalog.TYPES[was]:
                # JSON spells a float with all its digits, and a time as ISO 8601.
                parts.append(
                    f"ALTER {column} TYPE {declared} USING (to_json({column}) #>> '{{}}')::{declared}"
                )
            comments.append(f"COMMENT ON COLUMN {table.sql}.{column} IS '{change.comment}'")
        if table.columns:
            statements = [f"ALTER TABLE {table.sql} {', '.join(parts)}"] if parts else []
        else:
            key = [quote(name) for name in creating.key_among(changes, table, self.target)]
            parts += [f"PRIMARY KEY ({', '.join(key)})"] if key else []
            statements = [f"CREATE TABLE {table.sql} ({', '.join(parts)})"]
        return statements + comments

    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        # The DDL is part of the rows' transaction, so a bad row leaves no column behind.
        try:
            self.backend.execute("SET LOCAL extra_float_digits = 3", *self.alterations(table, changes))
        except psycopg.Error as error:
            if error.sqlstate != _USED_BY_A_VIEW:
                raise
            refusal = Refusal(
                "it is too narrow for a value, and a view keeps it from being widened", code="value"
            )
            raise about_column(refusal, next((name for name, _, was, _ in changes if was), None)) from None

    def is_column_name(self, name: str) -> bool:
        return bool(name) and "\0" not in name and name not in _SYSTEM_COLUMNS

    def _describe_missing(self) -> TableDefinition:
        if not self.target.create:
            remedy = f"create it, check its schema and its case, or pass {spell('create=True')}"
            raise Broken(f"there is no table {self._given_name}; {remedy}")
        schema = postgres_literal(self._schema) if self._schema else "current_schema()"
        found = self.backend.execute(catalog.SCHEMA.format(name=schema))
        if not found:
            raise Broken(f"there is no schema in which to make {self._given_name}; create one")
        [(schema,)], name = found, self.target.table
        return TableDefinition(name, schema, self.dialect.quote(schema, name), {}, catalog.NAMES, None)

    def _defer(self, statements: list[str], block: Block) -> None:
        find_column = partial(self._column_at_fault, block) if block.size == 1 else None
        self.backend.defer(Deferred(statement, find_column=find_column) for statement in statements)

    def _column_at_fault(self, row: Block, state: str | None) -> str | None:
        """Unlike COPY, a statement with literals does not say which column's value it could not take.

        So each value is tried in an INSERT of its own, which is planned and not run.
        """
        self.backend.rollback()
        names = [self.dialect.quote(column.name) for column in row.columns]
        pairs = zip(names, self.literal_rows(row)[0], strict=True)
        try:
            self.backend.execute(
                *(f"EXPLAIN INSERT INTO {self._given_name} ({n}) VALUES ({v})" for n, v in pairs)
            )
        except psycopg.Error as error:
            if error.sqlstate == state:
                return row.columns[self.backend.completed].name
        return None


def _can_copy(sql: Statements, rows: Sequence[Row], columns: list[Column]) -> bool:
    """COPY has no way to handle a conflict, or to ask for a column's default in only some rows."""
    if sql.target.on_conflict != "error" or not sql.table.copies or not columns:
        return False
    return all(all(map(contains, rows, repeat(column.name))) for column in columns if column.has_default)
