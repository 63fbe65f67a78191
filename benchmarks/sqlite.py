"""Dict rows into SQLite through a batcher, against a queue with a thread and against a bare loop."""

from __future__ import annotations

import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import loading, pipe
from benchmarks.harness import Comparison, Run, Target
from benchmarks.loading import PUT, PUT_MANY, QUEUE_OF_LISTS, QUEUE_OF_ROWS, Row, Rows, in_column_order
from forebay.sinks import SQLite

VARYING_LINES = 100_000
BARE = "bare loop: executemany"


def executemany(path: Path, batches: Iterable[Iterable[Row]]) -> None:
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = FULL")
        for batch in batches:
            db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", map(in_column_order, batch))
            db.commit()


def writers(path: Path) -> dict[str, Callable[[Rows], None]]:
    sink, loop = partial(SQLite, path, "events"), partial(executemany, path)
    return {
        PUT: partial(loading.put, sink),
        PUT_MANY: partial(loading.put_many, sink),
        # `executemany` is three times as fast if it need not wait for the queue between two rows.
        QUEUE_OF_ROWS: partial(loading.queue_of_rows, lambda batches: loop(map(list, batches))),
        QUEUE_OF_LISTS: partial(loading.queue_of_lists, loop),
        BARE: partial(loading.bare, loop),
    }


@contextmanager
def busy_thread() -> Iterator[None]:
    """It takes the GIL at each release only if it has an idle core to wake on, so run nothing else."""
    going = [True]

    def spin() -> None:
        while going:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        going.clear()
        thread.join()


def timed(writer: str, rows: Rows, journal: str, beside: Any = nullcontext) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.db")
        with closing(sqlite3.connect(path)) as db:
            db.execute(f"PRAGMA journal_mode = {journal}")
            db.execute("CREATE TABLE events (id INTEGER, account TEXT, kind TEXT, amount REAL, at REAL)")
            with beside():
                start = time.perf_counter()
                writers(path)[writer](rows)
                seconds = time.perf_counter() - start
            return Run(seconds, len(rows), db.execute("SELECT count(DISTINCT id) FROM events").fetchone()[0])


def varying(n: int) -> dict[str, Any]:
    """Four kinds of event, each with keys of its own, so that no two lines in a row have the same."""
    kinds: list[dict[str, Any]] = [
        {"page": f"/products/{n % 300}", "referrer": None},
        {"query": f"shoes {n % 50}", "filters": {"size": n % 12, "colours": ["red", "blue"]}},
        {"sku": n % 9000, "quantity": 1 + n % 3},
        {"total": n % 10_000 / 100, "gift": n % 8 == 3, "coupon": None},
    ]
    return {"id": n, "user": f"user-{n % 5000}", "kind": n % 4, **kinds[n % 4]}


def piped(command: list[str], file: Path) -> Run:
    seconds, rows, _ = pipe.execute(command, file)
    return Run(seconds, VARYING_LINES, rows)


def comparisons() -> Iterator[Comparison]:
    rows = loading.events(200_000)
    for journal in "WAL", "DELETE":
        yield Comparison(
            f"dict rows into SQLite, journal_mode={journal}",
            {
                name: partial(timed, name, rows, journal)
                for name in (PUT, PUT_MANY, QUEUE_OF_ROWS, QUEUE_OF_LISTS, BARE)
            },
            [
                Target(PUT, [QUEUE_OF_ROWS]),
                Target(PUT, [BARE]),
                Target(PUT_MANY, [QUEUE_OF_LISTS]),
                Target(PUT_MANY, [BARE], 0.9),
            ],
        )
    yield Comparison(
        "dict rows into SQLite, beside a CPU-bound thread",
        {
            PUT: partial(timed, PUT, rows[:20_000], "WAL", busy_thread),
            BARE: partial(timed, BARE, rows[:500], "WAL", busy_thread),  # each row can take 5 ms
        },
        [Target(PUT, [BARE], 50)],
    )
    with tempfile.TemporaryDirectory() as folder:
        file = pipe.write_events(Path(folder, "varying.jsonl"), VARYING_LINES, varying)
        ours, theirs = "forebay pipe", "sqlite-utils insert --nl"
        yield Comparison(
            f"{VARYING_LINES:,} JSON lines with varying keys into SQLite",
            {ours: partial(piped, pipe.FOREBAY, file), theirs: partial(piped, pipe.SQLITE_UTILS, file)},
            [Target(ours, [theirs], 3)],
        )
