"""Dict rows into PostgreSQL through a batcher, ledger and all, against bare loops. The server syncs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter

from benchmarks.harness import Comparison, Run, Target
from benchmarks.sqlite import BATCH, events
from forebay import Batcher
from forebay.sinks import Postgres
from tests.servers.postgres import PostgresServer

OURS, COPY, EACH = "Batcher(Postgres)", "COPY loop", "one commit per row"

in_column_order = itemgetter("id", "account", "kind", "amount", "at")


def batched(server: PostgresServer, count: int) -> None:
    with Batcher(Postgres(server.url, "events")) as batcher:
        for row in events(count):
            batcher.put(row)


def copy_loop(server: PostgresServer, count: int) -> None:
    rows = events(count)
    with server.connect() as db, db.cursor() as cursor:
        while batch := list(islice(rows, BATCH)):
            with db.transaction(), cursor.copy("COPY events FROM STDIN") as copy:
                for row in batch:
                    copy.write_row(in_column_order(row))


def commit_each(server: PostgresServer, count: int) -> None:
    with server.connect() as db, db.cursor() as cursor:
        for row in events(count):
            cursor.execute("INSERT INTO events VALUES (%s, %s, %s, %s, %s)", in_column_order(row))


def timed(server: PostgresServer, write: Callable[[PostgresServer, int], None], count: int) -> Run:
    server.sql("TRUNCATE events")
    start = time.perf_counter()
    write(server, count)
    seconds = time.perf_counter() - start
    return Run(seconds, count, server.sql("SELECT count(DISTINCT id) FROM events")[0][0])


def comparisons() -> Iterator[Comparison]:
    with PostgresServer(fsync=True) as server:
        server.sql("CREATE TABLE events (id BIGINT, account TEXT, kind TEXT, amount FLOAT8, at FLOAT8)")
        yield Comparison(
            "dict rows into PostgreSQL",
            {
                OURS: partial(timed, server, batched, 200_000),
                COPY: partial(timed, server, copy_loop, 200_000),
                EACH: partial(timed, server, commit_each, 2_000),
            },
            [Target(OURS, [COPY], 0.7), Target(OURS, [EACH], 30)],
        )
