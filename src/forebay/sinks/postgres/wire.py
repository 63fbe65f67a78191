"""Statements over psycopg's libpq layer, for two things that its cursors cannot do.

One message can both begin a transaction and start a COPY, which saves each batch a round trip. And every
wait has a limit, where a cursor would wait for ever on a server that has stopped answering.
"""

from __future__ import annotations

import select
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult


class Wire:
    def __init__(self, connection: psycopg.Connection[Any], patience: float) -> None:
        self._connection = connection
        self._libpq = connection.pgconn
        self._patience = patience
        self._loader = Transformer(connection)
        self.opening: Sequence[str] = ()
        """Statements that go ahead of the next ones."""

    def run(self, statements: Sequence[str], copy: Callable[[], bytes] | None = None) -> list[PGresult]:
        """Send `statements` in one message, and what `copy` gives if one of them asks for it."""
        message = ";".join([*self.opening, *statements]).encode()
        self.opening = ()
        self._libpq.send_query(message)
        self._flush()
        # Made while the server gets ready. Then its answer needs no wait, and producers get the GIL later,
        # when the server has the rows to work on.
        results, data, failure = [], None, None
        if copy is not None:
            try:
                data = copy()
            except Exception as error:
                failure = error  # raised once the server has had its say
            self._libpq.consume_input()
        while (result := self._next_result()) is not None:
            if result.status == ExecStatus.COPY_IN:
                self._copy(data)
            elif result.status == ExecStatus.FATAL_ERROR:
                failure = failure or error_from_result(result)
            results.append(result)
        if failure is not None:
            raise failure
        return results

    def rows(self, result: PGresult) -> list[Any]:
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def commit(self) -> None:
        self.run(["COMMIT"])

    def rollback(self) -> None:
        self.run(["ROLLBACK"])

    def close(self) -> None:
        self._connection.close()

    def _copy(self, data: bytes | None) -> None:
        while data and not self._libpq.put_copy_data(data):
            self._flush()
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
        if not poll.poll(min(1000 * self._patience, 2**31 - 1)):
            raise psycopg.OperationalError(f"the server gave no answer in {self._patience:g} s")
        self._libpq.consume_input()
