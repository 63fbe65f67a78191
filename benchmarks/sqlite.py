"""Dict rows into SQLite through a batcher, ledger and all, against a bare `executemany` loop."""

from __future__ import annotations

import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks import pipe
from benchmarks.harness import Comparison, Run, Target
from forebay import Batcher
from forebay.sinks import SQLite

BATCH = 500
VARYING_LINES = 500_000
OURS, BARE = "Batcher(SQLite)", "executemany loop"


def events(count: int) -> Iterator[dict[str, Any]]:
    """Made as they are written, as an application would."""
    for n in range(count):
        yield {
            "id": n,
            "account": f"account-{n % 1000}",
            "kind": "click",
            "amount": n * 0.25,
            "at": 1.7e9 + n,
        }


def batched(path: Path, count: int) -> None:
    with Batcher(SQLite(path, "events")) as batcher:
        for row in events(count):
            batcher.put(row)


def bare(path: Path, count: int) -> None:
    rows = events(count)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = FULL")
        while batch := list(islice(rows, BATCH)):
            db.executemany("INSERT INTO events VALUES (:id, :account, :kind, :amount, :at)", batch)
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


def timed(write: Callable[[Path, int], None], count: int, journal: str, beside: Any = nullcontext) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.db")
        with closing(sqlite3.connect(path)) as db:
            db.execute(f"PRAGMA journal_mode = {journal}")
            db.execute("CREATE TABLE events (id INTEGER, account TEXT, kind TEXT, amount REAL, at REAL)")
            with beside():
                start = time.perf_counter()
                write(path, count)
                seconds = time.perf_counter() - start
            return Run(seconds, count, db.execute("SELECT count(DISTINCT id) FROM events").fetchone()[0])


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
    for journal in "WAL", "DELETE":
        yield Comparison(
            f"dict rows into SQLite, journal_mode={journal}",
            {OURS: partial(timed, batched, 200_000, journal), BARE: partial(timed, bare, 200_000, journal)},
            [Target(OURS, [BARE], 0.7)],
        )
    yield Comparison(
        "dict rows into SQLite, beside a CPU-bound thread",
        {
            OURS: partial(timed, batched, 40 * BATCH, "WAL", busy_thread),
            BARE: partial(timed, bare, BATCH, "WAL", busy_thread),
        },
        [Target(OURS, [BARE], 50)],
    )
    with tempfile.TemporaryDirectory() as folder:
        file = pipe.write_events(Path(folder, "varying.jsonl"), VARYING_LINES, varying)
        ours, theirs = "forebay pipe", "sqlite-utils insert --nl"
        yield Comparison(
            f"{VARYING_LINES:,} JSON lines with varying keys into SQLite",
            {name: partial(piped, pipe.COMMANDS[name], file) for name in (ours, theirs)},
            [Target(ours, [theirs], 3)],
        )
