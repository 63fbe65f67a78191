"""What a batcher sees of a SQL sink."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

from forebay.errors import Broken, ForebayError, SinkError, TooLarge, Unavailable
from forebay.model.batch import Batch
from forebay.rows import snapshot
from forebay.sinks.connections import Connections
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.ledger import NAME
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.table_sink import TableSink
from forebay.sinks.sql.target import Target

R = TypeVar("R")

log = logging.getLogger("forebay")

_LOADER_KINDS = {
    **{kind: kind for kind in ("integer", "decimal", "float", "boolean", "date", "timestamp", "text", "any")},
    "json": "json",
    "json_text": "json",
    "timestamptz": "timestamp",
}


class SQLSink(TableSink):
    """Writes each batch in one transaction, on a connection of its own. It owns a pool of them.

    Attributes:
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
        self.destination = _changed_options(target) | place | ({} if ledger else {"ledger": False})
        self.makes_columns = target.create
        self._connect = connect
        self._examples: dict[str, Any] = {}
        super().__init__(name, target, ledger)

    def _start(self, target: Target) -> None:
        super()._start(target)
        self._sessions = Connections(partial(_open_session, self._connect, target), reusable=_reusable)

    def open(self) -> None:
        """Connect, and check that the table can take rows. Writing does so too, if this is not called."""
        self._run(Session.table)

    def __call__(self, batch: Sequence[Any]) -> None:
        if batch:
            self._count_ignored(self._run(partial(self._write, batch)))

    def close(self) -> None:
        """Close the connections. Writing again opens new ones."""
        self._sessions.close()

    def forget(self, streams: Iterable[str]) -> None:
        """Delete the ledger's records of streams that will never be sent again, if that can be done now."""
        names = list(streams)
        if names and self._can_forget():
            try:
                self._run(lambda session: session.forget(names), wait=False)
            except ForebayError as error:
                log.debug("%s keeps some finished streams in %s: %s", self.name, NAME, error)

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
        try:
            return session.write(batch, self._claim(batch), self._examples)
        except Unavailable as error:
            again = isinstance(batch, Batch) and batch.attempt > 2 and len(batch) > 1
            if again and error.code in session.backend.limit_codes and not error.maybe_written:
                raise TooLarge(str(error), code=error.code, detail=error.detail) from None
            raise

    def _run(self, work: Callable[[Session], R], *, wait: bool = True) -> R:
        """Do `work` on a session from the pool. Unless `wait`, a locked database fails it at once."""
        try:
            with self._noting_outages(), self._sessions.borrow() as session:
                return work(session)
        except Unavailable:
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
