"""A connection to PostgreSQL.

Rows go by COPY where that can say what is meant, and otherwise by an INSERT of literals. A stream's only
writer sends the whole transaction as one message: BEGIN, the COPY, a guard and COMMIT. The guard updates the
ledger, and fails if that or the table's definition is not as expected, which stops the message before COMMIT.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import psycopg

from forebay.errors import Broken, Refusal, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.recognition import sqlstate
from forebay.sinks.sql import creating
from forebay.sinks.sql.backend import Outdated, about_column
from forebay.sinks.sql.creating import Change
from forebay.sinks.sql.dialects import postgres_literal
from forebay.sinks.sql.postgres import catalog, errors
from forebay.sinks.sql.postgres.connection import Connection
from forebay.sinks.sql.postgres.values import arrays, copy_data, literals
from forebay.sinks.sql.server import GRACE, Login, ServerBackend
from forebay.sinks.sql.statements import Statements
from forebay.sinks.sql.table import Block, Column, TableDefinition
from forebay.sinks.sql.target import Target
from forebay.values import Default

_BRIEF_TIMEOUT = 1.0
_ALTER_TIMEOUT = 3600.0  # widening a column rewrites the table
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_USED_BY_A_VIEW = "0A000"
_GUARD_COMMENT = (
    "/* forebay: if this fails, the table or its ledger changed, and the batch is written again */"
)


class PostgresBackend(ServerBackend):
    """Owns one connection, and the statements that are put off so that they can share a message."""

    database = "postgresql"
    upserts_repeats = False
    limit_codes = sqlstate.OVER_LIMIT

    def __init__(self, login: Login, schema: str | None, timeout: float, target: Target) -> None:
        self.target, self._schema, self._timeout = target, schema, timeout
        self._given_name = self.dialect.quote(schema, target.table)
        self._name_literal = postgres_literal(self._given_name)
        self._pending_copy: tuple[str, Callable[[], bytes]] | None = None
        self._pending: list[tuple[str, Block]] = []
        self._sent_columns: Sequence[str] = ()
        password = login.current_password()
        try:
            settings = login.settings if password is None else login.settings | {"password": password}
            self._db = Connection(psycopg.connect(**settings), timeout + GRACE)
        except psycopg.Error as error:
            raise errors.failure_to_connect(login.scrubbed(error, password)) from None

    def describe(self) -> TableDefinition:
        # The version is read first, so that a change in between makes the description look older, not newer.
        queries = catalog.VERSION, catalog.TABLE, catalog.COLUMNS, catalog.UNIQUE
        results = self._db.run([query.format(name=self._name_literal) for query in queries])
        version, found, attributes, indexes = map(self._db.rows, results)
        if not found:
            return self._describe_missing()
        [(name, schema, ordinary, has_triggers, has_ledger)] = found
        return TableDefinition(
            name,
            schema,
            self.dialect.quote(schema, name),
            {row[0]: catalog.column_from(row, ordinary=ordinary) for row in attributes},
            catalog.NAMES,
            version[0][0] if version else None,
            has_ledger,
            unique=tuple(frozenset(names) for (names,) in indexes),
            merges=ordinary and not has_triggers,
            copies=ordinary,
        )

    def version(self, table: TableDefinition) -> object:
        found = self.execute(catalog.VERSION.format(name=self._name_literal))
        return found[0][0] if found else None

    def begin(self, *, wait: bool = True) -> None:
        limit = self._timeout if wait else _BRIEF_TIMEOUT
        self._db.timeout = self._timeout + GRACE
        self._db.opening = (
            "begin isolation level read committed",
            f"SET LOCAL statement_timeout = {_milliseconds(limit)}",
            f"SET LOCAL lock_timeout = {_milliseconds(limit * 0.9)}",  # tells a wait from too much work
            # This frees the locks of a client that was lost in mid-transaction.
            f"SET LOCAL idle_in_transaction_session_timeout = {_milliseconds(limit)}",
        )

    def insert(self, sql: Statements, block: Block) -> int:
        names = self._sent_columns = [column.name for column in block.columns]
        into, ending = f"{sql.table.sql} ({sql.names(names)})", sql.on_conflict(names)
        if self._can_copy(sql, block):  # such a block is the whole batch
            data_format, data = copy_data(block, self._db.psycopg)
            self._pending_copy = f"COPY {into} FROM STDIN (FORMAT {data_format})", data
            return 0
        if not names:
            self._pending += [(f"INSERT INTO {sql.table.sql} DEFAULT VALUES{ending}", block)] * block.size
        elif block.size > 1 and (unnested := arrays(block)):
            self._pending.append((f"INSERT INTO {into} SELECT * FROM unnest({unnested}){ending}", block))
        else:
            tuples = "),(".join(map(",".join, self.literal_rows(block)))
            self._pending.append((f"INSERT INTO {into} VALUES ({tuples}){ending}", block))
        if sql.target.updates:
            return 0  # a batch of upserts can be many blocks, which go in one message
        written = self._send_pending()
        return block.size - written if sql.target.on_conflict == "ignore" else 0

    def update(self, sql: Statements, block: Block) -> None:
        self._pending += [(statement, block) for statement in self.row_statements(sql.update, block)]

    def flush(self) -> None:
        self._send_pending()
        if self._pending_copy is not None:
            (statement, data), self._pending_copy = self._pending_copy, None
            self._db.run([statement], data)

    def commit_if(self, table: TableDefinition, update: str | None) -> bool:
        version = catalog.VERSION.format(name=self._name_literal)
        unaltered = f"({version}) = {postgres_literal(str(table.version))}"
        if update is None:
            guard = f"SELECT 1 / count(*) WHERE {unaltered}"
        else:
            guard = (
                f"WITH swapped AS ({update} RETURNING 1) SELECT 1 / count(*) FROM swapped WHERE {unaltered}"
            )
        (copy, data), self._pending_copy = self._pending_copy or (None, None), None
        before = [copy] if copy else []
        try:
            with self.committing():
                self._db.run([*before, f"{_GUARD_COMMENT} {guard}", "COMMIT"], data)
        except SinkError as error:
            if self._db.completed == len(before) and not isinstance(error, Unavailable):
                raise Outdated from None
            raise
        return True

    def execute(self, *statements: str) -> list[Any]:
        results = self._db.run(statements) if statements else []
        return [row for result in results if result.ntuples for row in self._db.rows(result)]

    def change(self, statement: str) -> int:
        return self._db.run([statement])[0].command_tuples or 0

    def commit(self) -> None:
        self._db.run(["COMMIT"])

    def rollback(self) -> None:
        self._pending, self._pending_copy, self._db.opening = [], None, ()
        if self._db.psycopg.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            self._db.run(["ROLLBACK"])

    def close(self) -> None:
        self._db.psycopg.close()

    def surely_uncommitted(self) -> bool:
        return not self._db.may_have_run

    def translate(self, error: Exception) -> SinkError | None:
        if not isinstance(error, psycopg.Error):
            return None
        return errors.meaning(error, self._db.message, self._sent_columns)

    def literals(self, values: list[Any], column: Column) -> list[str]:
        return literals(values, column)

    def lock_definition(self, table: TableDefinition) -> None:
        """The lock, and the longer timeout, last until the transaction ends."""
        self._db.timeout = max(self._timeout, _ALTER_TIMEOUT) + GRACE
        name = postgres_literal(table.sql)
        self.execute(
            f"SET LOCAL statement_timeout = {_milliseconds(max(self._timeout, _ALTER_TIMEOUT))}",
            f"SELECT 1 FROM pg_advisory_xact_lock(hashtext('forebay'), hashtext({name}))",
        )

    def alter(self, table: TableDefinition, changes: list[Change]) -> None:
        # This is part of the rows' transaction, so a bad row leaves no column behind.
        quote, parts, comments = self.dialect.quote, [], []
        for name, kind, was in changes:
            column, declared = quote(name), catalog.TYPES[kind]
            if was is None:
                parts.append(f"{'ADD ' if table.columns else ''}{column} {declared}")
            elif declared != catalog.TYPES[was]:
                # JSON spells a float with all its digits, and a time as ISO 8601.
                parts.append(
                    f"ALTER {column} TYPE {declared} USING (to_json({column}) #>> '{{}}')::{declared}"
                )
            comments.append(f"COMMENT ON COLUMN {table.sql}.{column} IS '{creating.COMMENT}{kind}'")
        if table.columns:
            statements = [f"ALTER TABLE {table.sql} {', '.join(parts)}"] if parts else []
        else:
            key = [quote(name) for name in creating.key_among(changes, table, self.target)]
            parts += [f"PRIMARY KEY ({', '.join(key)})"] if key else []
            statements = [f"CREATE TABLE {table.sql} ({', '.join(parts)})"]
        try:
            self.execute("SET LOCAL extra_float_digits = 3", *statements, *comments)
        except psycopg.Error as error:
            if error.sqlstate != _USED_BY_A_VIEW:
                raise
            refusal = Refusal(
                "it is too narrow for a value, and a view keeps it from being widened", code="value"
            )
            raise about_column(refusal, next((name for name, _, was in changes if was), None)) from None

    def is_column_name(self, name: str) -> bool:
        return bool(name) and "\0" not in name and name not in _SYSTEM_COLUMNS

    def _describe_missing(self) -> TableDefinition:
        if not self.target.create:
            remedy = f"create it, check its schema and its case, or pass {spell('create=True')}"
            raise Broken(f"there is no table {self._given_name}; {remedy}")
        schema = postgres_literal(self._schema) if self._schema else "current_schema()"
        found = self.execute(catalog.SCHEMA.format(name=schema))
        if not found:
            raise Broken(f"there is no schema in which to make {self._given_name}; create one")
        [(schema, has_ledger)], name = found, self.target.table
        return TableDefinition(
            name, schema, self.dialect.quote(schema, name), {}, catalog.NAMES, None, has_ledger
        )

    def _can_copy(self, sql: Statements, block: Block) -> bool:
        if sql.target.on_conflict != "error" or not sql.table.copies or not block.columns:
            return False
        pairs = zip(block.columns, block.values, strict=True)
        return not any(column.has_default and Default in map(type, values) for column, values in pairs)

    def _send_pending(self) -> int:
        """Gives the number of rows that the statements changed."""
        pending, self._pending = self._pending, []
        try:
            with self.translating():
                results = self._db.run([statement for statement, _ in pending]) if pending else []
        except Refusal as error:
            _, block = pending[0]
            is_constraint = (error.code or "").startswith("23")
            if len(pending) == block.size == 1 and not is_constraint and error.column is None:
                about_column(error, self._column_at_fault(block, error.code))
            raise
        return sum(result.command_tuples or 0 for result in results)

    def _column_at_fault(self, row: Block, state: str | None) -> str | None:
        """Unlike COPY, a statement with literals does not say which column's value it could not take.

        So each value is tried in an INSERT of its own, which is planned and not run.
        """
        self.rollback()
        names = [self.dialect.quote(column.name) for column in row.columns]
        pairs = zip(names, self.literal_rows(row)[0], strict=True)
        try:
            self.execute(*(f"EXPLAIN INSERT INTO {self._given_name} ({n}) VALUES ({v})" for n, v in pairs))
        except psycopg.Error as error:
            if error.sqlstate == state:
                return row.columns[self._db.completed].name
        return None


def _milliseconds(seconds: float) -> int:
    return min(math.ceil(1000 * seconds), 2**31 - 1)
