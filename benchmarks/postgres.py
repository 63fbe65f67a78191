"""Dict rows into PostgreSQL through a batcher, against a queue with a thread and against a bare loop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from random import Random

import asyncpg
import psycopg

from benchmarks import loading
from benchmarks.harness import Comparison, Run, Target
from benchmarks.loading import PUT, PUT_MANY, QUEUE_OF_LISTS, QUEUE_OF_ROWS, Row, Rows, in_column_order
from forebay.sinks import Postgres
from tests.servers.postgres import PostgresServer
from tests.servers.relay import SlowRelay

PSYCOPG, ASYNCPG = "bare loop: psycopg's binary COPY", "bare loop: asyncpg's binary COPY"
UNNEST = "bare loop: last of each key, by unnest"
COLUMNS = "id BIGINT, account TEXT, kind TEXT, amount FLOAT8, at TIMESTAMPTZ"
HOT_KEYS = 100

Writer = Callable[[Rows], None]


def dated_events(count: int) -> Rows:
    return [row | {"at": datetime.fromtimestamp(row["at"], UTC)} for row in loading.events(count)]


def psycopg_copy(url: str, batches: Iterable[Iterable[Row]]) -> None:
    with psycopg.connect(url, autocommit=True) as db, db.cursor() as cursor:
        for batch in batches:
            with cursor.copy("COPY events FROM STDIN (FORMAT binary)") as copy:
                copy.set_types(["int8", "text", "text", "float8", "timestamptz"])
                for row in batch:
                    copy.write_row(in_column_order(row))


def asyncpg_copy(url: str, batches: Iterable[Iterable[Row]]) -> None:
    async def write() -> None:
        db = await asyncpg.connect(url)
        for batch in batches:
            await db.copy_records_to_table("events", records=map(in_column_order, batch))
        await db.close()

    asyncio.run(write())


def unnest_upsert(url: str, batches: Iterable[Iterable[Row]]) -> None:
    statement = (
        "INSERT INTO latest SELECT * FROM "
        "unnest(%b::int8[], %b::text[], %b::text[], %b::float8[], %b::timestamptz[]) "
        "ON CONFLICT (id) DO UPDATE SET "
        "account = excluded.account, kind = excluded.kind, amount = excluded.amount, at = excluded.at"
    )
    with psycopg.connect(url, autocommit=True) as db, db.cursor() as cursor:
        for batch in batches:
            last = {row["id"]: row for row in batch}
            columns = zip(*map(in_column_order, last.values()), strict=True)
            cursor.execute(statement, list(map(list, columns)))


def inserters(url: str) -> dict[str, Writer]:
    sink, copy = partial(Postgres, url, "events"), partial(psycopg_copy, url)
    return {
        PUT: partial(loading.put, sink),
        PUT_MANY: partial(loading.put_many, sink),
        QUEUE_OF_ROWS: partial(loading.queue_of_rows, copy),
        QUEUE_OF_LISTS: partial(loading.queue_of_lists, copy),
        PSYCOPG: partial(loading.bare, copy),
        ASYNCPG: partial(loading.bare, partial(asyncpg_copy, url)),
    }


def upserters(url: str) -> dict[str, Writer]:
    return {
        PUT: partial(loading.put, partial(Postgres, url, "latest", key="id", on_conflict="update")),
        QUEUE_OF_ROWS: partial(loading.queue_of_rows, partial(unnest_upsert, url)),
        UNNEST: partial(loading.bare, partial(unnest_upsert, url)),
    }


def inserting(server: PostgresServer, write: Writer, rows: Rows) -> Run:
    server.sql("TRUNCATE events")
    start = time.perf_counter()
    write(rows)
    seconds = time.perf_counter() - start
    return Run(seconds, len(rows), server.sql("SELECT count(DISTINCT id) FROM events")[0][0])


def upserting(server: PostgresServer, write: Writer, rows: Rows) -> Run:
    """The rows count as delivered only if each key holds its last one."""
    server.sql("TRUNCATE latest")
    start = time.perf_counter()
    write(rows)
    seconds = time.perf_counter() - start
    expected = {row["id"]: row["amount"] for row in rows}
    return Run(
        seconds, len(rows), len(rows) * (dict(server.sql("SELECT id, amount FROM latest")) == expected)
    )


def comparisons() -> Iterator[Comparison]:
    rows = dated_events(300_000)
    with PostgresServer(fsync=True) as server:
        server.sql(f"CREATE TABLE events ({COLUMNS}); CREATE TABLE latest ({COLUMNS}, PRIMARY KEY (id))")
        loops = [PSYCOPG, ASYNCPG]
        yield Comparison(
            "dict rows into PostgreSQL",
            {name: partial(inserting, server, write, rows) for name, write in inserters(server.url).items()},
            [
                Target(PUT, [QUEUE_OF_ROWS], 1.4),
                Target(PUT, loops, 0.5),
                Target(PUT_MANY, [QUEUE_OF_LISTS]),
                Target(PUT_MANY, loops, 0.65),
            ],
        )

        with SlowRelay(server.port, round_trip=0.010) as relay:
            writers = inserters(server.url_for(port=relay.port))
            yield Comparison(
                "the same, through a relay that adds 10 ms to each round trip",
                {
                    name: partial(inserting, server, writers[name], rows[:100_000])
                    for name in (PUT, QUEUE_OF_ROWS, PSYCOPG)
                },
                [Target(PUT, [QUEUE_OF_ROWS]), Target(PUT, [PSYCOPG])],
            )

        random = Random(1)
        hot = [row | {"id": random.randrange(HOT_KEYS)} for row in rows]
        yield Comparison(
            f"upserts over {HOT_KEYS} keys",
            {name: partial(upserting, server, write, hot) for name, write in upserters(server.url).items()},
            [Target(PUT, [QUEUE_OF_ROWS]), Target(PUT, [UNNEST], 0.25)],
        )
