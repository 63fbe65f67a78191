"""A connection to PostgreSQL.

Rows go by COPY where that can say what is meant, and otherwise by an INSERT of the same text, so that a
value is parsed alike on either path.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psycopg

from forebay.errors import Broken, ForebayError
from forebay.sinks.postgres import errors as postgres_errors
from forebay.sinks.postgres.values import copy_text, literal, text_literal
from forebay.sinks.postgres.wire import Wire
from forebay.sinks.sql.dialects import POSTGRES
from forebay.sinks.sql.ledger import NAME
from forebay.sinks.sql.server import literals
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.standard import conflict_clause
from forebay.sinks.sql.table import DEFAULT, Block, Column, Layout, Table, quoted
from forebay.sinks.sql.target import Target

_GRACE = 2.0  # lets the server's own timeout come first, since that leaves no doubt about the outcome
_FORGET_TIMEOUT = 1.0

_TABLE = f"""
    SELECT c.relname, n.nspname, c.relkind, c.relhasrules OR c.relrowsecurity,
        EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = '{NAME}')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass({{name}})"""
_COLUMNS = """
    SELECT attname, concat_ws(' ', typoutput, (SELECT e.typoutput FROM pg_type e WHERE e.oid = t.typelem)),
        atthasdef OR attidentity <> '' OR typdefault IS NOT NULL, attgenerated <> '' OR attidentity = 'a'
    FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    WHERE attrelid = to_regclass({name}) AND attnum > 0 AND NOT attisdropped"""


class PostgresSession(Session):
    _db: Wire
    dialect = POSTGRES

    def __init__(
        self,
        settings: dict[str, Any],
        scrub: Callable[[object], str],
        schema: str | None,
        target: Target,
        timeout: float,
    ) -> None:
        super().__init__(target)
        self._timeout = timeout
        self._given_name = ".".join(quoted(part) for part in (schema, target.table) if part)
        try:
            self._db = Wire(psycopg.connect(**settings), timeout + _GRACE)
        except psycopg.Error as error:
            raise postgres_errors.failure_to_connect(scrub(error)) from None

    def describe(self) -> Table:
        given = self.literal(self._given_name)
        found = self.execute(_TABLE.format(name=given), _COLUMNS.format(name=given))
        if not found:
            raise Broken(f"there is no table {self._given_name}; create it, or check its schema and its case")
        (name, schema, kind, has_policies, has_ledger), *attributes = found
        ordinary = kind in "rp" and not has_policies
        columns = {
            # What is behind a view may have a default that the view does not show.
            column: Column(column, type_, has_default or not ordinary, generated)
            for column, type_, has_default, generated in attributes
        }
        sql, ledger = (f"{quoted(schema)}.{quoted(table)}" for table in (name, NAME))
        return Table(name, sql, columns, str, ledger, has_ledger, frozenset({"copies"} if ordinary else ()))

    def begin(self, *, patient: bool = True) -> None:
        limit = min(math.ceil(1000 * (self._timeout if patient else _FORGET_TIMEOUT)), 2**31 - 1)
        self._db.opening = (
            "begin isolation level read committed",
            f"SET LOCAL statement_timeout = {limit}",
            f"SET LOCAL lock_timeout = {math.ceil(limit * 0.9)}",  # tells a wait from too much work
            f"SET LOCAL idle_in_transaction_session_timeout = {limit}",  # frees the locks of a lost client
        )

    def insert(self, table: Table, layout: Layout) -> None:
        updating = self.target.on_conflict == "update"
        statements: list[str] = []
        for block in layout.blocks(lambda _: updating):
            if self._can_copy(table, block):
                self._copy(table, block)
            else:
                statements += self._inserts(table, block)
        self.execute(*statements)

    def execute(self, *statements: str) -> list[Any]:
        results = self._db.run(statements) if statements else []
        return [row for result in results if result.ntuples for row in self._db.rows(result)]

    def change(self, statement: str) -> int:
        return self._db.run([statement])[-1].command_tuples or 0

    def literal(self, text: str) -> str:
        return text_literal(text)

    def translate(self, error: Exception) -> ForebayError | None:
        return postgres_errors.meaning(error) if isinstance(error, psycopg.Error) else None

    def _can_copy(self, table: Table, block: Block) -> bool:
        if self.target.on_conflict != "error" or "copies" not in table.traits or not block.columns:
            return False
        pairs = zip(block.columns, block.values, strict=True)
        return not any(column.has_default and type(DEFAULT) in map(type, values) for column, values in pairs)

    def _copy(self, table: Table, block: Block) -> None:
        names = ", ".join(quoted(column.name) for column in block.columns)
        self._db.run([f"COPY {table.sql} ({names}) FROM STDIN"], lambda: copy_text(block))

    def _inserts(self, table: Table, block: Block) -> Iterator[str]:
        names = [quoted(column.name) for column in block.columns]
        ending = conflict_clause(self.target, names)
        if not names:
            yield from [f"INSERT INTO {table.sql} DEFAULT VALUES{ending}"] * block.size
            return
        rows = literals(block, literal)
        updating = self.target.on_conflict == "update"
        key = [place for place, column in enumerate(block.columns) if column.name in self.target.key]
        for run in _without_repeats(rows, key) if updating and key else [rows]:
            tuples = "),(".join(map(",".join, run))
            yield f"INSERT INTO {table.sql} ({', '.join(names)}) VALUES ({tuples}){ending}"


def _without_repeats(rows: Sequence[tuple[str, ...]], key: list[int]) -> Iterator[list[tuple[str, ...]]]:
    """One upsert may not touch a row twice, so each repeat of a key begins another."""
    run: dict[tuple[str, ...], tuple[str, ...]] = {}
    for row in rows:
        if (value := tuple(row[place] for place in key)) in run:
            yield list(run.values())
            run = {}
        run[value] = row
    yield list(run.values())
