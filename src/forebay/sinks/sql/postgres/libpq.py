"""Statements over psycopg's libpq layer, for two things that its cursors cannot do.

One message can begin a transaction, run a COPY and commit, so that a batch takes two round trips. And every
wait has a limit, where a cursor would wait for ever on a server that has stopped answering.
"""

from __future__ import annotations

import select
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult


class Libpq:
    """Sends messages on a psycopg connection.

    Attributes:
        timeout: The most seconds to wait for the server at a time.
        opening: Statements to send ahead of the next ones, in the same message.
        message: The last one sent.
        completed: How many of the statements last given to `run` are known to have succeeded.
        may_have_run: Whether the server may have run that message to its end.
    """

    def __init__(self, connection: psycopg.Connection[Any], timeout: float) -> None:
        self.timeout = timeout
        self.opening: Sequence[str] = ()
        self.message = ""
        self.completed = 0
        self.may_have_run = False
        self._libpq = connection.pgconn
        self._loader = Transformer(connection)

    def run(self, statements: Sequence[str], copies: Sequence[Iterable[Buffer]] = ()) -> list[PGresult]:
        """Send `statements` in one message. `copies` has the pieces of data for each COPY among them."""
        opening, self.opening = self.opening, ()
        self.message = ";".join([*opening, *statements])
        self.completed, self.may_have_run = -len(opening), False
        self._libpq.send_query(self.message.encode())
        self.may_have_run = not copies
        self._flush()
        failure: Exception | None = None
        unsent: list[Iterator[Buffer]] = list(map(iter, copies))
        if unsent:
            try:
                unsent[0] = self._make_ahead(unsent[0])
            except Exception as error:
                failure = error  # raised once the server has answered
        results = []
        while (result := self._next_result()) is not None:
            if result.status == ExecStatus.COPY_IN:
                failure = failure or self._copy(unsent.pop(0))
                self.may_have_run = failure is None and not unsent
                while not self._libpq.put_copy_end(b"a row cannot be sent" if failure else None):
                    self._flush()
                self._flush()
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

    def _make_ahead(self, pieces: Iterator[Buffer]) -> Iterator[Buffer]:
        """Make pieces until the server has had time to get ready for them."""
        made = []
        for piece in pieces:
            made.append(piece)
            self._libpq.consume_input()
            if not self._libpq.is_busy():
                break
        return chain(made, pieces)

    def _copy(self, pieces: Iterator[Buffer]) -> Exception | None:
        """Gives what making a piece raised, if anything, since the COPY must be ended before it is raised."""
        while True:
            try:
                if (piece := next(pieces, None)) is None:
                    return None
            except Exception as error:
                return error
            while piece and not self._libpq.put_copy_data(piece):
                self._flush()
            self._libpq.flush()  # older releases of libpq hold back a piece's end, which the server waits for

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
