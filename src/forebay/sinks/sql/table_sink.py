"""What every sink for a SQL table has, whether it writes through a driver or through an ORM."""

from __future__ import annotations

import copy
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from forebay.errors import Unavailable
from forebay.model.per_process import Process, this_process
from forebay.sinks.sql.keys import partition_of
from forebay.sinks.sql.ledger import Claim
from forebay.sinks.sql.target import Target


class TableSink:
    """Owns the options and the count of skipped rows, and knows whether the database is within reach.

    Attributes:
        has_ledger: Whether an item that is sent again is skipped. If not, delivery is at least once.
        partition_by: For a sink that updates, a row's key, so that the last row put wins at any concurrency.
    """

    items_cause_server_errors = False

    def __init__(self, name: str, target: Target, has_ledger: bool) -> None:
        self.name = name
        self.has_ledger = has_ledger
        self.updates = target.updates
        self.partition_by = partial(partition_of, target.key) if target.updates else None
        self._start(target)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def ignored(self) -> int:
        """The number of rows that `on_conflict="ignore"` has skipped. A batcher counts them as written."""
        return sum(list(self._ignored.values()))

    def count_ignored(self) -> int:
        return self.ignored

    def for_retry(self, *, overwrite: bool = False) -> Self:
        """A copy for retried dead letters, which updates no row that may be newer unless `overwrite`."""
        sink = copy.copy(self)
        sink._start(replace(self._target, retrying=True, overwrite=overwrite))
        return sink

    def _start(self, target: Target) -> None:
        """Set up all that a copy must not share with its original."""
        self._target = target
        self._ignored = Counter[int]()
        """By thread, so that it needs no lock."""
        self._reached_by: Process | None = None
        """This process, if its last use of the database did not meet an outage."""

    def _claim(self, batch: Sequence[Any]) -> Claim | None:
        return Claim.of(batch, self._target.overwrite) if self.has_ledger else None

    def _count_ignored(self, count: int) -> None:
        self._ignored[threading.get_ident()] += count

    def _can_forget(self) -> bool:
        """Deleting old ledger records can wait, so it is not tried on a database that may be down."""
        return self.has_ledger and self._reached_by is this_process()

    @contextmanager
    def _noting_outages(self) -> Iterator[None]:
        self._reached_by = this_process()
        try:
            yield
        except Unavailable:
            self._reached_by = None
            raise
