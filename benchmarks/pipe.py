"""`forebay pipe` beside the fastest plain loaders, `psql` and `sqlite-utils`, as whole commands."""

import csv
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.harness import Comparison, Figures, Run, Target
from tests import needs
from tests.servers.postgres import PostgresServer

LINES = 1_000_000

FOREBAY = ["-m", "forebay", "pipe", "{file}", "sqlite:///events.db", "--table", "events"]
SQLITE_UTILS = ["-m", "sqlite_utils", "insert", "events.db", "events", "{file}", "--nl"]

# The plain loaders are as durable as forebay: a write-ahead log, synced at each commit.
ORJSON = """
import itertools, operator, sqlite3, sys, orjson
db = sqlite3.connect("events.db")
db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
db.execute("CREATE TABLE events (id, user, event, value, time)")
values = operator.itemgetter("id", "user", "event", "value", "time")
with open(sys.argv[1], "rb") as file:
    while lines := list(itertools.islice(file, int(sys.argv[2]))):
        with db:
            db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", map(values, map(orjson.loads, lines)))
"""
ARROW = """
import sys, pyarrow.json, adbc_driver_sqlite.dbapi
with adbc_driver_sqlite.dbapi.connect("events.db", autocommit=True) as db, db.cursor() as cursor:
    cursor.execute("PRAGMA journal_mode = WAL")
    cursor.execute("PRAGMA synchronous = FULL")
    mode = "create"
    for batch in pyarrow.json.read_json(sys.argv[1]).combine_chunks().to_batches(int(sys.argv[2])):
        cursor.adbc_ingest("events", batch, mode=mode)
        mode = "append"
"""
# Columns with types, so that SQLite stores numbers as forebay does.
CSV_READER = """
import csv, itertools, sqlite3, sys
db = sqlite3.connect("events.db")
db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
db.execute("CREATE TABLE events (id INTEGER, user TEXT, event TEXT, value REAL, time REAL)")
with open(sys.argv[1], newline="") as file:
    next(reader := csv.reader(file))
    while rows := list(itertools.islice(reader, 5000)):
        with db:
            db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?)", rows)
"""
POSTGRES_COLUMNS = 'id BIGINT, "user" TEXT, event TEXT, value FLOAT8, time FLOAT8'


def plain_loaders(rows):
    return {
        f"pyarrow and ADBC, {rows:,} a commit": ["-c", ARROW, "{file}", str(rows)],
        f"orjson and executemany, {rows:,} a commit": ["-c", ORJSON, "{file}", str(rows)],
    }


# A child's peak memory starts at its parent's, so a small process stands between it and this large one.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def flat_event(number):
    return {
        "id": number,
        "user": f"user-{number % 5000}",
        "event": ("view", "search", "cart", "purchase")[number % 4],
        "value": number % 10_000 / 100,
        "time": 1_772_442_847.25 + number / 1000,
    }


def nested_event(number):
    context = {"page": f"/products/{number % 300}", "position": number % 20}
    return {**flat_event(number), "signed_in": number % 3 == 0, "context": context}


def write_events(file, lines, row=flat_event):
    with open(file, "w") as out:
        out.writelines(json.dumps(row(number)) + "\n" for number in range(lines))
    return file


def write_csv(file):
    with open(file, "w", newline="") as out:
        writer = csv.DictWriter(out, flat_event(0))
        writer.writeheader()
        writer.writerows(map(flat_event, range(LINES)))
    return file


def execute(command, file):
    """Seconds taken, rows in the table, and the most memory held, in MB."""
    arguments = [sys.executable, *(word.replace("{file}", str(file)) for word in command)]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, "-c", LAUNCHER, *arguments], cwd=folder, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{command[1][:20]} failed:\n{done.stderr.decode()}")
        seconds, peak = map(float, done.stdout.split())
        with closing(sqlite3.connect(Path(folder, "events.db"))) as connection:
            (rows,) = connection.execute("SELECT count(*) FROM events").fetchone()
    return seconds, rows, peak / (2**20 if sys.platform == "darwin" else 2**10)


def timed(command, file):
    seconds, rows, _ = execute(command, file)
    return Run(seconds, LINES, rows)


def into_postgres(server, command):
    server.sql(f"DROP TABLE IF EXISTS events; CREATE TABLE events ({POSTGRES_COLUMNS})")
    server.sql("CHECKPOINT")
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return Run(time.perf_counter() - began, LINES, server.sql("SELECT count(*) FROM events")[0][0])


def compared(title, commands, file, targets):
    return Comparison(
        f"{LINES:,} {title}",
        {name: partial(timed, command, file) for name, command in commands.items()},
        [Target("forebay pipe", [peer], ratio) for peer, ratio in targets.items()],
    )


def csv_comparisons(file):
    reader, psql = "csv.reader and executemany, 5,000 a commit", "psql's \\copy"
    commands = {"forebay pipe": FOREBAY, reader: ["-c", CSV_READER, "{file}"]}
    yield compared("rows of CSV into a new SQLite table", commands, file, {reader: 0.5})
    with PostgresServer(fsync=True) as server:
        commands = {
            "forebay pipe": [sys.executable, "-m", "forebay", "pipe", file, server.url, "--table", "events"],
            psql: [needs.program("psql"), "-X", server.url, "-c", f"\\copy events FROM '{file}' CSV HEADER"],
        }
        yield Comparison(
            f"{LINES:,} rows of CSV into a declared PostgreSQL table",
            {name: partial(into_postgres, server, command) for name, command in commands.items()},
            [Target("forebay pipe", [psql], 0.3)],
        )


def comparisons():
    with tempfile.TemporaryDirectory() as folder:
        yield from csv_comparisons(write_csv(Path(folder, "large.csv")))
        large = write_events(Path(folder, "large.jsonl"), LINES)
        plain = plain_loaders(5000)
        arrow, orjson = plain
        yield compared(
            "JSON lines into SQLite, beside plain loaders",
            {"forebay pipe": FOREBAY, "forebay pipe --dir": [*FOREBAY, "--dir", "state"], **plain},
            large,
            {arrow: 0.5, orjson: 0.8},
        )
        tools = {"sqlite-utils insert --nl": [*SQLITE_UTILS, "--batch-size", "5000"]}
        nested = write_events(Path(folder, "nested.jsonl"), LINES, nested_event)
        yield compared(
            "nested JSON lines into SQLite",
            {"forebay pipe": FOREBAY, **tools},
            nested,
            dict.fromkeys(tools, 3),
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
