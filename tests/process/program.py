"""Runs a short program in a process of its own, and reads back what its sink wrote."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import pytest

from forebay import DeadLetters
from tests import needs
from tests.servers.process import wait_until

HELPERS = '''
import os, threading, time

NEVER = 3600
"""As `max_wait`, it leaves the writing to whatever the test is about."""

def note(name, *values):
    lines = "".join(f"{os.getpid()} {value}\\n" for value in values)
    descriptor = os.open(name + ".notes", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, lines.encode())
    os.close(descriptor)

def record(batch):
    note("written", *batch)

def down(batch):
    raise ConnectionRefusedError("down")

def confused(batch):
    raise RuntimeError("an error that forebay does not recognise")

def hang(batch):
    note("hung", "now")
    threading.Event().wait(NEVER)

def ready():
    note("ready", "now")

def idle():
    ready()
    while True:
        time.sleep(0.05)

def wait_for(condition):
    while not condition():
        time.sleep(0.005)

def give_up_sooner():
    from forebay.model.deadlines import DEADLINES
    DEADLINES.failing_sink = DEADLINES.sigterm_writing = 0.05

class Closing:
    def __call__(self, batch):
        record(batch)

    def close(self):
        note("written", "closed")
'''
PRELUDE = """\
import atexit, os, signal, sys, threading, time
from helpers import *
from forebay import AsyncBatcher, Batcher, Closed, Full
"""


def default_signals():
    """A test run in the background of a shell, or under nohup, would pass on ignored signals."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def as_process_1():
    """What to put before a command so that it runs as a container's first process would."""
    wrapper = [needs.program("unshare"), "--user", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no new process namespace")
    return wrapper


class Program:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.process = None
        (self.folder / "helpers.py").write_text(HELPERS)

    def start(self, source, *args, prelude=PRELUDE, wrapper=()):
        (self.folder / "main.py").write_text(prelude + dedent(source))
        with open(self.folder / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                [*wrapper, sys.executable, "-W", "ignore::DeprecationWarning", "main.py", *map(str, args)],
                cwd=self.folder,
                env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""},  # compiling would take most of the time
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=default_signals,
            )

    def run(self, source, *args, status=0, **options):
        self.start(source, *args, **options)
        self.wait(status)

    def wait(self, status=0, seconds=40):
        assert self.process.wait(seconds) == status, self.stderr

    def signal_when(self, name, number=signal.SIGTERM):
        self.wait_for(name)
        self.process.send_signal(number)

    def wait_for(self, name):
        wait_until(lambda: self.notes(name) or self.process.poll() is not None, f"the note {name!r}", 25)
        assert self.notes(name), self.stderr

    def kill(self):
        """End it and all that it started."""
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def notes_by_pid(self, name):
        path = self.folder / f"{name}.notes"
        lines = path.read_text().splitlines() if path.exists() else []
        pairs = (line.partition(" ")[::2] for line in lines)
        return [(int(pid), int(value) if value.isdigit() else value) for pid, value in pairs]

    def notes(self, name):
        return [value for _, value in self.notes_by_pid(name)]

    @property
    def written(self):
        return self.notes("written")

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def saved(self, name):
        """The items that the batcher `name` saved as it shut down."""
        letters = list(DeadLetters(Path(os.environ["FOREBAY_HOME"], name)))
        assert {letter.cause for letter in letters} <= {"shutdown"}
        return [letter.item for letter in letters]
