"""An HTTP endpoint that records what it is sent and answers as told, on threads of the test's own process."""

import gzip
import json
import socket
import ssl
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests import needs


def self_signed(folder, name="IP:127.0.0.1"):
    """A server's TLS context with a new certificate for `name`, and the path of that certificate."""
    pem = folder / "server.pem"
    request = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName={name} -keyout -"
    pem.write_bytes(subprocess.run([needs.program("openssl"), *request.split()], capture_output=True).stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    return context, pem


@dataclass
class Request:
    method: str
    path: str
    headers: object
    body: bytes

    @property
    def rows(self):
        text = gzip.decompress(self.body) if self.headers["Content-Encoding"] == "gzip" else self.body
        return json.loads(text) if text.startswith(b"[") else [json.loads(line) for line in text.splitlines()]


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    lost: bool = False
    """Act on the request, and hang up without answering."""
    trickle: str = ""
    """Send the "head" or the "body" a byte at a time, until the client hangs up."""
    interim: tuple = ()
    """Statuses to send first, such as 102."""


class HTTPServer:
    """A context manager. It gives the queued `replies` first, and then those of `answer(request)`.

    `rows` are those of the requests that it took, once for each `Idempotency-Key`.
    """

    host = "127.0.0.1"

    def __init__(self, *, tls=None):
        self.port = needs.free_port()
        self.url = f"{'https' if tls else 'http'}://{self.host}:{self.port}/events"
        self.requests = []
        self.replies = deque()
        self.answer = lambda request: Reply()
        self.largest_body = None
        """A longer body is refused with 413 before it has been read."""
        self._tls = tls
        self._taken = {}
        self._connections = []

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def rows(self):
        return [row for request in list(self._taken.values()) for row in request.rows]

    def start(self):
        self._server = ThreadingHTTPServer((self.host, self.port), _Handler)
        self._server.owner = self
        self._server.handle_error = lambda *_: None
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        while self._connections:
            with suppress(OSError):
                self._connections.pop().shutdown(socket.SHUT_RDWR)

    def restart(self):
        self.stop()
        self.start()

    def _reply_to(self, request):
        self.requests.append(request)
        reply = self.replies.popleft() if self.replies else self.answer(request)
        if reply.status < 300:
            self._taken.setdefault(request.headers["Idempotency-Key"], request)
        return reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.owner._connections.append(self.connection)

    def do_POST(self):
        owner, length = self.server.owner, int(self.headers.get("Content-Length", 0))
        if length > (owner.largest_body or length):
            reply = Reply(413, {"Connection": "close"})
        else:
            reply = owner._reply_to(Request(self.command, self.path, self.headers, self.rfile.read(length)))
        if reply.lost:
            self.close_connection = True
            return
        for status in reply.interim:
            self.wfile.write(f"HTTP/1.1 {status} Wait\r\nLink: </a>\r\n\r\n".encode())
        if reply.trickle:
            self._trickle(reply)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)

    def _trickle(self, reply):
        rest = "Content-Length: 1000000\r\n\r\n" if reply.trickle == "body" else "X-Slow: "
        self.wfile.write(f"HTTP/1.1 {reply.status} Slow\r\n{rest}".encode())
        while True:
            self.wfile.write(b" ")
            time.sleep(0.02)

    do_GET = do_POST

    def log_message(self, *_):
        pass
