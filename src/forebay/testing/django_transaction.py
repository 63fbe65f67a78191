"""Making sinks and `put_on_commit` work inside the transaction that Django's test cases never commit."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from operator import attrgetter
from typing import Any
from unittest import mock

from django.db import connections, transaction

from forebay.integrations.django import commit
from forebay.sinks.sql.django import backend


class UncommittedTransaction:
    """Holds the connections of the thread that runs a test. Django gives each thread its own."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._connections = connections.all()
        self._putting = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """While this lasts, `put_on_commit` takes the end of the outermost `atomic` block for the commit."""
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(commit, "schedule", self._schedule))
            stack.enter_context(mock.patch.object(backend, "in_test", attrgetter("in_atomic_block")))
            for connection in self._connections:
                stack.enter_context(connection.execute_wrapper(self._around_statement))
            yield

    def call(self, write: Callable[[], Any]) -> Any:
        """Run `write` where it can use the test's connections. An async view has them out of its reach."""
        shared = [connection for connection in self._connections if connection.in_atomic_block]
        on_another_thread = threading.current_thread() is not self._thread
        if asyncio._get_running_loop() is None and not (shared and on_another_thread):
            return write()
        with ThreadPoolExecutor(1) as helper:  # Django refuses queries on a thread that runs an event loop
            return helper.submit(copy_context().run, _with_connections, shared, write).result()

    def _schedule(self, put: Callable[[], None], using: str | None) -> None:
        connection = transaction.get_connection(using)
        # Django drops the callback if a savepoint is rolled back, so those that it still holds are due.
        transaction.on_commit(_PutOnce(put), using)
        self._put_what_is_due(connection)

    def _around_statement(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        # Most blocks end with RELEASE SAVEPOINT. The end of one with no savepoint shows at the next query.
        if "SAVEPOINT" not in str(sql):
            self._put_what_is_due(context["connection"])
        result = execute(sql, params, many, context)
        if str(sql).startswith("RELEASE SAVEPOINT"):
            self._put_what_is_due(context["connection"])
        return result

    def _put_what_is_due(self, connection: Any) -> None:
        if connection.run_on_commit and not self._putting and backend.in_test_case(connection):
            self._putting = True  # a put runs statements of its own
            try:
                for _, callback, *_ in connection.run_on_commit:
                    if isinstance(callback, _PutOnce) and not transaction.get_rollback(connection.alias):
                        callback()
            finally:
                self._putting = False


class _PutOnce:
    """A test may also run the callback itself, through `captureOnCommitCallbacks`."""

    def __init__(self, put: Callable[[], None]) -> None:
        self._due = [put]

    def __call__(self) -> None:
        if self._due:
            self._due.pop()()


def _with_connections(shared: list[Any], write: Callable[[], Any]) -> Any:
    with ExitStack() as stack:
        for connection in shared:
            connection.inc_thread_sharing()
            stack.callback(connection.dec_thread_sharing)
            connections[connection.alias] = connection
        return write()
