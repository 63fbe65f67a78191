"""Workers for tests: on a thread, or as a `forebay pipe` process."""

import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from forebay import Batcher, Retry
from forebay.sinks import SQLite
from forebay.sources import consume
from tests import needs
from tests.servers.process import wait_until


class Worker:
    """A context manager that consumes on a thread, and stops in good order."""

    def __init__(self, source, sink, *, reading=None, **options):
        self.letters = []
        defaults = {"retry": Retry(initial=0.01, max_delay=0.05), "dead_letters": self.letters.append}
        self.batcher = Batcher(sink, **{"max_wait": 0.01, "handle_sigterm": False} | defaults | options)
        self.stop = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self.outcome = self._pool.submit(consume, source, self.batcher, stop=self.stop, **reading or {})

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        self.stop.set()
        if failed:
            self.batcher.close(timeout=0)
        self.outcome.result(60)
        self.batcher.close()
        self._pool.shutdown()

    def stats(self):
        return self.batcher.stats()

    def wait_for(self, condition=lambda: True, **least):
        """Wait until `condition`, and until each named figure is at least so high."""

        def reached():
            if self.outcome.done():
                raise AssertionError(f"consume ended with {self.outcome.result()}")
            stats = self.stats()
            return all(getattr(stats, name) >= value for name, value in least.items()) and condition()

        wait_until(reached, f"the worker to reach {least or 'a condition'}", 40)

    def abandon(self):
        """Close the batcher with whatever it holds."""
        self.batcher.close(timeout=0)
        self.outcome.result(60)


def outlast(lease):
    """Let a lease run out, were nobody extending it. Only the broker's own clock can say so."""
    time.sleep(lease + 1.2)


class Table:
    """A SQLite table with no key, so that only the ledger can keep a row from being written twice."""

    def __init__(self, path):
        self.path = path

    def sink(self):
        return SQLite(self.path, "events", create=True)

    def sql(self, query):
        with closing(sqlite3.connect(self.path)) as connection:
            return connection.execute(query).fetchall()

    def numbers(self):
        return sorted(n for (n,) in self.sql("SELECT n FROM events"))

    def fill(self, source, count):
        """Consume until `count` messages have been settled."""
        with Worker(source, self.sink()) as worker:
            worker.wait_for(written=count)
        assert not worker.letters


@contextmanager
def piping(*arguments, log):
    with open(log, "ab") as errors:
        command = [sys.executable, "-m", "forebay", "pipe", *map(str, arguments)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors)
    with process:
        try:
            yield process
        finally:
            process.kill()


def handles_sigterm(process):
    """Until then it is still starting, and the signal would kill it."""
    if not Path("/proc/self").exists():
        needs.missing("/proc")
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def finish(process):
    """Ask a `pipe` to stop. Gives its exit status and what it printed."""
    process.send_signal(signal.SIGTERM)
    printed, _ = process.communicate(timeout=60)
    return process.returncode, printed
