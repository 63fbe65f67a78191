"""The transaction in which one connection writes a batch exactly once. It knows no table.

The writer writes first, and only then is the ledger locked and read. So concurrent batches of one stream wait
for one another just from there to the commit. If the ledger shows that some items were written already, the
transaction is rolled back and run again without them.

A session remembers the ledger's last page, and its writer may remember a table's definition, to save
statements. What must stay true: nothing is committed, and no item is blamed, on the strength of what is
remembered. Each transaction checks both before it commits, and both are read again before an error is raised.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from forebay.errors import BadItem, Broken, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.sinks.sql.backend import Backend, Outdated, cannot_roll_back
from forebay.sinks.sql.ledger import NAME, Claim, Ledger, Page
from forebay.sinks.sql.writer import BatchWriter

log = logging.getLogger("forebay")

_GRANT = "grant SELECT, INSERT, UPDATE and DELETE on it"
_MOST_ATTEMPTS = 100
_BATCHES_AFTER_ANOTHER_WRITER = 100


class _WrittenAlready(Exception):
    """The locked ledger shows that the items at the places `skip` are the ones to leave out."""

    def __init__(self, skip: frozenset[int]) -> None:
        self.skip = skip


class Session:
    """Owns a backend, a writer on that backend, and the ledger. One thread uses it at a time."""

    def __init__(self, backend: Backend, writer: BatchWriter) -> None:
        self.backend = backend
        self.writer = writer
        self._ledger_exists = False
        """Whether the ledger's table has been seen. While False, it is looked for at each use."""
        self._replaying = False
        """The last batch had been written before, so the next may have been too."""
        self._page: Page | None = None
        """The stream's only page, as this session left it."""
        self._batches_until_sole_writer = 1
        """How many more batches must find `_page` untouched before no other writer is expected."""

    def close(self) -> None:
        self.backend.close()

    def write(self, batch: Sequence[Any], claim: Claim | None, *, stale: bool = False) -> None:
        """Write the items of `batch` that the ledger lacks. With no `claim`, write them all."""
        try:
            self._write(batch, claim if self.backend.keeps_ledger else None, stale)
        except Unavailable as error:
            if not error.maybe_written:
                self.backend.note_limit(error, batch)
            raise

    def define(self, work: Callable[[Callable[[], None]], None]) -> None:
        """Run DDL in a transaction of its own. `work` takes the `on_create` that `BatchWriter.write` does."""
        with self.backend.translating(), self.backend.transaction():
            work(self._clear_records)
            self.backend.commit_if(None)
        self._refresh()

    def recorded(self, streams: Sequence[str]) -> set[str]:
        """Those of `streams` that the ledger has any record of."""
        self._refresh()
        if not self._has_records():
            return set()
        ledger = self._ledger()
        with self._on_ledger():
            return {stream for stream in streams if self.backend.execute(ledger.recorded(stream))}

    def forget(self, streams: Sequence[str]) -> None:
        if self.backend.keeps_ledger and self._has_records():
            self._commit_alone(self._ledger().forget(streams), wait=False)

    def _write(self, batch: Sequence[Any], claim: Claim | None, stale: bool) -> None:
        if self._replaying:
            self._refresh()
        # Most batches are new, so the ledger is read in advance only after a batch that was not.
        reads_first = self._replaying or self.writer.needs_new_items
        skip = self._already_written(claim) if reads_first else frozenset[int]()
        for _ in range(_MOST_ATTEMPTS):
            if len(skip) == len(batch):
                break
            items = [item for place, item in enumerate(batch) if place not in skip] if skip else batch
            self.writer.scope()  # raises outside the `try` if the table cannot be described
            try:
                self._attempt(items, claim, skip, stale)
                break
            except _WrittenAlready as found:
                skip = found.skip
            except Outdated:
                self._refresh()
                skip = self._already_written(claim)
            except SinkError as error:
                if isinstance(error, Unavailable) or not self.backend.usable:
                    raise
                # A table may have been altered or dropped, and a key may clash only because its item is
                # written already.
                had_ledger, skipped = self._ledger_exists, skip
                changed = self._refresh(error)
                skip = self._already_written(claim)
                lost_ledger = claim is not None and had_ledger and not self._has_ledger()
                if not (changed or lost_ledger or skip != skipped or self.writer.has_another_way(error)):
                    raise
        else:
            raise Unavailable("the table or its ledger keeps changing during the write")
        self._replaying = bool(skip)
        if skip:
            log.debug("%s shows that %d of %d rows are already written", NAME, len(skip), len(batch))

    def _refresh(self, error: SinkError | None = None) -> bool:
        """Stop relying on what is remembered. Gives whether the writer found a change."""
        self._ledger_exists = False
        return self.writer.refresh(error)

    def _already_written(self, claim: Claim | None) -> frozenset[int]:
        """The places of the items that are not to be written."""
        if claim is None or not self._has_records():
            return frozenset()
        ledger = self._ledger()
        with self._on_ledger():
            answer = self.backend.execute(*ledger.read(claim))
        return ledger.enter(claim, answer).skip

    def _attempt(self, items: Sequence[Any], claim: Claim | None, skip: frozenset[int], stale: bool) -> None:
        """One transaction, for the `items` that are left of a batch once `skip` is taken out."""
        prepared = self.writer.prepare(items, stale=stale)
        if claim is not None and not self._has_ledger():
            self._create_ledger()
        with self.backend.translating(), self.backend.transaction():
            self._call_writer(prepared)
            if claim is None:
                self.backend.commit_if(None)
            elif skip or not self._commit_as_only_writer(claim):
                self._record_and_commit(claim, skip)
        self.writer.committed()

    def _call_writer(self, prepared: Any) -> None:
        self.writer.write(prepared, self._clear_records)

    def _commit_as_only_writer(self, claim: Claim) -> bool:
        """Lock, check and record in one statement, which works if no one else has touched the stream."""
        if self._page is None or self._batches_until_sole_writer > 0:
            return False
        if (swap := self._ledger().swap(claim, self._page)) is None:
            return False
        # If another writer has touched the stream, the transaction may have to run again. So unless this
        # statement succeeds, it is not tried again for many batches.
        self._batches_until_sole_writer = _BATCHES_AFTER_ANOTHER_WRITER
        try:
            if not self.backend.commit_if(swap[0]):
                return False
        except BadItem:
            self._batches_until_sole_writer = 0  # a row failed, which says nothing of other writers
            raise
        self._page, self._batches_until_sole_writer = swap[1], 0
        return True

    def _record_and_commit(self, claim: Claim, skip: frozenset[int]) -> None:
        backend, ledger = self.backend, self._ledger()
        backend.flush()  # so that a row's error is not taken for the ledger's
        with self._on_ledger():
            reads = ledger.read(claim, past_snapshot=not backend.reads_committed)
            answer = backend.execute(ledger.lock(claim), *reads)
        entry = ledger.enter(claim, answer)
        if entry.skip != skip:
            raise _WrittenAlready(entry.skip)
        with self._on_ledger():
            backend.execute(*entry.statements)
        with backend.committing():
            backend.commit()
        if entry.before == self._page:
            self._batches_until_sole_writer -= 1
        elif self._page is not None and entry.before is not None and entry.before.stream == self._page.stream:
            self._batches_until_sole_writer = _BATCHES_AFTER_ANOTHER_WRITER
        self._page = entry.after

    def _ledger(self) -> Ledger:
        return Ledger.of(self.backend.dialect, self.writer.scope())

    def _has_records(self) -> bool:
        """The records of a table that is gone are void."""
        return self.writer.scope().exists and self._has_ledger()

    def _has_ledger(self) -> bool:
        if not self._ledger_exists:
            query = self.backend.dialect.find_table(self.writer.scope().schema, NAME)
            with self._on_ledger():
                found = self.backend.execute(query)
            if found and (engine := found[0][0]):
                raise cannot_roll_back(NAME, f"a {engine} table")
            self._ledger_exists = bool(found)
        return self._ledger_exists

    def _create_ledger(self) -> None:
        statement = self._ledger().create()
        try:
            self._commit_alone(statement)
        except Unavailable:
            raise
        except SinkError as error:
            # Even with IF NOT EXISTS, the loser of a race to create the ledger can get an error.
            if not self._has_ledger():
                remedy = f"{_do_without()}, or {_GRANT} once an owner has run: {statement}"
                raise Broken(f"cannot create {NAME}: {error}; {remedy}", code=error.code) from None
        self._ledger_exists = True

    def _clear_records(self) -> None:
        """What went into a table that was dropped is gone."""
        if self._has_ledger():
            self.backend.execute(self._ledger().clear())

    def _commit_alone(self, statement: str, *, wait: bool = True) -> None:
        with self.backend.translating(), self.backend.transaction(wait=wait):
            self.backend.execute(statement)
            self.backend.commit()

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


def _do_without() -> str:
    return f"pass {spell('ledger=False')} to do without exactly-once writes"
