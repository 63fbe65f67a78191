"""Runs an application under a real server, and compares what it acknowledged with the rows in SQLite."""

import http.client
import math
import os
import signal
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from tests import needs
from tests.process.program import default_signals
from tests.servers.process import wait_until

APPS = Path(__file__).parent / "apps"


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.port = needs.free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.process = None
        self.acknowledged = []
        """Each id, with the process that accepted it."""
        self._answers = []
        self._sql("CREATE TABLE events (id, pid)")

    def start(self, *command, **settings):
        """`settings` reach the application as environment variables."""
        env = os.environ | {"PYTHONPATH": str(APPS), "PYTHONDONTWRITEBYTECODE": ""} | settings
        self._answers.clear()
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=default_signals,
            )

    def serve(self, *command, **settings):
        self.start(*command, **settings)
        self.wait_until(lambda: self.get("/"), "the server to answer")

    def wait_until(self, condition, what):
        def met_or_exited():
            assert self.process.poll() is None, self.log
            return condition()

        return wait_until(met_or_exited, what)

    def wait_for_workers(self, count, ready, max_requests=math.inf):
        """Until each has logged `ready`, and so has the successor of each that is due to retire.

        A worker that is still starting misses the signal to stop. uWSGI then waits for it for ever.
        """
        retired = sum(served >= max_requests for served in Counter(self._answers).values())
        self.wait_until(lambda: self.log.count(ready) == count + retired, "the workers")

    def get(self, path):
        """The body of a good answer, or None."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", path)
            answer = connection.getresponse()
            if answer.status == 200:
                self._answers.append(body := answer.read())
                return body
        return None

    def send(self, numbers):
        """Several at once, so that every worker gets some."""

        def send_one(number):
            if (pid := self.get(f"/{number}")) is not None:
                self.acknowledged.append((number, int(pid)))

        with ThreadPoolExecutor(4) as clients:
            list(clients.map(send_one, numbers))

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def wait(self):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(60)
        raise TimeoutError(f"the server did not stop:\n{self.log}")

    def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def rows(self):
        return sorted(self._sql("SELECT id, pid FROM events"))

    def assert_none_lost_or_doubled(self, count, *others):
        assert len(self.acknowledged) == count, self.log
        assert self.rows() == sorted([*self.acknowledged, *others]), self.log
        assert "Traceback" not in self.log

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def _sql(self, statement):
        with closing(sqlite3.connect(self.folder / "app.db", timeout=30)) as db, db:
            return db.execute(statement).fetchall()


def module_command(name):
    needs.module(name)
    return sys.executable, "-m", name
