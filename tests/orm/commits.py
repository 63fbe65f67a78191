"""Interfering with the commit of a batch, by a relay or a kill, whichever library sends it."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from random import Random

from tests.servers.relay import Relay

_RECORDS = (b"SET ranges", b"UPDATE ranges")


class CommitRelay(Relay):
    """Knows a batch's COMMIT by the write to the ledger that comes before it. `dropped` counts its faults.

    Attributes:
        lose_every: Hang up on the reply to every so many of those commits.
        swallows: Hang up on the next such commit without passing it on, and leave the server's side open.
    """

    lose_every = 0
    swallows = False
    _commits = 0

    def _forward(self, client):
        with client, suppress(OSError), socket.create_connection((self.host, self.server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            recorded = doomed = False
            while (source := self._readable(client, server)) and (data := source.recv(1 << 20)):
                if source is server:
                    # PostgreSQL may ask for a COPY's rows before it confirms the commit.
                    if doomed and (b"COMMIT\0" in data or data[3:5] == b"\1\0"):
                        self.dropped += 1
                        return
                    client.sendall(data)
                    continue
                recorded = recorded or any(marker in data for marker in _RECORDS)
                if recorded and (b"\3COMMIT" in data or b"COMMIT\0" in data or b"COMMIT;\0" in data):
                    if self.swallows:
                        self.swallows, self.dropped = False, self.dropped + 1
                        client.close()
                        self._readable(server)
                        return
                    recorded, self._commits = False, self._commits + 1
                    doomed = self.lose_every > 0 and self._commits % self.lose_every == 0
                server.sendall(data)


@contextmanager
def losing_commit_replies(shop, every):
    """Have `shop` reach its server, if it has one, through a relay that must lose at least two replies."""
    if shop.url.startswith("sqlite"):
        yield
        return
    with CommitRelay(shop.db.server.port) as relay:
        relay.lose_every = every
        shop.use(shop.db.server.url_for(port=relay.port))
        yield
    assert relay.dropped >= 2


def run_and_kill(script, shop, folder, puts):
    """Kill runs of `script`, each once it has printed about `puts` dots, and give the dots of each.

    Its arguments are the library, the URL, `folder` and the run's number. FOREBAY_KILL_ROUNDS sets how many.
    """
    random, counts = Random(1), []
    for run in range(int(os.environ.get("FOREBAY_KILL_ROUNDS", "2"))):
        command = [sys.executable, "-c", script, shop.library, shop.url, folder, str(run)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            dots = process.stdout.read(puts + random.randrange(puts // 2))
            process.kill()
            counts.append(len(dots + process.stdout.read()))
        assert process.returncode == -signal.SIGKILL
    return counts
