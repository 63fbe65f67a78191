"""Lending a connection to the user's `write`: what each driver and ORM can tell of how it was used.

A transaction may be gone because `write` ended it, or because the database rolled it back: MySQL does so for
a deadlock, and SQLite for `RAISE(ROLLBACK)` or a full disk. Only in the second case may the batch be resent.
"""

from __future__ import annotations

import math
from typing import Any

from forebay.errors import SinkError, Unavailable
from forebay.recognition.databases import is_driver_error


class Loan:
    """One call of `write`. It is made in the open transaction, just before the call.

    Attributes:
        idle_seconds: The server ends a transaction in which the client has been silent for this long.
        ended_by_write: The library has seen `write` commit, roll back or close.
        aborted: The library will not commit the transaction.
        rolled_back: It was rolled back for an error, and no statement has been allowed since.
        cause: That error, if it is known. `write` may have swallowed it.
    """

    idle_seconds: float = math.inf
    ended_by_write = aborted = rolled_back = False
    cause: Exception | None = None

    def __init__(self, backend: Any) -> None:
        self.backend, self.connection = backend, backend.connection
        self._endings = self._count_endings()

    def end(self, error: Exception | None) -> None:
        """Set the attributes, once `write` has returned or raised `error`."""

    def was_rolled_back_by_database(self, error: Exception | None) -> bool:
        """Whether the database ended the transaction that is gone, and `write` has committed no later one.

        Raises:
            Exception: The driver's error, if the connection is lost.
        """
        if not self.backend.dialect.rolls_back_for_errors:
            self.backend.execute("ROLLBACK")  # this raises if the server has hung up
            return False
        if self._endings:
            return bool(self._count_endings() == self._endings)
        # A function that swallowed the error has gone on, and its later statements may have been committed.
        return error is not None and is_driver_error(error)

    def swallowed_rollback(self) -> SinkError:
        """MySQL rolls back for a clash of transactions, which is no item's fault. SQLite may for a row."""
        kind = Unavailable if self.backend.is_server else SinkError
        return kind("write swallowed an error for which the database rolled back; let the error through")

    def _count_endings(self) -> Any:
        query = self.backend.dialect.count_endings
        return query and self.backend.execute(query)
