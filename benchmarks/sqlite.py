"""Dict rows into SQLite through a batcher, ledger and all, against a bare `executemany` loop."""

from __future__ import annotations

import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks import pipe
from benchmarks.harness import Comparison, Run, Target
from forebay import Batcher
from forebay.sinks import SQLite

SMALL, LARGE = 500, 5_000
"""How many rows a peer commits at a time."""
VARYING_LINES = 500_000
OURS, BARE = "Batcher(SQLite)", "executemany loop"

Rows = list[dict[str, Any]]

in_column_order = itemgetter("id", "account", "kind", "amount", "at")


def events(count: int) -> Rows:
    return [
        {"id": n, "account": f"account-{n % 1000}", "kind": "click", "amount": n * 0.25, "at": 1.7e9 + n}
        for n in range(count)
    ]


def chunks(rows: Rows, size: int) -> Iterator[Rows]:
    return (rows[first : first + size] for first in range(0, len(rows), size))


def batched(path: Path, rows: Rows) -> None:
    with Batcher(SQLite(path, "events")) as batcher:
        for row in rows:
            batcher.put(row)


def bare(path: Path, rows: Rows, size: int = SMALL) -> None:
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = FULL")
        for batch in chunks(rows, size):
            db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", map(in_column_order, batch))
            db.commit()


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


def timed(write: Callable[[Path, Rows], None], rows: Rows, journal: str, beside: Any = nullcontext) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.db")
        with closing(sqlite3.connect(path)) as db:
            db.execute(f"PRAGMA journal_mode = {journal}")
            db.execute("CREATE TABLE events (id INTEGER, account TEXT, kind TEXT, amount REAL, at REAL)")
            with beside():
                start = time.perf_counter()
                write(path, rows)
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
    rows = events(300_000)
    writers = {OURS: batched, BARE: bare, f"{BARE}, {LARGE:,}": partial(bare, size=LARGE)}
    for journal in "WAL", "DELETE":
        yield Comparison(
            f"dict rows into SQLite, journal_mode={journal}",
            {name: partial(timed, write, rows, journal) for name, write in writers.items()},
            [Target(OURS, [BARE], 0.9)],
        )
    yield Comparison(
        "dict rows into SQLite, beside a CPU-bound thread",
        {
            OURS: partial(timed, batched, rows[:20_000], "WAL", busy_thread),
            BARE: partial(timed, bare, rows[:SMALL], "WAL", busy_thread),
        },
        [Target(OURS, [BARE], 50)],
    )
    with tempfile.TemporaryDirectory() as folder:
        file = pipe.write_events(Path(folder, "varying.jsonl"), VARYING_LINES, varying)
        ours, theirs = "forebay pipe", "sqlite-utils insert --nl"
        yield Comparison(
            f"{VARYING_LINES:,} JSON lines with varying keys into SQLite",
            {ours: partial(piped, pipe.FOREBAY, file), theirs: partial(piped, pipe.SQLITE_UTILS, file)},
            [Target(ours, [theirs], 3)],
        )
