"""Runs `forebay pipe` in the current folder, and looks at what it wrote."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

from click.testing import CliRunner

from forebay.cli import main

DB = ("sqlite:///events.db", "--table", "events")


def pipe(*arguments):
    return CliRunner().invoke(main, ["pipe", *map(str, arguments)], catch_exceptions=False)


@contextmanager
def piping(*arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE):
    command = [sys.executable, "-m", "forebay", "pipe", *map(str, arguments)]
    with subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def send(process, text):
    process.stdin.write(text)
    process.stdin.flush()


def finish(process, signal=None):
    """Its exit status, the figures of --json, and stderr. Its stdin stays open."""
    if signal:
        process.send_signal(signal)
    status = process.wait(60)
    return status, json.loads(process.stdout.read() or "null"), process.stderr.read()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def lines(ids):
    return "".join(f'{{"id": {id}}}\n' for id in ids)


def write(text, name="in.jsonl"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def append(text, name="in.jsonl"):
    with open(name, "a") as file:
        file.write(text)


def query(sql):
    with closing(sqlite3.connect("events.db", timeout=30, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


def ids():
    if not Path("events.db").exists() or not query("SELECT 1 FROM sqlite_master WHERE name = 'events'"):
        return []
    return [id for (id,) in query("SELECT id FROM events ORDER BY rowid")]


def rows(table="events"):
    with closing(sqlite3.connect("events.db")) as connection:
        connection.row_factory = sqlite3.Row
        return list(map(dict, connection.execute(f"SELECT * FROM {table} ORDER BY rowid")))


def load(*arguments, status=0):
    """Pipe into the table with a dir, and give stderr."""
    result = pipe(*arguments, *DB, "--dir", "state")
    assert result.exit_code == status, result.stderr
    return result.stderr


def function(body):
    """A DEST whose code is `body`, with `rows` for the batch and `note()` to record it for `noted()`."""
    name = f"sink_{time.monotonic_ns()}"  # a test's own process keeps what it has imported
    preamble = """import json, os, time, forebay
def note(rows):
    with open("noted.jsonl", "a") as file:
        file.write(json.dumps([row["id"] for row in rows]) + "\\n")
def save(rows):
"""
    write(preamble + "".join(f"    {line}\n" for line in body.splitlines()), f"{name}.py")
    return f"{name}:save"


def noted():
    """The ids in each batch."""
    path = Path("noted.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
