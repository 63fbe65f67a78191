"""What the applications share. None has a hook for forebay, and no batch leaves before shutdown."""

import os
import signal
import sqlite3
import time
from contextlib import closing

from forebay import Batcher
from forebay.sinks import SQLite

OPTIONS = {
    "name": "events",
    "max_wait": 3600,
    "dir": os.environ.get("DIR"),
}


def row(number):
    return {"id": number, "pid": os.getpid()}


def insert(rows):
    """With no ledger and no key, it shows any item that is sent twice."""
    with closing(sqlite3.connect("app.db", timeout=30)) as db, db:
        db.executemany("INSERT INTO events VALUES (:id, :pid)", rows)


def insert_after_signals(rows):
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        os.kill(os.getpid(), number)
    time.sleep(0.1)
    insert(rows)


def down_in_master(rows):
    import uwsgi

    if uwsgi.worker_id() == 0:
        if os.environ.get("HANG"):
            time.sleep(3600)
        raise ConnectionRefusedError
    insert(rows)


def fail_once(rows):
    if rows.attempt == 1:
        raise ConnectionRefusedError


class Connected:
    """Its connection works only on the thread that opened it."""

    def open(self):
        self.db = sqlite3.connect("app.db", timeout=30)

    def __call__(self, rows):
        with self.db:
            self.db.executemany("INSERT INTO events VALUES (:id, :pid)", rows)


def plain_sink():
    if os.environ.get("SINK") == "chained":
        return Batcher(insert, max_wait=3600).put_many
    sinks = {"built-in": SQLite("app.db", "events"), "function": insert, "signalled": insert_after_signals}
    sinks |= {"connected": Connected(), "down in master": down_in_master, "flaky": fail_once}
    sinks["hung"] = lambda rows: time.sleep(3600)
    return sinks[os.environ.get("SINK", "function")]


def put_at_import(events):
    """One that is written, so that a connection is open, and enough more to open the lock-free path."""
    if os.environ.get("PUT_AT_IMPORT"):
        events.write(row(-1))
        events.put_many(row(number) for number in range(-40, -1))
