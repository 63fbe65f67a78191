"""`forebay pipe` beside `sqlite-utils insert --nl`, as whole commands."""

import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.harness import Comparison, Figures, Run, Target

LINES = 1_000_000

FOREBAY = ["forebay", "pipe", "{file}", "sqlite:///events.db", "--table", "events"]
SQLITE_UTILS = ["sqlite_utils", "insert", "events.db", "events", "{file}", "--nl"]
COMMANDS = {
    "forebay pipe": FOREBAY,
    "forebay pipe --dir": [*FOREBAY, "--dir", "state"],
    "forebay pipe --batch-size 5000": [*FOREBAY, "--batch-size", "5000"],
    "sqlite-utils insert --nl": SQLITE_UTILS,
    "sqlite-utils insert --nl --batch-size 500": [*SQLITE_UTILS, "--batch-size", "500"],
}

# A child's peak memory starts at its parent's, so a small process stands between it and this large one.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def event(number):
    return {
        "id": number,
        "time": 1_772_442_847.25 + number / 1000,
        "user": f"user-{number % 5000}",
        "event": ("view", "search", "cart", "purchase")[number % 4],
        "signed_in": number % 3 == 0,
        "context": {"page": f"/products/{number % 300}", "position": number % 20},
    }


def write_events(file, lines, row=event):
    with open(file, "w") as out:
        out.writelines(json.dumps(row(number)) + "\n" for number in range(lines))
    return file


def execute(command, file):
    """Seconds taken, rows in the table, and the most memory held, in MB."""
    arguments = [sys.executable, "-m", *(word.format(file=file) for word in command)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, "-c", LAUNCHER, *arguments], cwd=folder, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stderr.decode()}")
        seconds, peak = map(float, done.stdout.split())
        with closing(sqlite3.connect(Path(folder, "events.db"))) as connection:
            (rows,) = connection.execute("SELECT count(*) FROM events").fetchone()
    return seconds, rows, peak / (2**20 if sys.platform == "darwin" else 2**10)


def timed(command, file):
    seconds, rows, _ = execute(command, file)
    return Run(seconds, LINES, rows)


def comparisons():
    with tempfile.TemporaryDirectory() as folder:
        large = write_events(Path(folder, "large.jsonl"), LINES)
        yield Comparison(
            f"{LINES:,} JSON lines into SQLite",
            {name: partial(timed, command, large) for name, command in COMMANDS.items()},
            [Target("forebay pipe", [name for name in COMMANDS if name.startswith("sqlite-utils")], 3)],
        )
        files = {
            f"{LINES // 10:,} lines": write_events(Path(folder, "small.jsonl"), LINES // 10),
            f"{LINES:,} lines": large,
            "300 lines of 1 MB": write_events(Path(folder, "wide.jsonl"), 300, lambda _: {"a": "x" * 10**6}),
        }
        yield Figures(
            "Peak memory of forebay pipe, in MB",
            lambda: {label: execute(FOREBAY, file)[2] for label, file in files.items()},
        )
