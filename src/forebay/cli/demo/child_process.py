"""Runs a producer in a child process, and ends it with a signal just after its last put."""

from __future__ import annotations

import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from forebay.batcher import Batcher
from forebay.cli.demo.database import Contender, DemoResult
from forebay.cli.demo.loops import BATCH_SIZE, Loop
from forebay.cli.output import CommandError
from forebay.sinks import SQLite

ITEMS = 2000
LATENCY = 0.05
TIMEOUT = 60


class _SlowSQLite(SQLite):
    """As slow to reach as a database in another region."""

    def __call__(self, batch: list[dict[str, int]]) -> object:  # type: ignore[override]
        time.sleep(LATENCY)
        return super().__call__(batch)


def run_until_signal(number: signal.Signals, kind: str, folder: Path) -> DemoResult:
    """Run a producer, signal it once all its puts have returned, start it again, and count the rows."""
    folder.mkdir()
    with closing(sqlite3.connect(folder / "demo.db")) as database:
        database.execute("CREATE TABLE items (n INTEGER)")
    command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", kind, str(folder)]
    with subprocess.Popen([*command, str(ITEMS)], stdout=subprocess.PIPE, text=True) as producer:
        try:
            assert producer.stdout is not None
            accepted = producer.stdout.readline().strip()
            producer.send_signal(number)
            producer.wait(TIMEOUT)
        finally:
            producer.kill()
    if not accepted.isdecimal() or subprocess.run([*command, "0"], timeout=TIMEOUT).returncode:
        raise CommandError("the demo's child process failed; its error is above")
    with closing(sqlite3.connect(folder / "demo.db")) as database:
        rows, distinct = database.execute("SELECT count(*), count(DISTINCT n) FROM items").fetchone()
    lost = int(accepted) - distinct
    return DemoResult(
        {"accepted": int(accepted), "written": distinct, "lost": lost, "written_twice": rows - distinct}
    )


def main() -> None:
    kind, folder, items = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    sink = _SlowSQLite(folder / "demo.db", "items")
    writer: Contender
    if kind == "loop":
        writer = Loop(lambda batch: sink([{"n": n} for n in batch]))
    else:
        spool = folder / "spool" if kind == "spooled" else None
        writer = Batcher[Any](sink, batch_size=BATCH_SIZE, snapshot=lambda n: {"n": n}, dir=spool)
        writer.start()
    try:
        for item in range(items):
            writer.put(item)
            if item % BATCH_SIZE == 0:
                time.sleep(LATENCY / 2)  # so the database is about half way when the signal comes
        if items:
            print(items, flush=True)
            time.sleep(TIMEOUT)
    finally:
        writer.close()
