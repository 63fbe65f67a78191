"""Rows into a table, through the application's own SQLAlchemy engine."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from forebay.errors import SinkError, Unavailable
from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.process.sqlite_fork import no_fork
from forebay.sinks.connections import driver
from forebay.sinks.sql.dialects import DIALECTS
from forebay.sinks.sql.orm.session import translating
from forebay.sinks.sql.orm.sink import OrmSink, Work
from forebay.sinks.sql.target import Names, OnConflict, check_target

log = logging.getLogger("forebay")


@built_in
class SQLAlchemy(OrmSink):
    """Writes dicts, records or mapped instances as rows, each batch in one transaction.

    That is exactly once on PostgreSQL, MySQL and SQLite, and at least once on any other database. It takes a
    connection from the engine's pool for each batch, and leaves it to the application to close the engine.

    Args:
        engine: An `Engine`, or an `AsyncEngine`, which makes this an async sink.
        table: A `Table` or a mapped class. No `Session` is used, so ORM events and cascades do not run.
        key: The column, or tuple of columns, on which rows conflict. The table must declare it unique.
        on_conflict: Whether such a row is a bad item (`"error"`), is skipped (`"ignore"`), or sets the
            columns that it gives on the row that is there (`"update"`).
        add: Columns that an update adds to.
        newer: A column. An update is skipped if its value there is older than the row's.
        ledger: Record progress in `forebay_ledger`, so that a resent item is not written twice.
    """

    def __new__(cls, engine: Any = None, *args: Any, **options: Any) -> SQLAlchemy:
        is_async = cls is SQLAlchemy and hasattr(engine, "sync_engine")
        return super().__new__(AsyncSQLAlchemy if is_async else cls)

    def __init__(
        self,
        engine: Any,
        table: Any,
        *,
        key: Names = None,
        on_conflict: OnConflict = "error",
        add: Names = (),
        newer: str | None = None,
        ledger: bool = True,
    ) -> None:
        sa = driver("sqlalchemy", "sqlalchemy")
        from forebay.sinks.sql.sqlalchemy.columns import Columns

        sync_engine = getattr(engine, "sync_engine", engine)
        if not isinstance(sync_engine, sa.Engine) or hasattr(engine, "sync_connection"):
            raise ValueError(f"engine is a {type(engine).__name__}; give an Engine or an AsyncEngine")
        self._engine = engine
        self._columns = columns = Columns(table, engine.dialect)
        target = check_target(columns.table.name, key, on_conflict, add, newer)
        url, vendor = engine.url, engine.dialect.name
        # A change of driver must not rename the sink, and `odbc_connect` holds a password.
        database = url.set(drivername=vendor).difference_update_query(["odbc_connect"])
        place = URL(database.render_as_string(), strict=False).name(database=True)
        super().__init__(f"{place}/{columns.table.fullname}", columns, target, ledger and vendor in DIALECTS)
        if ledger and not self.has_ledger:
            log.warning("%s is written at least once, since there is no ledger for %s", self.name, vendor)
        in_memory = url.database in (None, ":memory:", "file::memory:") or url.query.get("mode") == "memory"
        self._sqlite_file = url.database if vendor == "sqlite" and not in_memory else None
        target = self._target
        # An update sets what its item gives, so only the columns that find and order rows get defaults.
        columns.defaults = {
            name: default
            for name in columns.by_name
            if (not target.updates or name in (*target.key, target.newer))
            and (default := columns.default_of(name)) is not None
        }
        _pool_owners.setdefault(sync_engine, os.getpid())

    def write_on(self, connection: Any, batch: Sequence[Any]) -> None:
        """Write in the transaction of the caller's `Connection`, as a test does. Nothing is committed."""
        with translating():
            if not connection.in_transaction():
                connection.begin()
            self._run_on(connection, self._writing(batch))

    def _run(self, work: Work) -> None:
        with self._using_engine(), self._engine.connect() as connection:
            self._run_on_pooled(connection, work)

    def _run_on_pooled(self, connection: Any, work: Work, keep: bool = True) -> None:
        # A SQLite connection that is left in the pool could cross a fork.
        keep = keep and not self._sqlite_file
        try:
            self._run_on(connection, work)
        except Unavailable:
            keep = False
            raise
        finally:
            if not keep:
                connection.invalidate()

    def _run_on(self, connection: Any, work: Work) -> None:
        from forebay.sinks.sql.sqlalchemy.session import SQLAlchemySession

        work(SQLAlchemySession(connection, self._columns, self._target))

    @contextmanager
    def _using_engine(self) -> Iterator[None]:
        _replace_inherited_pools()  # not every fork runs Python's hooks
        with translating(), no_fork(self._sqlite_file) if self._sqlite_file else nullcontext():
            yield


@built_in
class AsyncSQLAlchemy(SQLAlchemy):
    """What `SQLAlchemy` gives for an `AsyncEngine`. It runs the same steps through `run_sync`.

    A pooled connection works only on the event loop that opened it, and on another can crash the process.
    So the engine's pool is used only on the application's loop. On any other, such as a `Batcher`'s own,
    each batch gets a new connection.
    """

    _applications_loop: asyncio.AbstractEventLoop | None = None

    async def __call__(self, batch: Sequence[Any]) -> None:
        if batch:
            with self._noting_outages():
                await self._run_async(self._writing(batch))

    async def forget(self, streams: Iterable[str]) -> None:
        if work := self._forgetting(streams):
            with suppress(SinkError):
                await self._run_async(work)

    async def _run_async(self, work: Work) -> None:
        loop = asyncio.get_running_loop()
        if self._applications_loop is None and not threading.current_thread().name.startswith("forebay"):
            self._applications_loop = loop
        pooled = loop is self._applications_loop or self._engine.dialect.name == "sqlite"
        with self._using_engine():
            async with (self._engine if pooled else self._with_new_pool()).connect() as connection:
                await connection.run_sync(self._run_on_pooled, work, keep=pooled)

    def _with_new_pool(self) -> Any:
        """A copy of the engine, with its options and event listeners, that shares no connection with it."""
        twin = self._engine.execution_options()
        twin.sync_engine.raw_connection = twin.pool.recreate().connect
        return twin


_pool_owners: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""For each sink's engine, the process whose connections are in its pool."""
_inherited_pools: list[Any] = []
"""Kept for good, since a driver's destructor could close a connection that the parent is using."""


def _replace_inherited_pools() -> None:
    """Give each engine a new pool after a fork, as SQLAlchemy's manual tells applications to do."""
    for engine, owner in list(_pool_owners.items()):
        if owner != os.getpid():
            _pool_owners[engine] = os.getpid()
            _inherited_pools.append(engine.pool)
            engine.dispose(close=False)


os.register_at_fork(after_in_child=_replace_inherited_pools)
