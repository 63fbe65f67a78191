"""A relay that interferes with the commit of a batch, whichever library sends it."""

import socket
from contextlib import suppress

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
