"""What a batcher sees of a SQL sink."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from forebay.errors import BadItem, ForebayError, TooLarge, Unavailable
from forebay.model.batch import Batch
from forebay.rows import snapshot
from forebay.sinks.connections import Connections
from forebay.sinks.sql.ledger import NAME, Claim
from forebay.sinks.sql.session import Refused, Session, Strained

R = TypeVar("R")

log = logging.getLogger("forebay")


class SQLSink:
    """Writes each batch in one transaction, on a connection of its own."""

    snapshot = staticmethod(snapshot)

    def __init__(self, name: str, connect: Callable[[], Session], ledger: bool) -> None:
        self.name = name
        self._ledger = ledger
        self._sessions = Connections(connect, reusable=_reusable)
        self._reached_by: int | None = None
        """This process, if it has reached the database and not lost it since."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def open(self) -> None:
        """Connect, and check that the table can take rows. Writing does so too, if this is not called."""
        self._run(Session.table)

    def __call__(self, batch: Sequence[Any]) -> None:
        if not batch:
            return
        claim = Claim.of(batch) if self._ledger else None
        try:
            self._run(lambda session: session.write(batch, claim))
        except Unavailable as error:
            again = isinstance(batch, Batch) and batch.attempt > 2 and len(batch) > 1
            if again and isinstance(error, Strained) and not error.maybe_written:
                raise TooLarge(str(error)) from None
            raise

    def forget(self, streams: Iterable[str]) -> None:
        """Delete the ledger's records of streams that will never be sent again, if that can be done now."""
        names = list(streams)
        if names and self._ledger and self._reached_by == os.getpid():
            try:
                self._run(lambda session: session.forget(names), patient=False)
            except ForebayError as error:
                log.debug("%s keeps some finished streams in %s: %s", self.name, NAME, error)

    def close(self) -> None:
        """Close the connections. Writing again opens new ones."""
        self._sessions.close()

    def _run(self, work: Callable[[Session], R], *, patient: bool = True) -> R:
        try:
            with self._sessions.borrow() as session:
                self._reached_by = os.getpid()
                return work(session)
        except Unavailable:
            self._reached_by = None
            self._sessions.close()  # what ended this connection has likely ended the idle ones too
            raise


def _reusable(session: Session, error: BaseException) -> bool:
    return session.usable and isinstance(error, BadItem | Refused)
