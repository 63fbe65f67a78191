"""Statements over psycopg's libpq layer, for two things that its cursors cannot do.

One message can begin a transaction, run a COPY and commit, so that a batch takes two round trips. And every
wait has a limit, where a cursor would wait for ever on a server that has stopped answering.
"""

from __future__ import annotations

import select
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult


class Connection:
    """Owns a psycopg connection.

    Attributes:
        timeout: The most seconds to wait for the server at a time.
        opening: Statements to send ahead of the next ones, in the same message.
        message: The last one sent.
        completed: How many of the statements last given to `run` are known to have succeeded.
        may_have_run: Whether the server may have run that message to its end.
    """

    def __init__(self, connection: psycopg.Connection[Any], timeout: float) -> None:
        self.psycopg = connection
        self.timeout = timeout
        self.opening: Sequence[str] = ()
        self.message = ""
        self.completed = 0
        self.may_have_run = False
        self._libpq = connection.pgconn
        self._loader = Transformer(connection)

    def run(self, statements: Sequence[str], data: bytes | None = None) -> list[PGresult]:
        """Send `statements` in one message, and `data` when a COPY among them asks for it."""
        opening, self.opening = self.opening, ()
        self.message = ";".join([*opening, *statements])
        self.completed, self.may_have_run = -len(opening), False
        self._libpq.send_query(self.message.encode())
        self.may_have_run = data is None
        self._flush()
        results, failure = [], None
        while (result := self._next_result()) is not None:
            if result.status == ExecStatus.COPY_IN:
                self._copy(data or b"")
            elif result.status == ExecStatus.FATAL_ERROR:
                failure = failure or error_from_result(result)
            else:
                results.append(result)
                self.completed += 1
        if failure is not None:
            # An ERROR ends the message there. The connection may be lost at any point, even after COMMIT.
            self.may_have_run &= failure.diag.severity_nonlocalized != "ERROR"
            raise failure
        return results[len(opening) :]

    def rows(self, result: PGresult) -> list[Any]:
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def _copy(self, data: bytes) -> None:
        while data and not self._libpq.put_copy_data(data):
            self._flush()
        self.may_have_run = True
        while not self._libpq.put_copy_end():
            self._flush()
        self._flush()

    def _next_result(self) -> PGresult | None:
        while self._libpq.is_busy():
            self._wait(select.POLLIN)
        return self._libpq.get_result()

    def _flush(self) -> None:
        while self._libpq.flush():
            self._wait(select.POLLIN | select.POLLOUT)  # the server may be waiting for us to read

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self._libpq.socket, events)
        if not poll.poll(min(1000 * self.timeout, 2**31 - 1)):
            raise psycopg.OperationalError(f"the server gave no answer in {self.timeout:g} s")
        self._libpq.consume_input()
