"""Statements over psycopg's libpq layer, for two things that its cursors cannot do.

One message can begin a transaction, run a COPY and commit, so that a batch takes two round trips. And every
wait has a limit, where a cursor would wait for ever on a server that has stopped answering.
"""

from __future__ import annotations

import select
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import DiagnosticField, ExecStatus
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

    def run(self, statements: Sequence[str], copy: Callable[[], bytes] | None = None) -> list[PGresult]:
        """Send `statements` in one message, and what `copy` gives when a COPY among them asks for it."""
        opening, self.opening = self.opening, ()
        self.message = ";".join([*opening, *statements])
        self.completed, self.may_have_run = -len(opening), False
        self._libpq.send_query(self.message.encode())
        self.may_have_run = copy is None
        self._flush()
        # The data is made while the server gets ready. Then its answer needs no wait, and producers get the
        # GIL later, when the server has the rows to work on.
        data: bytes | None = None
        failure: Exception | None = None
        if copy is not None:
            try:
                data = copy()
            except Exception as error:
                failure = error  # raised once the server has answered
            self._libpq.consume_input()
        results = []
        while (result := self._next_result()) is not None:
            if result.status == ExecStatus.COPY_IN:
                self._copy(data)
            elif result.status == ExecStatus.FATAL_ERROR:
                failure = failure or error_from_result(result)
                # An ERROR ends the message there. A connection may be lost at any point, even after COMMIT.
                self.may_have_run &= result.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR"
            else:
                results.append(result)
                self.completed += 1
        if failure is not None:
            raise failure
        return results[len(opening) :]

    def rows(self, result: PGresult) -> list[Any]:
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def _copy(self, data: bytes | None) -> None:
        while data and not self._libpq.put_copy_data(data):
            self._flush()
        self.may_have_run = data is not None
        while not self._libpq.put_copy_end(b"a row cannot be sent" if data is None else None):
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
