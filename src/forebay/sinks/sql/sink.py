"""What a batcher sees of every sink that writes in the ledger's transaction."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar
from uuid import uuid4

from forebay.errors import Broken, ForebayError, SinkError, TooLarge, Unavailable
from forebay.model.batch import RETRY_PREFIXES, Batch
from forebay.model.per_process import Process, this_process
from forebay.sinks.connections import Connections
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.ledger import NAME, Claim
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.writer import BatchWriter

R = TypeVar("R")

log = logging.getLogger("forebay")


class SQLSink:
    """Writes each batch in one transaction. It owns a pool of sessions, each with a writer of its own.

    Args:
        make_writer: Gives the writer for a backend that `connector` has opened. It must not refer to the
            sink, or an idle connection would keep the sink from being collected.

    Attributes:
        has_ledger: Whether an item that is sent again is skipped. If not, delivery is at least once.
    """

    items_cause_server_errors = False
    session_class = Session

    def __init__(
        self,
        name: str,
        connector: Connector,
        make_writer: Callable[[Any], BatchWriter],
        *,
        ledger: bool = True,
    ) -> None:
        self.name = name
        self.connector, self.path = connector, connector.path
        self.make_writer = make_writer
        self.has_ledger = ledger and connector.has_ledger
        self._overwrite, self._retry_id = False, ""
        self._start()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def open(self) -> None:
        """Connect, and check that the destination can take rows. Writing does so if this is not called."""
        if self.connector.connects_at_open:
            self._run(lambda session: session.writer.refresh())

    def __call__(self, batch: Sequence[Any]) -> Any:
        if batch:
            claim = Claim.of(batch, self._overwrite, self._retry_id) if self.has_ledger else None
            stale = not self._overwrite and (bool(self._retry_id) or _holds_letters(batch))
            self._run(lambda session: session.write(batch, claim, stale=stale))

    def close(self) -> None:
        """Close the connections. Writing again opens new ones."""
        self.connector.close(self._sessions)

    def forget(self, streams: Iterable[str]) -> Any:
        """Delete the ledger's records of streams that will never be sent again, if that can be done now."""
        names = list(streams)
        # The deletion can wait, so it is not tried on a database that may be down.
        if names and self.has_ledger and self._reached_by is this_process():
            try:
                self._run(lambda session: session.forget(names), wait=False)
            except ForebayError as error:
                log.debug("%s keeps some finished streams in %s: %s", self.name, NAME, error)

    def for_retry(self, *, overwrite: bool = False) -> Self:
        """A copy for retried dead letters, which updates no row that may be newer unless `overwrite`."""
        sink = copy.copy(self)
        sink._overwrite, sink._retry_id = overwrite, uuid4().hex
        sink._start()
        return sink

    def _start(self) -> None:
        """Set up all that a copy must not share with its original."""
        open_session = partial(_open_session, self.session_class, self.connector, self.make_writer)
        self._sessions = Connections(open_session, reusable=_reusable)
        self._reached_by: Process | None = None
        """This process, if its last use of the database did not meet an outage."""

    def _run(self, work: Callable[[Session], R], *, wait: bool = True) -> R:
        self._reached_by = this_process()
        try:
            return self.connector.run(self._sessions, work, wait=wait)
        except Unavailable:
            self._reached_by = None
            raise


class AsyncSQLSink(SQLSink):
    """Mixed into a sink whose connector `is_async`. It runs the same steps, and waits on the event loop."""

    async def __call__(self, batch: Sequence[Any]) -> Any:
        return await self.connector.call_async(partial(super().__call__, batch))

    async def forget(self, streams: Iterable[str]) -> None:
        await self.connector.call_async(partial(super().forget, streams))


def _holds_letters(batch: Sequence[Any]) -> bool:
    return isinstance(batch, Batch) and any(span.stream.startswith(RETRY_PREFIXES) for span in batch.spans)


def _open_session(
    kind: type[Session], connector: Connector, make_writer: Callable[[Any], BatchWriter]
) -> Session:
    backend = connector.connect()
    return kind(backend, make_writer(backend))


def _reusable(session: Session, error: BaseException) -> bool:
    """After a row's fault the transaction was rolled back. After anything else, its state is unknown."""
    rows_fault = isinstance(error, SinkError) and not isinstance(error, Unavailable | Broken | TooLarge)
    return session.backend.usable and rows_fault
