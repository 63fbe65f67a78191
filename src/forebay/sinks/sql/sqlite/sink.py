"""Rows into a SQLite table."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, Unpack
from urllib.parse import quote

from forebay.errors import Broken, StorageError
from forebay.model.traits import built_in
from forebay.process.sqlite_fork import close_before_fork, no_fork
from forebay.sinks.connections import Connections
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.driver.sink import DriverSink
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.sqlite.backend import Busy, SQLiteBackend
from forebay.sinks.sql.sqlite.table import SQLiteTable
from forebay.sinks.sql.target import JSONTextOptions, check_target

R = TypeVar("R")

BUSY_SECONDS = 5.0


class SQLiteConnector(Connector):
    """Keeps connections from crossing a fork, and waits for locks. With `create`, it makes a missing file."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool) -> None:
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"path is {path!r}; give the path of a file, since rows in memory would be lost")
        if "://" in os.fspath(path):
            raise ValueError("path is a URL; give the path of a file, or use from_url")
        self.path: str = os.path.abspath(os.path.expanduser(path))  # a later chdir cannot move the file
        self.name = f"sqlite://{self.path}"
        self._create = create
        self._in_memory = False

    def identity(self) -> object:
        return os.path.realpath(self.path)

    def connect(self) -> SQLiteBackend:
        return SQLiteBackend(self.path, self._create, in_memory=self._in_memory)

    def use_memory_if_new(self) -> None:
        """If connecting would make the database, connect to an empty one in memory instead."""
        is_new = not os.path.exists(self.path) or not os.path.getsize(self.path)
        self._in_memory = self._create and is_new and os.path.isdir(os.path.dirname(self.path))

    def close(self, sessions: Connections[Session]) -> None:
        with no_fork():
            sessions.close()

    def run(self, sessions: Connections[Session], work: Callable[[Session], R], *, wait: bool = True) -> R:
        # SQLite waits for a lock only briefly. The rest of the wait is here, where it holds up neither
        # a fork nor other greenlets.
        deadline = time.monotonic() + (BUSY_SECONDS if wait else 0)
        while True:
            try:
                return self._run_once(sessions, work)
            except Busy:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(0.005)

    def _run_once(self, sessions: Connections[Session], work: Callable[[Session], R]) -> R:
        try:
            with no_fork(self.path):
                try:
                    return super().run(sessions, work)
                finally:
                    if not close_before_fork(sessions):
                        sessions.close()
        except StorageError as error:
            raise Broken(str(error)) from None


@built_in
class SQLite(DriverSink):
    """Writes mappings or records as rows, each batch in one transaction, exactly once.

    Args:
        options: `create`, `key`, `on_conflict` and the others that `JSONTextOptions` lists. `create` also
            makes the file.
    """

    connector_class = SQLiteConnector
    untyped_columns = True

    def __init__(self, path: str | os.PathLike[str], table: str, **options: Unpack[JSONTextOptions]) -> None:
        target = check_target(table, options, JSONTextOptions)
        connector = SQLiteConnector(path, create=target.create)
        place = {"dest": f"sqlite:///{quote(os.fsencode(connector.path))}", "table": table}
        super().__init__(f"{connector.name}/{table}", place, connector, target, SQLiteTable)
        self._file = connector

    def start_dry_run(self) -> Callable[[Sequence[Any], Sequence[Any]], list[str]]:
        self._file.use_memory_if_new()
        return super().start_dry_run()
