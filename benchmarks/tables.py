"""Rows into two tables through `Tables`, against as many rows into one table."""

from __future__ import annotations

import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Comparison, Run, Target
from benchmarks.loading import Rows, events
from benchmarks.postgres import COLUMNS, dated_events
from forebay import Batcher
from forebay.sinks import Postgres, SQLite, Tables
from tests.servers.postgres import PostgresServer

ONE, COPIES, METERING = "one table", "Tables: a row in each of two", "Tables: a row and a counter"
ROWS = 300_000

MakeSink = Callable[..., Any]
Query = Callable[[str], Any]


def both(event: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "events", event
    yield "archive", event


def metered(event: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "events", event
    yield "totals", {"account": event["account"], "calls": 1}


def timed(sink: Any, items: Rows, sql: Query) -> Run:
    start = time.perf_counter()
    with Batcher(sink) as batcher:
        for item in items:
            batcher.put(item)
    seconds = time.perf_counter() - start
    counts = "count(*) FROM events", "count(*) FROM archive", "coalesce(sum(calls), 0) FROM totals"
    return Run(seconds, ROWS, sum(sql(f"SELECT {count}")[0][0] for count in counts))


def comparison(database: str, table: MakeSink, columns: str, rows: Rows, sql: Query) -> Comparison:
    def run(sink: Any, items: Rows) -> Run:
        for name, definition in tables.items():
            sql(f"DROP TABLE IF EXISTS {name}")
            sql(f"CREATE TABLE {name} ({definition})")
        return timed(sink, items, sql)

    tables = {"events": columns, "archive": columns, "totals": "account TEXT PRIMARY KEY, calls BIGINT"}
    totals = table("totals", key="account", on_conflict="update", add="calls")
    copies = Tables({"events": table("events"), "archive": table("archive")}, both, name="copies")
    metering = Tables({"events": table("events"), "totals": totals}, metered, name="metering")
    return Comparison(
        f"rows into {database}; an item of Tables is two rows",
        {
            ONE: partial(run, table("events"), rows),
            COPIES: partial(run, copies, rows[: ROWS // 2]),
            METERING: partial(run, metering, rows[: ROWS // 2]),
        },
        [Target(COPIES, [ONE], 0.7), Target(METERING, [ONE], 0.7)],
    )


def comparisons() -> Iterator[Comparison]:
    with PostgresServer(fsync=True) as server:
        yield comparison("PostgreSQL", partial(Postgres, server.url), COLUMNS, dated_events(ROWS), server.sql)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.db")
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("PRAGMA journal_mode = WAL")
            columns = "id INTEGER, account TEXT, kind TEXT, amount REAL, at REAL"
            yield comparison(
                "SQLite",
                partial(SQLite, path),
                columns,
                events(ROWS),
                lambda text: db.execute(text).fetchall(),
            )
