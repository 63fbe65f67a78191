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
from operator import itemgetter

from forebay.errors import Refusal, SinkError
from forebay.sinks.sql import upserts
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.statements import Statements
from forebay.sinks.sql.table import Block, Column, Row, TableDefinition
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
        self, table: TableDefinition, target: Target, rows: Sequence[Row], columns: list[Column], stale: bool
    ) -> int:
        """Gives the number of rows that `on_conflict="ignore"` skipped.

        Args:
            stale: The rows are retried letters, and must not update anything.
        """
        backend, sql = self._backend, self._backend.statements(table, target)
        if stale:
            rows = upserts.arrange(rows, target, merge=True)
            if any(self._exist(sql, rows)):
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

    def should_try_as_update(self, error: SinkError, count: int) -> bool:
        """Whether to try again after `error`, since the database may take the same row as an UPDATE."""
        refused = isinstance(error, Refusal) and error.code not in _OWN_CODES
        tried = self._trying_update or self._looks_up_all
        self._trying_update = self._upserting and refused and count == 1 and not tried
        self._upserting = False
        return self._trying_update

    def _upsert(self, sql: Statements, rows: Sequence[Row]) -> None:
        backend, columns = self._backend, sql.table.columns
        required = {name for name, column in columns.items() if column.required}
        looks_up_all = self._looks_up_all or self._trying_update
        doubtful = [looks_up_all or not row.keys() >= required for row in rows]
        updates = self._updates(sql, rows, doubtful) if any(doubtful) else doubtful
        for is_update, part in groupby(zip(updates, rows, strict=True), itemgetter(0)):
            repeats = is_update or backend.upserts_repeats
            for run in upserts.statements([row for _, row in part], sql.target, repeats=repeats):
                block = Block.of(run, map(columns.__getitem__, run[0]))
                if not is_update:
                    backend.insert(sql, block)
                elif len(block.columns) > len(sql.target.key):
                    backend.update(sql, block)
        backend.flush()

    def _updates(self, sql: Statements, rows: Sequence[Row], doubtful: Sequence[bool]) -> list[bool]:
        """For each row: whether it is `doubtful`, and its key is in the table or in an earlier row."""
        firsts: dict[str, int] = {}
        updates, unknown = [False] * len(rows), []
        for place, row in enumerate(rows):
            key = [row.get(name) for name in sql.target.key]
            if any(value is None for value in key):
                continue
            if firsts.setdefault(repr(key), place) < place:
                updates[place] = doubtful[place]
            elif doubtful[place]:
                unknown.append(place)
        for place, exists in zip(unknown, self._exist(sql, [rows[place] for place in unknown]), strict=True):
            updates[place] = exists
        return updates

    def _exist(self, sql: Statements, rows: Sequence[Row]) -> list[bool]:
        """For each row, whether the table has its key."""
        columns = [
            sql.table.columns[name]._replace(has_default=False, nullable=True) for name in sql.target.key
        ]
        return [bool(found) for (found,) in self._backend.for_each_row(sql.exists, Block.of(rows, columns))]
