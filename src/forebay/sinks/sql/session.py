"""The transaction in which one connection writes a batch exactly once.

The rows go in first, and only then is the ledger locked and read. So concurrent batches of one stream wait
for one another just from there to the commit. If the ledger shows that some rows were written already, the
transaction is rolled back and run again without them.

A session remembers the table's definition and the ledger's last page, to save statements. What must stay
true: nothing is committed, and no row is blamed, on the strength of what is remembered. Each transaction
checks both before it commits, and both are read again before an error is passed on.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from forebay.errors import BadItem, Broken, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.rows import as_mapping
from forebay.sinks.sql.backend import Backend, Outdated
from forebay.sinks.sql.layout import check_given, lay_out, resolve
from forebay.sinks.sql.ledger import NAME, Claim, Page
from forebay.sinks.sql.row_writer import RowWriter
from forebay.sinks.sql.table import TableDefinition, keys_of
from forebay.sinks.sql.target import Target

log = logging.getLogger("forebay")

_GRANT = "grant SELECT, INSERT, UPDATE and DELETE on it"
_MOST_ATTEMPTS = 100
_BATCHES_AFTER_ANOTHER_WRITER = 100


class Session:
    """Owns a backend, and what has been learnt through it. One thread uses it at a time."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self.backend = backend
        self.usable = True
        self._target = target
        self._writer = RowWriter(backend)
        self._table: TableDefinition | None = None
        self._replaying = False
        """The last batch had been written before, so the next may have been too."""
        self._page: Page | None = None
        """The stream's only page, as this session left it."""
        self._batches_until_sole_writer = 1
        """How many more must find `_page` untouched before this counts as the stream's only writer."""

    def close(self) -> None:
        self.backend.close()

    def table(self, *, afresh: bool = False) -> TableDefinition:
        """The table's definition. Raises `Broken` if it does not suit the sink's options."""
        if self._table is None or afresh:
            self._table = None
            with self.backend.translating():
                table = self.backend.describe()
            self._resolved(table)
            self._table = table
        return self._table

    def write(self, batch: Sequence[Any], claim: Claim | None, examples: Mapping[str, Any]) -> int:
        """Write the items that the ledger lacks. Gives the number that `on_conflict="ignore"` skipped."""
        # Most batches are new, so the ledger is read in advance only after one that was not.
        self.table(afresh=self._replaying)
        skip = self._already_written(claim) if self._replaying else frozenset[int]()
        stale, ignored = self._target.may_be_stale(batch), 0
        for _ in range(_MOST_ATTEMPTS):
            if len(skip) == len(batch):
                break
            items = [item for place, item in enumerate(batch) if place not in skip] if skip else batch
            table = self.table()
            try:
                ignored = self._attempt(items, claim, skip, examples, stale)
                break
            except Outdated:
                self.table(afresh=True)
                skip = self._already_written(claim)
            except SinkError as error:
                if isinstance(error, Unavailable) or not self.usable:
                    raise
                # The table may have been altered, and a key may clash only because this item is written.
                before = table, skip
                self.table(afresh=not isinstance(error, BadItem) or self._was_altered(table))
                skip = self._already_written(claim)
                if (self.table(), skip) == before and not self._writer.should_try_as_update(
                    error, len(items)
                ):
                    raise
        else:
            raise Unavailable("the table or its ledger keeps changing during the write")
        self._replaying = bool(skip)
        if skip:
            log.debug("%s shows that %d of %d rows are already written", NAME, len(skip), len(batch))
        return ignored

    def recorded(self, streams: Sequence[str]) -> set[str]:
        """Those of `streams` that the ledger has any record of."""
        table = self.table(afresh=True)
        if not (table.has_ledger and table.columns):
            return set()
        ledger = self.backend.ledger(table)
        with self._on_ledger():
            return {stream for stream in streams if self.backend.execute(ledger.recorded(stream))}

    def forget(self, streams: Sequence[str]) -> None:
        if self.table().has_ledger:
            with self._transaction(wait=False):
                self.backend.execute(self.backend.ledger(self.table()).forget(streams))
                self.backend.commit()

    def _resolved(self, table: TableDefinition) -> Target:
        return resolve(self._target, table, typed=self.backend.is_server)

    def _was_altered(self, table: TableDefinition) -> bool:
        if not table.columns:
            return True  # another writer may have made it
        try:
            with self.backend.translating():
                return self.backend.version(table) != table.version
        except Broken:
            return True

    def _already_written(self, claim: Claim | None) -> frozenset[int]:
        """The places of the items that are not to be written."""
        if claim is None:
            return frozenset()
        table = self.table()
        if not (table.has_ledger and table.columns):  # the records of a table that is gone are void
            return self.backend.ledger(table).enter(claim, []).skip
        try:
            with self._on_ledger():
                answer = self.backend.execute(*self.backend.ledger(table).read(claim))
        except Broken:
            if self.table(afresh=True).has_ledger:
                raise
            answer = []
        return self.backend.ledger(table).enter(claim, answer).skip

    def _attempt(
        self,
        items: Sequence[Any],
        claim: Claim | None,
        skip: frozenset[int],
        examples: Mapping[str, Any],
        stale: bool,
    ) -> int:
        """One transaction. Raises `Outdated` if the table has changed, or `skip` proves wrong."""
        rows = items if set(map(type, items)) == {dict} else list(map(as_mapping, items))
        keys = keys_of(rows)
        check_given(rows, keys, self.table(), self._target)
        if claim is not None and not self.table().has_ledger:
            self._create_ledger()
        table = self.table()
        with self._transaction():
            if self._target.create:
                table = self.backend.extend(table, rows, keys, examples)
            target = self._resolved(table)
            rows, columns = lay_out(rows, keys, table, target)
            ignored = self._writer.write(table, target, rows, columns, stale)
            if claim is None:
                self.backend.commit_if(table, None)
            elif skip or not self._commit_as_only_writer(table, claim):
                self._record_and_commit(table, claim, skip)
        self._table = table
        return ignored

    def _commit_as_only_writer(self, table: TableDefinition, claim: Claim) -> bool:
        """Lock, check and record in one statement, which works if no one else has touched the stream."""
        if self._page is None or self._batches_until_sole_writer > 0:
            return False
        if (swap := self.backend.ledger(table).swap(claim, self._page)) is None:
            return False
        # A wrong guess can cost the whole transaction, so many batches must pass before the next.
        self._batches_until_sole_writer = _BATCHES_AFTER_ANOTHER_WRITER
        try:
            if not self.backend.commit_if(table, swap[0]):
                return False
        except BadItem:
            self._batches_until_sole_writer = 0  # the guess was not at fault
            raise
        self._page, self._batches_until_sole_writer = swap[1], 0
        return True

    def _record_and_commit(self, table: TableDefinition, claim: Claim, skip: frozenset[int]) -> None:
        backend, ledger = self.backend, self.backend.ledger(table)
        backend.flush()
        backend.check_version(table)
        with self._on_ledger():
            answer = backend.execute(ledger.lock(claim), *ledger.read(claim))
        entry = ledger.enter(claim, answer)
        if entry.skip != skip:
            raise Outdated
        with self._on_ledger():
            backend.execute(*entry.statements)
        with backend.committing():
            backend.commit()
        if entry.before == self._page:
            self._batches_until_sole_writer -= 1
        elif self._page is not None and entry.before is not None and entry.before.stream == self._page.stream:
            self._batches_until_sole_writer = _BATCHES_AFTER_ANOTHER_WRITER
        self._page = entry.after

    def _create_ledger(self) -> None:
        statement = self.backend.ledger(self.table()).create()
        self._table = None
        try:
            with self.backend.translating():
                self.backend.execute(statement)
        except Unavailable:
            raise
        except SinkError as error:
            # Even with IF NOT EXISTS, the loser of a race to create it can get an error.
            if not self.table().has_ledger:
                remedy = f"{_do_without()}, or {_GRANT} once an owner has run: {statement}"
                raise Broken(f"cannot create {NAME}: {error}; {remedy}", code=error.code) from None

    @contextmanager
    def _on_ledger(self) -> Iterator[None]:
        """No row is at fault for what goes wrong with the ledger."""
        try:
            with self.backend.translating():
                yield
        except Unavailable:
            raise
        except SinkError as error:
            remedy = f"; {_GRANT}, or {_do_without()}" if error.denied else ""
            raise Broken(
                f"cannot use {NAME}: {error}{remedy}", code=error.code, detail=error.detail
            ) from None

    @contextmanager
    def _transaction(self, *, wait: bool = True) -> Iterator[None]:
        try:
            with self.backend.translating():
                self.backend.begin(wait=wait)
                yield
        except Unavailable:
            raise  # the connection is closed, as after any error that is not caught here
        except (SinkError, Outdated) as error:
            try:
                self.backend.rollback()
            except Exception:
                self.usable = False
                if isinstance(error, Outdated):
                    raise Unavailable("the connection to the database failed") from None
            raise


def _do_without() -> str:
    return f"pass {spell('ledger=False')} to do without exactly-once writes"
