"""What a batcher sees of a sink that writes through an ORM."""

from __future__ import annotations

import copy
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any, Self, TypeAlias

from forebay.errors import SinkError, Unavailable
from forebay.sinks.orm.columns import ModelColumns
from forebay.sinks.orm.session import OrmSession
from forebay.sinks.sql.keys import partition_of
from forebay.sinks.sql.ledger import Claim
from forebay.sinks.sql.table import Row, shown
from forebay.sinks.sql.target import Target

Work: TypeAlias = Callable[[OrmSession], None]


class OrmSink:
    """Owns the options, and knows whether the database is within reach. A subclass provides connections.

    Attributes:
        has_ledger: Whether a resent item is recognised. If not, delivery is at least once.
        partition_by: For a sink that updates, a row's key, so that updates of one row keep their order.
    """

    def __init__(self, name: str, columns: ModelColumns, target: Target, has_ledger: bool) -> None:
        self._target = target = _with_names(target, columns)
        self._read = columns.read
        self.name = name
        self.has_ledger = has_ledger
        self.partition_by = partial(partition_of, target.key) if target.updates else None
        self._ignored = Counter[int]()
        """By thread, so that it needs no lock."""
        self._reached_by: int | None = None
        """This process, if its last write reached the database."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def ignored(self) -> int:
        """The number of rows that `on_conflict="ignore"` has skipped. A batcher counts them as written."""
        return sum(list(self._ignored.values()))

    def snapshot(self, item: Any) -> Row:
        """The item as a dict. Defaults such as the current time are filled in now, and not at the write."""
        return self._read(item)

    def for_retry(self, *, overwrite: bool) -> Self:
        """A copy for retried dead letters, which updates no row that may be newer unless `overwrite`."""
        twin = copy.copy(self)
        twin._target = replace(self._target, retrying=True, overwrite=overwrite)
        return twin

    def __call__(self, batch: Sequence[Any]) -> Any:
        if batch:
            with self._noting_outages():
                self._run(self._writing(batch))

    def forget(self, streams: Iterable[str]) -> Any:
        """Delete the ledger's records of streams that will never be sent again, if that can be done now."""
        if work := self._forgetting(streams):
            with suppress(SinkError):
                self._run(work)

    def _run(self, work: Work) -> None:
        raise NotImplementedError

    @contextmanager
    def _noting_outages(self) -> Iterator[None]:
        self._reached_by = os.getpid()
        try:
            yield
        except Unavailable:
            self._reached_by = None
            raise

    def _writing(self, batch: Sequence[Any]) -> Work:
        claim = Claim.of(batch, self._target.overwrite) if self.has_ledger else None

        def write(session: OrmSession) -> None:
            ignored = session.write(batch, claim)
            self._ignored[threading.get_ident()] += ignored

        return write

    def _forgetting(self, streams: Iterable[str]) -> Work | None:
        names = list(streams)
        worthwhile = names and self.has_ledger and self._reached_by == os.getpid()
        return methodcaller("forget", names) if worthwhile else None


def _with_names(target: Target, columns: ModelColumns) -> Target:
    """`target` with each column spelt as it is in a row.

    Raises:
        ValueError: An option names no column, or the key is not unique.
    """
    names = columns.names

    def spelt(option: str, name: str) -> str:
        if name not in names:
            raise ValueError(f"{option}= names {shown(name)}; choose from {', '.join(sorted(names))}")
        return names[name]

    key = tuple(spelt("key", name) for name in target.key)
    if key and set(key) not in map(set, columns.unique_keys):
        raise ValueError(
            f"{shown(target.table)} declares no unique constraint on key={key}, so rows would never conflict "
            "on it; add one"
        )
    add = tuple(spelt("add", name) for name in target.add)
    return replace(target, key=key, add=add, newer=target.newer and spelt("newer", target.newer))
