"""Draws the README's picture of `forebay top`, from two real workers whose database is locked.

Run it with `make docs`. Pids, rates and counts differ in each run, so the picture is replaced only if its
words have changed.
"""

from __future__ import annotations

import io
import logging
import multiprocessing
import os
import re
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import NoReturn

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from forebay import Batcher
from forebay.sinks import SQLite

PICTURE = Path(__file__).resolve().parent.parent / "docs/images/top.svg"
WIDTH = 90
WORKERS = 2
OUTAGE_SECONDS = 7
"""Longer than SQLite waits for a lock."""


def work(folder: str, step: Barrier) -> NoReturn:
    """Write one bad row. Then, once the database is locked, put 500 rows a second."""
    logging.disable()
    events = Batcher(SQLite(Path(folder, "app.db"), "events"), name="events", dir=Path(folder, "spool"))
    events.put({"no_such_column": 1})
    events.flush()
    step.wait()  # the parent may lock the database
    step.wait()  # it has done so
    while True:
        events.put_many([{"event": "click"}] * 10)
        time.sleep(0.02)


def watch() -> str:
    """What `forebay top` prints during the outage, with its colours, and without the temporary folder."""
    step = multiprocessing.Barrier(WORKERS + 1, timeout=60)
    with tempfile.TemporaryDirectory() as folder:
        with closing(sqlite3.connect(Path(folder, "app.db"))) as database:
            database.execute("CREATE TABLE events (event TEXT)")
        workers = [multiprocessing.Process(target=work, args=(folder, step)) for _ in range(WORKERS)]
        for worker in workers:
            worker.start()
        database = sqlite3.connect(Path(folder, "app.db"))
        try:
            step.wait()
            database.execute("BEGIN EXCLUSIVE")
            step.wait()
            time.sleep(OUTAGE_SECONDS)
            terminal = {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "COLUMNS": "500"}
            command = [sys.executable, "-m", "forebay", "top", "spool", "--once"]
            printed = subprocess.check_output(command, cwd=folder, env=os.environ | terminal, text=True)
            return printed.replace(os.path.realpath(folder) + "/", "")
        finally:
            database.close()
            for worker in workers:
                worker.kill()
                worker.join()


def draw(printed: str) -> str:
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(printed.rstrip()))
    # Rich's template fetches a font from another host.
    template = re.sub(r"@font-face \{\{.*?\}\}\s*", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    return console.export_svg(title="forebay top spool", code_format=template, unique_id="top")


def words(picture: str) -> list[str]:
    return re.findall(r"[A-Za-z]+", re.sub(r"<[^>]*>", " ", picture))


if __name__ == "__main__":
    picture = draw(watch())
    if not PICTURE.exists() or words(PICTURE.read_text("utf-8")) != words(picture):
        PICTURE.write_text(picture, "utf-8")
