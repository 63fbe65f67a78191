"""An HTTP proxy that leads to one test server, whatever host it is asked for."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from http.client import parse_headers


class Proxy:
    """A context manager. `asked` holds the first line and the proxy login of each connection."""

    def __init__(self, server, *, tls=None):
        self.asked = []
        self.refusal = None
        """A status with which to turn every connection down."""
        self._listener = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler)
        self._listener.daemon_threads = True
        self._listener.handle_error = lambda *_: None
        self._listener.proxy, self._listener.upstream = self, (server.host, server.port)
        if tls:
            self._listener.socket = tls.wrap_socket(self._listener.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self._listener.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        proxy, line, headers = self.server.proxy, self.rfile.readline(), parse_headers(self.rfile)
        proxy.asked.append((line.decode().rpartition(" ")[0], headers["Proxy-Authorization"]))
        if proxy.refusal:
            self.wfile.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % proxy.refusal)
            return
        with socket.create_connection(self.server.upstream) as upstream:
            if line.startswith(b"CONNECT"):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(line + headers.as_bytes())
            self._relay(upstream)

    def _relay(self, upstream):
        # On one thread, because a TLS socket cannot be read and written from two.
        peers = {self.connection: upstream, upstream: self.connection}
        with suppress(OSError):
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    peers[source].sendall(data)
