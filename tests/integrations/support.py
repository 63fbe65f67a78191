"""Real application servers, and reading what they export."""

import json
import os
import signal
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from tests import needs
from tests.servers.process import Server

ROOT = Path(__file__).parents[2]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Web(Server):
    """Runs `words`, in which {port} is filled in. Its temporary files stay in its folder."""

    def __init__(self, *words, **environment):
        super().__init__()
        self.words = words
        self.environment = environment

    def command(self):
        settings = {
            "TMPDIR": self.folder,
            "HOME": self.folder,
            "XDG_RUNTIME_DIR": self.folder,
            **self.environment,
        }
        words = [str(word).replace("{port}", str(self.port)) for word in self.words]
        # In a session of its own, so that its workers can be killed with it.
        session = "import os, sys; os.setsid(); os.execvp('env', ['env', *sys.argv[1:]])"
        return [
            sys.executable,
            "-Sc",
            session,
            *(f"{name}={value}" for name, value in settings.items()),
            *words,
        ]

    def kill(self):
        if self.process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        super().kill()

    def request(self, path, body=None):
        """The status, headers and text of the answer. With a `body` it is a POST."""
        data = None if body is None else json.dumps(body).encode()
        url = f"http://{self.host}:{self.port}{path}"
        try:
            response = _direct.open(
                urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=30
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()

    def get(self, path):
        status, _, text = self.request(path)
        assert status == 200, text + self.log()
        return text


def gunicorn(app, *options, **environment):
    return Web(
        needs.program("gunicorn"),
        "--bind",
        "127.0.0.1:{port}",
        "--no-control-socket",
        *options,
        app,
        **environment,
    )


def uvicorn(app, *options, **environment):
    return Web(needs.program("uvicorn"), "--port", "{port}", "--no-access-log", *options, app, **environment)


def parse(text):
    """Each sample of forebay's in an exposition, keyed as in `dead_total` or `health ok`, less its source."""
    found = {}
    for family in needs.module("prometheus_client.parser").text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("forebay_"):
                details = [v for k, v in sample.labels.items() if k not in ("batcher", "channel", "executor")]
                key = " ".join([sample.name.removeprefix("forebay_"), *details])
                assert key not in found, key
                found[key] = sample.value
    return found
