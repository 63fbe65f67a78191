"""Statements over psycopg's libpq layer, for two things that its cursors cannot do.

One message can both begin a transaction and start a COPY, which saves each batch a round trip. And every
wait has a limit, where a cursor would wait for ever on a server that has stopped answering.
"""

from __future__ import annotations

import select
from collections.abc import Iterable, Sequence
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

    def run(self, statements: Sequence[str], copy: Iterable[bytes] = ()) -> list[PGresult]:
        """Send `statements` in one message, and `copy` if one of them asks for it."""
        message = ";".join([*self.opening, *statements]).encode()
        self.opening = ()
        self._libpq.send_query(message)
        self._flush()
        results, failure = [], None
        while (result := self._next_result()) is not None:
            if result.status == ExecStatus.COPY_IN:
                failure = self._copy(copy)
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

    def _copy(self, pieces: Iterable[bytes]) -> Exception | None:
        """Gives what `pieces` raised, to be raised once the server has had its say."""
        failure = None
        try:
            for piece in pieces:
                while not self._libpq.put_copy_data(piece):
                    self._flush()
                self._flush()
        except psycopg.Error:
            raise
        except Exception as error:
            failure = error
        while not self._libpq.put_copy_end(None if failure is None else b"a row cannot be sent"):
            self._flush()
        self._flush()
        return failure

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
