"""Dict rows into PostgreSQL through a batcher, ledger and all, against bare loaders. The server syncs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from operator import itemgetter
from random import Random

import asyncpg
import psycopg

from benchmarks.harness import Comparison, Run, Target
from benchmarks.sqlite import LARGE, SMALL, Rows, chunks, events
from forebay import Batcher
from forebay.sinks import Postgres
from tests.servers.postgres import PostgresServer
from tests.servers.relay import SlowRelay

OURS, EACH = "Batcher(Postgres)", "one commit per row"
PSYCOPG, ASYNCPG, UNNEST = "psycopg binary COPY", "asyncpg copy_records", "last of each key, unnest"
COLUMNS = "id BIGINT, account TEXT, kind TEXT, amount FLOAT8, at TIMESTAMPTZ"
HOT_KEYS = 100

Writer = Callable[[str, Rows], None]

in_column_order = itemgetter("id", "account", "kind", "amount", "at")


def dated_events(count: int) -> Rows:
    return [row | {"at": datetime.fromtimestamp(row["at"], UTC)} for row in events(count)]


def batched(url: str, rows: Rows, table: str = "events", **options: str) -> None:
    with Batcher(Postgres(url, table, **options)) as batcher:
        for row in rows:
            batcher.put(row)


def psycopg_copy(url: str, rows: Rows, size: int) -> None:
    with psycopg.connect(url, autocommit=True) as db, db.cursor() as cursor:
        for batch in chunks(rows, size):
            with cursor.copy("COPY events FROM STDIN (FORMAT binary)") as copy:
                copy.set_types(["int8", "text", "text", "float8", "timestamptz"])
                for row in batch:
                    copy.write_row(in_column_order(row))


def asyncpg_copy(url: str, rows: Rows, size: int) -> None:
    async def write() -> None:
        db = await asyncpg.connect(url)
        for batch in chunks(rows, size):
            await db.copy_records_to_table("events", records=map(in_column_order, batch))
        await db.close()

    asyncio.run(write())


def commit_each(url: str, rows: Rows) -> None:
    with psycopg.connect(url, autocommit=True) as db, db.cursor() as cursor:
        for row in rows:
            cursor.execute("INSERT INTO events VALUES (%s, %s, %s, %s, %s)", in_column_order(row))


def unnest_upsert(url: str, rows: Rows, size: int) -> None:
    statement = (
        "INSERT INTO latest SELECT * FROM "
        "unnest(%b::int8[], %b::text[], %b::text[], %b::float8[], %b::timestamptz[]) "
        "ON CONFLICT (id) DO UPDATE SET "
        "account = excluded.account, kind = excluded.kind, amount = excluded.amount, at = excluded.at"
    )
    with psycopg.connect(url, autocommit=True) as db, db.cursor() as cursor:
        for batch in chunks(rows, size):
            last = {row["id"]: row for row in batch}
            columns = zip(*map(in_column_order, last.values()), strict=True)
            cursor.execute(statement, list(map(list, columns)))


def inserting(server: PostgresServer, url: str, write: Writer, rows: Rows) -> Run:
    server.sql("TRUNCATE events")
    start = time.perf_counter()
    write(url, rows)
    seconds = time.perf_counter() - start
    return Run(seconds, len(rows), server.sql("SELECT count(DISTINCT id) FROM events")[0][0])


def upserting(server: PostgresServer, write: Writer, rows: Rows) -> Run:
    """The rows count as delivered only if each key holds its last one."""
    server.sql("TRUNCATE latest")
    start = time.perf_counter()
    write(server.url, rows)
    seconds = time.perf_counter() - start
    expected = {row["id"]: row["amount"] for row in rows}
    return Run(
        seconds, len(rows), len(rows) * (dict(server.sql("SELECT id, amount FROM latest")) == expected)
    )


def at_both_sizes(peers: dict[str, Callable[..., None]]) -> dict[str, Writer]:
    sizes = SMALL, LARGE
    return {f"{name}, {size:,}": partial(peer, size=size) for name, peer in peers.items() for size in sizes}


def comparisons() -> Iterator[Comparison]:
    rows = dated_events(300_000)
    with PostgresServer(fsync=True) as server:
        server.sql(f"CREATE TABLE events ({COLUMNS}); CREATE TABLE latest ({COLUMNS}, PRIMARY KEY (id))")

        writers = {OURS: batched} | at_both_sizes({PSYCOPG: psycopg_copy, ASYNCPG: asyncpg_copy})
        yield Comparison(
            "dict rows into PostgreSQL (peers commit every 500 or 5,000 rows)",
            {name: partial(inserting, server, server.url, write, rows) for name, write in writers.items()}
            | {EACH: partial(inserting, server, server.url, commit_each, rows[:2_000])},
            [Target(OURS, [f"{PSYCOPG}, {SMALL}", f"{ASYNCPG}, {SMALL}"], 0.7), Target(OURS, [EACH], 30)],
        )

        with SlowRelay(server.port, round_trip=0.010) as relay:
            url, writers = (
                server.url_for(port=relay.port),
                {OURS: batched} | at_both_sizes({PSYCOPG: psycopg_copy}),
            )
            yield Comparison(
                "the same, through a relay that adds 10 ms to each round trip",
                {
                    name: partial(inserting, server, url, write, rows[:100_000])
                    for name, write in writers.items()
                },
                [Target(OURS, [f"{PSYCOPG}, {SMALL}"], 3)],
            )

        random = Random(1)
        hot = [row | {"id": random.randrange(HOT_KEYS)} for row in rows]
        ours = partial(batched, table="latest", key="id", on_conflict="update")
        writers = {OURS: ours} | at_both_sizes({UNNEST: unnest_upsert})
        yield Comparison(
            f"upserts over {HOT_KEYS} hot keys",
            {name: partial(upserting, server, write, hot) for name, write in writers.items()},
            [Target(OURS, [f"{UNNEST}, {SMALL}"], 0.7)],
        )
