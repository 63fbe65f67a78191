"""The base of every server that a test starts: on loopback, on a free port, in a temporary folder."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests import needs


def wait_until(condition, what="the condition", seconds=60):
    """Poll until `condition()` is true, and give its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


class Server:
    """A context manager. Within it the server can be stopped and started, keeping its port and data.

    A subclass gives `command`, and perhaps `prepare`, `ready`, `user` and `stop_signal`.
    """

    host = "127.0.0.1"
    user = None
    """Whom to run as when the tests run as root, for servers that refuse to."""
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port = needs.free_port()
        self.folder = None
        self.process = None

    def command(self):
        raise NotImplementedError

    def prepare(self):
        """Fill `folder`, once, before the first start."""

    def ready(self):
        with suppress(OSError), socket.create_connection((self.host, self.port), timeout=1):
            return True
        return False

    def __enter__(self):
        # Not pytest's tmp_path: another user cannot reach that, and it is too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix=f"forebay-{type(self).__name__.lower()}-"))
        try:
            if account := self._account():
                os.chown(self.folder, account["user"], account["group"])
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *command):
        """Run a set-up program as the server's user."""
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, **self._account())
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")

    def start(self):
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(
                [str(word) for word in self.command()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                **self._account(),
            )
        wait_until(self._up, f"{type(self).__name__} to start")

    def stop(self):
        """Shut it down in good order."""
        self._end(self.stop_signal)

    def kill(self):
        self._end(signal.SIGKILL)

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def _up(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} exited with {self.process.returncode}:\n{self.log()}")
        return self.ready()

    def _end(self, signal_number):
        if self.process is not None:
            self.process.send_signal(signal_number)
            self.process.wait(60)
            self.process = None

    def _account(self):
        if self.user is None or os.geteuid() != 0:
            return {}
        try:
            entry = pwd.getpwnam(self.user)
        except KeyError:
            entry = pwd.getpwnam("nobody")
        return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}
