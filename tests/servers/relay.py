"""A loopback relay in front of a test's own server, which can lose the reply to a request, or be slow."""

import queue
import select
import socket
import threading
import time
from contextlib import suppress

POSTGRES_COMMIT = b"COMMIT\x00"
MYSQL_COMMIT = b"\x03COMMIT"


class Relay:
    """Forwards `port` to `server_port`. `dropped` counts the replies that it has lost."""

    host = "127.0.0.1"

    def __init__(self, server_port):
        self.server_port = server_port
        self.dropped = 0
        self.connections = 0
        self._silent = False
        self._marker, self._skip = None, 0
        self._lock = threading.Lock()
        self._listener = socket.create_server((self.host, 0))
        self.port = self._listener.getsockname()[1]
        self._stopped, self._stop = socket.socketpair()
        self._threads = []

    def __enter__(self):
        self._spawn(self._accept)
        return self

    def __exit__(self, *_):
        self._stop.close()
        for thread in self._threads:
            thread.join(10)
        self._listener.close()
        self._stopped.close()

    def drop_reply_to(self, marker, *, skip=0):
        """Once, after `skip` others: pass on a request that holds `marker`, and hang up on its reply.

        PostgreSQL's COMMIT may end a message that has several replies, so there it is the reply that
        confirms the commit that is lost.
        """
        with self._lock:
            self._marker, self._skip = marker, skip

    def go_silent(self):
        """From now on, keep connections open and pass nothing on."""
        self._silent = True

    def _spawn(self, work, *args):
        thread = threading.Thread(target=work, args=args, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _readable(self, *sockets):
        ready = select.select([self._stopped, *sockets], [], [])[0]
        return None if self._stopped in ready else ready[0]

    def _accept(self):
        while self._readable(self._listener):
            self.connections += 1
            self._spawn(self._forward, self._listener.accept()[0])

    def _forward(self, client):
        with client, suppress(OSError), socket.create_connection((self.host, self.server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            doomed = False
            while (source := self._readable(client, server)) and (data := source.recv(1 << 16)):
                if self._silent:
                    continue
                if source is client:
                    doomed = doomed or (self._marker != POSTGRES_COMMIT and self._matches(data))
                    server.sendall(data)
                elif doomed or (self._marker == POSTGRES_COMMIT and self._matches(data)):
                    self.dropped += 1
                    return
                else:
                    client.sendall(data)

    def _matches(self, data):
        with self._lock:
            if self._marker is None or self._marker not in data:
                return False
            self._skip -= 1
            if self._skip < 0:
                self._marker = None
            return self._marker is None


class SlowRelay(Relay):
    """Delivers each reply `round_trip` seconds late. Like a long wire, it does not limit the bandwidth."""

    def __init__(self, server_port, round_trip):
        super().__init__(server_port)
        self.round_trip = round_trip

    def _forward(self, client):
        replies = queue.SimpleQueue()
        with client, suppress(OSError), socket.create_connection((self.host, self.server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._spawn(self._deliver, replies, client)
            while (source := self._readable(client, server)) and (data := source.recv(1 << 20)):
                if source is client:
                    server.sendall(data)
                else:
                    replies.put((time.monotonic() + self.round_trip, data))
        replies.put(None)

    def _deliver(self, replies, client):
        with suppress(OSError):
            for due, data in iter(replies.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                client.sendall(data)
