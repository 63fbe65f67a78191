"""What a batcher sees of a SQL sink."""

from __future__ import annotations

import copy
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self, TypeVar

from forebay.errors import Broken, ForebayError, SinkError, TooLarge, Unavailable
from forebay.model.batch import Batch
from forebay.rows import snapshot
from forebay.sinks.connections import Connections
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.keys import partition_of
from forebay.sinks.sql.ledger import NAME, Claim
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.target import Target

R = TypeVar("R")

log = logging.getLogger("forebay")

_LOADER_KINDS = {
    **{kind: kind for kind in ("integer", "decimal", "float", "boolean", "date", "timestamp", "text", "any")},
    "json": "json",
    "json_text": "json",
    "timestamptz": "timestamp",
}


class SQLSink:
    """Writes each batch in one transaction, on a connection of its own. It owns a pool of them.

    Attributes:
        has_ledger: Whether an item that is sent again is skipped.
        partition_by: For a sink that updates, a row's key, so that the last row put wins at any concurrency.
        destination: The arguments of `from_url` that make the same sink, with the URL as "dest".
    """

    snapshot = staticmethod(snapshot)
    batch_size = 5_000
    """The default for a batcher. A transaction has a fixed cost, which is small beside this many rows."""

    def __init__(
        self,
        name: str,
        place: dict[str, Any],
        connect: Callable[[Target], Backend],
        target: Target,
        ledger: bool,
    ) -> None:
        self.name = name
        self.has_ledger = ledger
        self.partition_by = partial(partition_of, target.key) if target.updates else None
        self.destination = _changed_options(target) | place | ({} if ledger else {"ledger": False})
        self._connect = connect
        self._examples: dict[str, Any] = {}
        self._start(target)

    def _start(self, target: Target) -> None:
        self._target = target
        self._sessions = Connections(partial(_open_session, self._connect, target), reusable=_reusable)
        self._ignored = Counter[int]()
        """By thread, so that it needs no lock."""
        self._reached_by: int | None = None
        """This process, if it has reached the database and not lost it since."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def ignored(self) -> int:
        """The number of rows that `on_conflict="ignore"` has skipped. A batcher counts them as written."""
        return sum(list(self._ignored.values()))

    def open(self) -> None:
        """Connect, and check that the table can take rows. Writing does so too, if this is not called."""
        self._run(Session.table)

    def __call__(self, batch: Sequence[Any]) -> None:
        if batch:
            self._ignored[threading.get_ident()] += self._run(partial(self._write, batch))

    def close(self) -> None:
        """Close the connections. Writing again opens new ones."""
        self._sessions.close()

    def forget(self, streams: Iterable[str]) -> None:
        """Delete the ledger's records of streams that will never be sent again, if that can be done now."""
        names = list(streams)
        if names and self.has_ledger and self._reached_by == os.getpid():
            try:
                self._run(lambda session: session.forget(names), wait=False)
            except ForebayError as error:
                log.debug("%s keeps some finished streams in %s: %s", self.name, NAME, error)

    def for_retry(self, *, overwrite: bool = False) -> Self:
        """A copy of this sink, with connections of its own, that takes every row for a retried letter."""
        twin = copy.copy(self)
        twin._start(replace(self._target, retrying=True, overwrite=overwrite))
        return twin

    # These three serve a loader such as `forebay pipe`.

    def column_types(self) -> dict[str, tuple[str, bool]]:
        """Each column's kind and whether it takes NULL. It is empty if the table has yet to be made."""
        columns = self._run(lambda session: session.table(afresh=True)).columns
        return {
            name: (_LOADER_KINDS.get(each.kind, "other"), each.nullable) for name, each in columns.items()
        }

    def expect_columns(self, examples: Mapping[str, Any]) -> None:
        """If `create=True` makes one of these columns, it gets a type that holds its example too."""
        self._examples = self._examples | dict(examples)

    def recorded_streams(self, streams: Iterable[str]) -> set[str] | None:
        """Those of `streams` that have written to the table as it is now, or None without a ledger."""
        names = list(streams)
        return self._run(lambda session: session.recorded(names)) if self.has_ledger else None

    def _write(self, batch: Sequence[Any], session: Session) -> int:
        claim = Claim.of(batch, self._target.overwrite) if self.has_ledger else None
        try:
            return session.write(batch, claim, self._examples)
        except Unavailable as error:
            again = isinstance(batch, Batch) and batch.attempt > 2 and len(batch) > 1
            if again and error.code in session.backend.strained and not error.maybe_written:
                raise TooLarge(str(error), code=error.code, detail=error.detail) from None
            raise

    def _run(self, work: Callable[[Session], R], *, wait: bool = True) -> R:
        """Do `work` on a session from the pool. Unless `wait`, a locked database fails it at once."""
        try:
            with self._sessions.borrow() as session:
                self._reached_by = os.getpid()
                return work(session)
        except Unavailable:
            self._reached_by = None
            self._sessions.close()  # what ended this connection has likely ended the idle ones too
            raise


def _open_session(connect: Callable[[Target], Backend], target: Target) -> Session:
    return Session(connect(target), target)


def _reusable(session: Session, error: BaseException) -> bool:
    """After a row's fault the transaction was rolled back. After anything else, its state is unknown."""
    rows_fault = isinstance(error, SinkError) and not isinstance(error, Unavailable | Broken | TooLarge)
    return session.usable and rows_fault


def _changed_options(target: Target) -> dict[str, Any]:
    defaults = asdict(Target(""))
    changed = {name: value for name, value in asdict(target).items() if value != defaults[name]}
    as_json = {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}
    return as_json | {"create": target.create}
