"""Borrowing connections from the application's own SQLAlchemy engine. SQLAlchemy is imported only on use."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from forebay.errors import Unavailable
from forebay.model.per_process import Process, on_fork, this_process
from forebay.model.url import URL
from forebay.process.sqlite_fork import no_fork
from forebay.sinks.connections import driver
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.dialects import DIALECTS
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.sqlalchemy.backend import SQLAlchemyBackend

R = TypeVar("R")


class SQLAlchemyConnector(Connector):
    """Takes a connection from the engine's pool for each use of a backend.

    An async engine's pooled connection works only on the event loop that opened it, and on another can crash
    the process. So that pool is used only on the application's loop. On any other, such as a `Batcher`'s own,
    each use gets a new connection.

    Raises:
        ValueError: `engine` is not an `Engine` or an `AsyncEngine`.
    """

    connects_at_open = False

    def __init__(self, engine: Any) -> None:
        self._sa = driver("sqlalchemy", "sqlalchemy")
        self._engine = getattr(engine, "sync_engine", engine)
        if not isinstance(self._engine, self._sa.Engine) or hasattr(engine, "sync_connection"):
            raise ValueError(f"engine is a {type(engine).__name__}; give an Engine or an AsyncEngine")
        url, self._vendor = engine.url, engine.dialect.name
        self.name = self._name(url, quote(url.database or "", safe=" +/"))
        self.unquoted_name = self._name(url, url.database)
        """Earlier releases had this name under SQLAlchemy 2.0, which does not quote the database."""
        self.has_ledger = self._vendor in DIALECTS
        self.is_async = self._engine is not engine
        self._in_memory = (
            url.database in (None, ":memory:", "file::memory:") or url.query.get("mode") == "memory"
        )
        self._sqlite_file = url.database if self._vendor == "sqlite" and not self._in_memory else None
        self._applications_loop: asyncio.AbstractEventLoop | None = None
        _pool_owners.setdefault(self._engine, this_process())

    def identity(self) -> object:
        engine = self._engine
        place = engine.pool if self._in_memory else engine.url
        return place, self.is_async, engine.get_execution_options().get("schema_translate_map")

    def connect(self) -> SQLAlchemyBackend:
        return SQLAlchemyBackend(self._vendor)

    @contextmanager
    def using(self, backend: SQLAlchemyBackend) -> Iterator[None]:
        _replace_inherited_pools()  # not every fork runs Python's hooks
        pooled = self._may_use_pool()
        # A SQLite connection that is left in the pool could cross a fork.
        keep = pooled and not self._sqlite_file
        with backend.translating(), no_fork(self._sqlite_file) if self._sqlite_file else nullcontext():
            unpooled = None if pooled else self._engine.pool.recreate().connect()
            with self._sa.Connection(self._engine, unpooled) as connection, backend.on(connection):
                try:
                    yield
                except Unavailable:
                    keep = False
                    raise
                finally:
                    if not (keep or connection.closed):
                        connection.invalidate()

    async def call_async(self, function: Callable[[], R]) -> R:
        result: R = await self._sa.util.greenlet_spawn(function)  # as `AsyncConnection.run_sync` does
        return result

    def _name(self, url: Any, database: str) -> str:
        """Folders are known by it, so it must not change with the driver or with SQLAlchemy's version."""
        server = self._sa.URL.create(self._vendor, url.username, url.password, url.host, url.port)
        path = "" if url.database is None else f"/{database}"
        # The parameter odbc_connect holds a password.
        parameters = sorted(pair for pair in url.query.items() if pair[0] != "odbc_connect")
        return URL(
            f"{server}{path}?{urlencode(parameters, doseq=True)}".removesuffix("?"), strict=False
        ).name(database=True)

    def _may_use_pool(self) -> bool:
        if not self.is_async or self._vendor == "sqlite":
            return True
        loop = asyncio.get_running_loop()
        if self._applications_loop is None and not threading.current_thread().name.startswith("forebay"):
            self._applications_loop = loop
        return loop is self._applications_loop


def write_on(connection: Any, sink: SQLSink, batch: Sequence[Any]) -> None:
    """Have `sink` write in the transaction of the caller's `Connection`, as a test does, and not commit."""
    backend = SQLAlchemyBackend(connection.dialect.name)
    with backend.translating():
        if not connection.in_transaction():
            connection.begin()
        with backend.on(connection):
            sink.session_class(backend, sink.make_writer(backend)).write(batch, None)


_pool_owners: weakref.WeakKeyDictionary[Any, Process] = weakref.WeakKeyDictionary()
"""For each sink's engine, the process whose connections are in its pool."""
_inherited_pools: list[Any] = []
"""Kept for good, since a driver's destructor could close a connection that the parent is using."""


def _replace_inherited_pools() -> None:
    """Give each engine a new pool after a fork, as SQLAlchemy's manual tells applications to do."""
    for engine, owner in list(_pool_owners.items()):
        if not owner.is_current():
            _pool_owners[engine] = this_process()
            _inherited_pools.append(engine.pool)
            engine.dispose(close=False)


on_fork(in_child=_replace_inherited_pools)
