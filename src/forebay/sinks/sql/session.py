"""One connection, and the transaction in which it writes a batch exactly once.

The rows go in first, and only then is the ledger locked and read. So concurrent batches of one stream wait
for one another just from there to the commit. If the ledger shows that some rows were written already, the
transaction is rolled back and run again without them.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

from forebay.errors import BadItem, Broken, ForebayError, Unavailable
from forebay.rows import LONE_SURROGATE, as_mapping
from forebay.sinks.sql.dialects import Dialect
from forebay.sinks.sql.ledger import NAME, Claim, Ledger, Page
from forebay.sinks.sql.table import Layout, Table, all_have, keys_of
from forebay.sinks.sql.target import Target


class Connection(Protocol):
    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...


log = logging.getLogger("forebay")

_GRANT = "grant SELECT, INSERT, UPDATE and DELETE on it"
_DO_WITHOUT = "pass ledger=False to do without exactly-once writes"


class Refused(ForebayError):
    """The fault may be a row's or the table's. It is none of the four classes, so evidence decides."""


class Strained(Unavailable):
    """The server ran out of time or memory. If it keeps doing so, the batch is too large."""


class Session(ABC):
    _db: Connection
    dialect: ClassVar[Dialect]
    no_column: ClassVar[str] = "add it, or leave that key out of the row"

    def __init__(self, target: Target) -> None:
        self.target = target
        self.usable = True
        self._table: Table | None = None
        # These are guesses that save statements. A wrong one costs only time.
        self._replaying = False
        self._sole_writer = False
        self._page: Page | None = None

    @abstractmethod
    def describe(self) -> Table:
        """Read the table's description, or raise `Broken` if it cannot take rows."""

    @abstractmethod
    def begin(self, *, patient: bool = True) -> None:
        """Start a transaction in which each statement sees all that was committed before it.

        Unless `patient`, it waits at most a second for a lock.
        """

    @abstractmethod
    def insert(self, table: Table, layout: Layout) -> None: ...

    @abstractmethod
    def execute(self, *statements: str) -> list[Any]:
        """Run statements in order, and give the rows of them all."""

    @abstractmethod
    def change(self, statement: str) -> int:
        """Run an UPDATE, and give the number of rows that it changed."""

    @abstractmethod
    def literal(self, text: str) -> str: ...

    @abstractmethod
    def translate(self, error: Exception) -> ForebayError | None:
        """What a driver's error means, in words that hold neither values nor credentials."""

    def surely_uncommitted(self) -> bool:
        """Asked after a commit has failed."""
        return False

    def close(self) -> None:
        self._db.close()

    def table(self) -> Table:
        if self._table is None:
            with self._translating():
                self._table = self.describe()
        return self._table

    def ledger(self, table: Table) -> Ledger:
        return Ledger(table.ledger_sql, table.name, self.dialect)

    def make_room(self, keys: Sequence[Any]) -> None:  # noqa: B027 - most sessions never alter a table
        """Add the columns that `keys` need, within the transaction."""

    def check_defaults(self) -> None:
        """Notice a column that has gained a default: NULL for its missing key would raise no error."""
        self._table = None

    def write(self, batch: Sequence[Any], claim: Claim | None) -> None:
        # Most batches are new, so the ledger is read in advance only after one that was not.
        table, skip = self._look(claim) if self._replaying else (self.table(), frozenset[int]())
        while len(skip) < len(batch):
            items = [item for place, item in enumerate(batch) if place not in skip] if skip else batch
            try:
                if self._attempt(items, claim, skip):
                    break
                table, skip = self._look(claim)
            except (BadItem, Broken, Refused):
                # Blame nothing on stale knowledge: the table may have been altered, and a key may clash
                # only because this very item has been written.
                before = table, skip
                if not self.usable:
                    raise
                table, skip = self._look(claim)
                if (table, skip) == before:
                    raise
        self._replaying = bool(skip)
        if skip:
            log.debug("%s shows that %d of %d rows are already written", NAME, len(skip), len(batch))

    def forget(self, streams: Sequence[str]) -> None:
        if self.table().has_ledger:
            with self._transaction(patient=False):
                self.execute(self.ledger(self.table()).forget(streams))
                self._db.commit()

    def _look(self, claim: Claim | None) -> tuple[Table, frozenset[int]]:
        """The table as it is now, and the places of the items not to be written."""
        self._table = None
        table = self.table()
        if claim is None:
            return table, frozenset()
        ledger = self.ledger(table)
        with self._on_ledger():
            # The records of a table that is gone are void.
            answer = self.execute(*ledger.read(claim)) if table.has_ledger and table.columns else []
        return table, ledger.enter(claim, answer).skip

    def _attempt(self, items: Sequence[Any], claim: Claim | None, skip: frozenset[int]) -> bool:
        """Write `items`, unless the ledger proves to call for another `skip`."""
        rows = items if set(map(type, items)) == {dict} else list(map(as_mapping, items))
        keys = keys_of(rows)
        if claim is not None and not self.table().has_ledger:
            self._create_ledger()
        with self._transaction():
            if not all_have(rows, len(keys)):
                self.check_defaults()
            self.make_room(keys)
            self.insert(self.table(), Layout(rows, keys, self.table(), self.no_column))
            if claim is not None and not self._record(claim, skip):
                self._rollback()
                return False
            try:
                with self._translating():
                    self._db.commit()
            except Unavailable as error:
                error.maybe_written = not self.surely_uncommitted()
                raise
        return True

    def _record(self, claim: Claim, skip: frozenset[int]) -> bool:
        ledger = self.ledger(self.table())
        with self._on_ledger():
            swap = ledger.swap(claim, self._page) if self._page and self._sole_writer and not skip else None
            if swap and self.change(swap[0]):
                self._page = swap[1]
                return True
            answer = self.execute(ledger.lock(claim), *ledger.read(claim))
        entry = ledger.enter(claim, answer)
        if entry.skip != skip:
            return False
        self._sole_writer, self._page = entry.before == self._page, entry.after
        with self._on_ledger():
            self.execute(*entry.statements)
        return True

    def _create_ledger(self) -> None:
        statement = self.ledger(self.table()).create()
        self._table = None
        try:
            with self._translating():
                self.execute(statement)
        except (BadItem, Broken, Refused) as error:
            # Even with IF NOT EXISTS, the loser of a race to create it can get an error.
            if not self.table().has_ledger:
                remedy = f"{_DO_WITHOUT}, or {_GRANT} once an owner has run: {statement}"
                raise Broken(f"cannot create {NAME}: {error}; {remedy}") from None

    def _rollback(self) -> None:
        self._table = None  # it may show columns that this undoes
        self._db.rollback()

    @contextmanager
    def _on_ledger(self) -> Iterator[None]:
        try:
            with self._translating():
                yield
        except (BadItem, Broken, Refused) as error:
            remedy = f"; {_GRANT}, or {_DO_WITHOUT}" if "denied" in str(error) else ""
            raise Broken(f"cannot use {NAME}: {error}{remedy}") from None

    @contextmanager
    def _transaction(self, *, patient: bool = True) -> Iterator[None]:
        try:
            with self._translating():
                self.begin(patient=patient)
                yield
        except (BadItem, Broken, Refused):  # after any other error the connection is closed
            try:
                self._rollback()
            except Exception:
                self.usable = False
            raise

    @contextmanager
    def _translating(self) -> Iterator[None]:
        # The driver's own error is left out of the chain, since it quotes the row.
        try:
            yield
        except UnicodeEncodeError:
            raise BadItem(LONE_SURROGATE) from None
        except Exception as error:
            if (meaning := self.translate(error)) is None:
                raise
            raise meaning from None
