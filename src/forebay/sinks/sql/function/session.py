"""Calling the user's `write` in the ledger's transaction, and finding out what it did to that transaction.

Before the call, the session adds a `marker` to the ledger and sets a savepoint. If the savepoint is still
there afterwards, so is the transaction, and the marker is deleted before the commit.

    after the call                                    the batch
    the savepoint is there                            is committed, or fails with `write`'s error
    ...but the transaction is aborted                 fails, though `write` swallowed the error
    the database rolled back, as after a deadlock     fails, and may be sent again
    `write` ended the transaction                     is `PartlyWritten`, and is never sent again
    the connection is lost                            is sent again, unless its marker is then found
"""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from forebay.errors import BadItem, Broken, PartlyWritten, SinkError, Unavailable
from forebay.redaction import full_text
from forebay.rows import deep_copy
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.function.marker import Marker, marker_stream
from forebay.sinks.sql.ledger import NAME, Claim
from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.named import NamedWriter
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.writer import Scope

_SAVEPOINT = "SAVEPOINT forebay_write"


class FunctionWriter(NamedWriter):
    """Calls `function(connection, items)` with the items that are not yet written."""

    needs_new_items = True

    def __init__(self, function: Callable[[Any, list[Any]], object], name: str, backend: Backend) -> None:
        super().__init__(name, backend)
        self._function = function
        self._schema: str | None = None

    def scope(self) -> Scope:
        """The ledger's schema is named, since the function may change PostgreSQL's `search_path`."""
        scope, find_schema = super().scope(), self.backend.dialect.find_schema
        if scope.schema is not None or find_schema is None:
            return scope
        if self._schema is None:
            with self.backend.translating():
                [(self._schema,)] = self.backend.execute(find_schema(NAME))
        return scope._replace(schema=self._schema)

    def prepare(self, items: Sequence[Any], *, stale: bool) -> list[Any]:
        # The function may change its items, and a later attempt needs them as they were.
        return list(map(deep_copy, items))

    def write(self, prepared: list[Any], on_create: Callable[[], None]) -> None:
        returned = self._function(self.backend.connection, prepared)  # type: ignore[attr-defined]
        if inspect.isawaitable(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            raise Broken(
                f"write returned a {type(returned).__name__}, so its work has not been done; "
                "give a plain function or, with an AsyncEngine, an async def"
            )
        if isinstance(returned, list) and any(isinstance(each, BaseException) for each in returned):
            raise Broken("write returned errors, but a transaction cannot fail in part; raise the error")


class FunctionSession(Session):
    """A session that does not trust its writer to leave the transaction open."""

    _marker: Marker | None = None
    """This attempt's marker, or None if the batch is written without the ledger."""
    _transaction_vanished = False
    """This attempt's transaction was gone when `write` returned, and the marker has yet to show why."""
    _raised: Exception | None = None
    """What `write` raised in an attempt whose transaction vanished, if anything."""
    _may_have_idled_out = False
    """The connection was lost during a call of `write` that was long enough for the server to hang up."""

    def write(self, batch: Sequence[Any], claim: Claim | None, *, stale: bool = False) -> None:
        self._may_have_idled_out = False
        try:
            super().write(batch, claim, stale=stale)
        except Unavailable as error:
            if self._may_have_idled_out:
                error.args = (f"{error}; write may have been silent for longer than a transaction may be",)
                error.over_limit = len(batch) > 1
            raise

    def forget(self, streams: Sequence[str]) -> None:
        super().forget([*streams, *map(marker_stream, streams)])

    def _attempt(self, items: Sequence[Any], claim: Claim | None, skip: frozenset[int], stale: bool) -> None:
        self._marker = None if claim is None else Marker(self._ledger(), claim, skip)
        self._transaction_vanished = False
        try:
            super()._attempt(items, claim, skip, stale)
        except Exception:
            # What looked like a rollback may have been, or have followed, a commit.
            if self._transaction_vanished and self._count_marked():
                raise self._partly_written(self._raised) from None
            raise

    def _call_writer(self, prepared: Any) -> None:
        if (marked := self._count_marked()) == len(prepared):
            raise self._partly_written(None)
        if marked:  # the batcher then splits the batch, and writes the items that are not marked
            raise BadItem("write ended its transaction when it last had some of these items")
        self._on_marker(Marker.add)
        loan = self.backend.lend()
        self.backend.execute(_SAVEPOINT)
        began, error = time.monotonic(), None
        try:
            super()._call_writer(prepared)
        except Exception as raised:
            error = raised
        loan.end(error)
        if loan.ended_by_write:
            raise self._partly_written(error)
        error = loan.cause or error
        if (
            error is not None
            or loan.aborted
            or loan.rolled_back
            or not self._succeeds(f"RELEASE {_SAVEPOINT}")
        ):
            raise self._failure(loan, error, time.monotonic() - began)
        self._on_marker(Marker.delete)

    def _failure(self, loan: Loan, error: Exception | None, seconds: float) -> Exception:
        """Why the batch failed, given what `write` raised, if anything, and how long it took."""
        if not loan.rolled_back and self._succeeds(f"ROLLBACK TO {_SAVEPOINT}"):
            return error or SinkError(
                "write swallowed an error that aborted its transaction; let the error through, "
                "or set a savepoint before a statement that may fail"
            )
        try:
            for_an_error = loan.rolled_back or loan.was_rolled_back_by_database(error)
        except Exception as lost:
            self._may_have_idled_out = seconds >= loan.idle_seconds
            outage = self.backend.translate(error or lost)
            if not isinstance(outage, Unavailable):
                outage = Unavailable("the connection to the database failed", detail=full_text(lost))
            outage.maybe_written = False
            return outage
        # Without the ledger, nothing but an error tells a rollback from the commit that MySQL's DDL makes.
        if not for_an_error or (self._marker is None and error is None):
            return self._partly_written(error)
        self._transaction_vanished, self._raised = True, error
        return error or loan.swallowed_rollback()

    def _partly_written(self, error: Exception | None) -> PartlyWritten:
        self.backend.usable = False  # so that the session makes no second attempt
        return PartlyWritten(
            "write ended its transaction, so the ledger cannot tell which items are written; remove any "
            "commit, rollback, close, `with connection:` or executescript from it and, on MySQL, any DDL, "
            "and look in the tables before you retry",
            detail="" if error is None else full_text(error),
        )

    def _count_marked(self) -> int:
        """How many of this attempt's items were in a call of `write` that committed."""
        return 0 if self._marker is None else self._marker.count_marked(self._on_marker(Marker.read))

    def _on_marker(self, statements: Callable[[Marker], list[str]]) -> list[Any]:
        with self._on_ledger():
            return [] if self._marker is None else self.backend.execute(*statements(self._marker))

    def _succeeds(self, statement: str) -> bool:
        with suppress(Exception):
            self.backend.execute(statement)
            return True
        return False
