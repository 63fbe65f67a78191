"""Rows into a SQLite table."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from urllib.parse import quote

from forebay.errors import Broken, StorageError
from forebay.model.traits import built_in
from forebay.process.sqlite_fork import close_before_fork, no_fork
from forebay.sinks.sql.session import Session
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.sqlite.backend import Busy, SQLiteBackend
from forebay.sinks.sql.target import Extra, Names, OnConflict, check_target

R = TypeVar("R")

BUSY_SECONDS = 5.0


@built_in
class SQLite(SQLSink):
    """Writes mappings or records as rows, each batch in one transaction, exactly once.

    Args:
        create: Make the file and the table, add columns as keys appear, and make `key` unique.
        key: The column, or tuple of columns, on which rows conflict.
        on_conflict: Whether such a row is a bad item (`"error"`), is skipped (`"ignore"`), or sets the
            columns that it gives on the row that is there (`"update"`).
        add: Columns that an update adds to.
        newer: An update applies only if its value in this column is not older than the table's.
        extra: Whether a key that has no column refuses its row (`"error"`) or is dropped (`"ignore"`).
        extra_column: Keep such keys in this column, as a JSON object.
        json_text: A `str` for a column declared `JSON` is JSON text. If False, it is a JSON string.
        ledger: Record progress in `forebay_ledger`, so that a resent item is not written twice.
    """

    untyped_columns = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        table: str,
        *,
        create: bool = False,
        key: Names = None,
        on_conflict: OnConflict = "error",
        add: Names = (),
        newer: str | None = None,
        extra: Extra = "error",
        extra_column: str | None = None,
        json_text: bool = True,
        ledger: bool = True,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"path is {path!r}; give the path of a file, since rows in memory would be lost")
        if "://" in os.fspath(path):
            raise ValueError("path is a URL; give the path of a file, or use from_url")
        target = check_target(
            table,
            key,
            on_conflict,
            add,
            newer,
            create=create,
            extra=extra,
            extra_column=extra_column,
            json_text=json_text,
        )
        self.path = os.path.abspath(os.path.expanduser(path))  # a later chdir cannot move it
        place = {"dest": f"sqlite:///{quote(os.fsencode(self.path))}"}
        super().__init__(
            f"sqlite://{self.path}/{table}", place, partial(SQLiteBackend, self.path), target, ledger
        )

    def close(self) -> None:
        with no_fork():
            super().close()

    def _run(self, work: Callable[[Session], R], *, wait: bool = True) -> R:
        # SQLite waits for a lock only briefly. The rest of the wait is here, where it holds up neither
        # a fork nor other greenlets.
        deadline = time.monotonic() + (BUSY_SECONDS if wait else 0)
        while True:
            try:
                return self._run_once(work)
            except Busy:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(0.005)

    def _run_once(self, work: Callable[[Session], R]) -> R:
        try:
            with no_fork(self.path):
                try:
                    return super()._run(work)
                finally:
                    if not close_before_fork(self._sessions):
                        self._sessions.close()
        except StorageError as error:
            raise Broken(str(error)) from None
