"""Testing an application whose batchers are already made: the class behind the fixture `forebay_inline`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import call
from typing import Any, Self

from forebay.async_batcher import AsyncBatcher
from forebay.batcher import Batcher
from forebay.model.batch import Batch, Sink
from forebay.model.dead_letter import DeadLetter
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.sqlalchemy.connector import SQLAlchemyConnector, write_on
from forebay.testing.inline import inline

_LETTERS_SHOWN = 5


class InlineBatchers:
    """Within this context, every batcher writes each item before its `put` returns.

    Django's rows go into the test's transaction, and so do SQLAlchemy's after `use`. Nothing is retried or
    kept on disk, and `close` only flushes. Afterwards each batcher is as it was.

    Attributes:
        dead_letters: Those of every batcher so far. Any that is not expected fails the test.
    """

    def __init__(self) -> None:
        self.dead_letters: list[DeadLetter] = []
        self._expected: int | None = 0
        self._reported = False
        self._connections: list[tuple[Any, list[Sink[Any]]]] = []
        self._call_plainly: Callable[[Callable[[], Any]], Any] = call
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if (django := sys.modules.get("django.conf")) is not None and django.settings.configured:
                from forebay.testing.django_transaction import UncommittedTransaction

                transaction = UncommittedTransaction()
                stack.enter_context(transaction.active())
                self._call_plainly = transaction.call
            self.dead_letters = stack.enter_context(inline(self._call))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()
        if exc_info[0] is None and not self._reported:
            self.check()

    def use(self, connection: Any, *batchers: Batcher[Any] | AsyncBatcher[Any]) -> None:
        """Have `SQLAlchemy` sinks write in the transaction of a `Connection` or an `AsyncConnection`.

        Args:
            batchers: Only the sinks of these. By default, all.
        """
        if not hasattr(connection, "exec_driver_sql"):
            raise TypeError(
                f"a {type(connection).__name__} is not a SQLAlchemy connection; "
                "give engine.connect() or session.connection()"
            )
        self._connections.insert(0, (connection, [batcher.sink for batcher in batchers]))

    def expect_dead_letters(self, count: int | None = None) -> None:
        """Require exactly `count` dead letters by the end of the test or, by default, at least one."""
        self._expected = count

    def check(self) -> None:
        """Raise `AssertionError` unless the dead letters are as expected. Leaving the context does this."""
        __tracebackhide__ = True
        found = len(self.dead_letters)
        if found == self._expected or (found and self._expected is None):
            return
        self._reported = True
        wanted = "at least 1" if self._expected is None else self._expected
        lines = [f"expected {wanted} dead letters, and got {found}; see expect_dead_letters()"]
        lines += (f"  {letter.item!r}: {letter.error}" for letter in self.dead_letters[:_LETTERS_SHOWN])
        raise AssertionError("\n".join(lines))

    def _call(self, sink: Sink[Any], batch: Batch[Any]) -> object:
        if isinstance(sink, SQLSink) and isinstance(sink.connector, SQLAlchemyConnector):
            for connection, sinks in self._connections:
                if not sinks or sink in sinks:
                    if hasattr(connection, "run_sync"):
                        return connection.run_sync(write_on, sink, batch)
                    write_on(connection, sink, batch)
                    return None
            return sink(batch)
        return self._call_plainly(partial(sink, batch))
