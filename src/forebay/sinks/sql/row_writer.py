"""Choosing the statements that put a batch's rows into the table.

Most upserts are one INSERT that updates on a conflict. But a database checks such a row as a new one before
it looks for the conflict. So it refuses a partial row that leaves out a required column, or a negative
amount to add to a column that must stay positive, though the update would be valid. Rows like those are
looked up, and get an UPDATE each if their keys exist. Either way, rows are written in the order that
`upserts.arrange` gives.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from forebay.errors import Refusal, SinkError
from forebay.sinks.sql import upserts
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.statements import Statements
from forebay.sinks.sql.table import Block, Column, Row, Table
from forebay.sinks.sql.target import Target, stale_letter

_OWN_CODES = ("value", "column", "row")


class RowWriter:
    """Writes rows through a backend, inside a transaction that its caller owns."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._upserting = False
        """An upsert is under way, or has just failed."""
        self._trying_update = False
        """The last row was refused as an upsert, and is being tried as an UPDATE."""
        self._looks_up_all = False
        """That has worked, so this table refuses valid upserts for reasons that cannot be foreseen."""

    def write(
        self, table: Table, target: Target, rows: Sequence[Row], columns: list[Column], stale: bool
    ) -> int:
        """Gives the number of rows that `on_conflict="ignore"` skipped.

        Args:
            stale: The rows are retried letters, and must not update anything.
        """
        backend, sql = self._backend, self._backend.statements(table, target)
        if stale:
            rows = upserts.arrange(rows, target, merge=True)
            if self._existing(sql, rows):
                raise stale_letter()
            # A key that turns up from now on is a duplicate.
            sql = backend.statements(table, replace(target, on_conflict="error"))
        elif backend.is_server and target.key and target.on_conflict != "error":
            rows = upserts.arrange(rows, target, merge=target.updates and table.merges)
        if stale or not target.updates:
            return sum(backend.insert(sql, block) for block in backend.blocks(rows, columns))
        self._upserting = True
        self._upsert(sql, rows)
        self._looks_up_all |= self._trying_update
        self._upserting = self._trying_update = False
        return 0

    def has_another_way(self, error: SinkError, count: int) -> bool:
        """Whether to try again after `error`, since the database may take the same row as an UPDATE."""
        refused = isinstance(error, Refusal) and error.code not in _OWN_CODES
        tried = self._trying_update or self._looks_up_all
        self._trying_update = self._upserting and refused and count == 1 and not tried
        self._upserting = False
        return self._trying_update

    def _upsert(self, sql: Statements, rows: Sequence[Row]) -> None:
        backend, columns = self._backend, sql.table.columns
        if self._looks_up_all or self._trying_update:
            doubtful = rows
        else:
            required = {name for name, column in columns.items() if column.required}
            doubtful = [row for row in rows if not row.keys() >= required]
        existing = self._existing(sql, doubtful, rows) if doubtful else set()
        for exists, part in groupby(rows, lambda row: id(row) in existing) if existing else [(False, rows)]:
            for run in upserts.statements(list(part), sql.target, repeats=exists or backend.upserts_repeats):
                block = Block.of(run, map(columns.__getitem__, run[0]))
                if not exists:
                    backend.insert(sql, block)
                elif len(block.columns) > len(sql.target.key):
                    backend.for_each_row(sql.update, block)

    def _existing(self, sql: Statements, rows: Sequence[Row], batch: Sequence[Row] = ()) -> set[int]:
        """The ids of those `rows` whose keys are in the table, or in an earlier row of `batch`."""
        key = sql.target.key

        def spelling(row: Row) -> str | None:
            values = [row.get(name) for name in key]
            return None if any(value is None for value in values) else repr(values)

        keyed = [row for row in rows if all(row.get(name) is not None for name in key)]
        block = Block.of(keyed, map(sql.table.columns.__getitem__, key))
        answers = self._backend.for_each_row(sql.exists, block)
        existing = {id(row) for row, (found,) in zip(keyed, answers, strict=True) if found}

        firsts: dict[str | None, int] = {}
        for row in batch:
            firsts.setdefault(spelling(row), id(row))
        return existing | {id(row) for row in keyed if firsts.get(spelling(row), id(row)) != id(row)}
