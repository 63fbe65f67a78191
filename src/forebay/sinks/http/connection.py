"""One HTTP connection, direct or through the environment's proxy, whose every request has one deadline.

It drives urllib3's connection classes, and not its pools. A pool limits each read and write but not their
sum, drops a reply that interrupts a TLS upload, cannot say whether a failed request was ever sent, and logs
the URL's path. The deadline is kept by shortening the socket's timeout before each read and write, because
a timer would need a thread, and none can be started while the interpreter exits.
"""

from __future__ import annotations

import base64
import http.client
import io
import ipaddress
import ssl
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from forebay.errors import Broken
from forebay.sinks.connections import driver

LARGEST_REPLY = 64 * 2**20

_CHUNK = 2**16
_EARLY_REPLY_WAIT = 0.1


class Reply(NamedTuple):
    status: int
    retry_after: str | None
    body: bytes
    whole: bool
    """False if the body was cut short, or is longer than `LARGEST_REPLY`."""


class HTTPClient:
    """Owns one socket, which it reopens as needed. It serves one thread at a time.

    Args:
        url: As urllib3 parses it, without a login.
    """

    def __init__(self, url: Any, tls: ssl.SSLContext | None) -> None:
        self._url = url
        self._tls = tls
        self._deadline = 0.0
        self._http: Any = None
        self._proxy = _proxy_for(url)
        self._proxy_headers = {}
        if self._proxy and self._proxy.auth:
            self._proxy_headers["Proxy-Authorization"] = basic_login(self._proxy.auth)

    def prepare(self, timeout: float) -> None:
        """Start the deadline for one request, and connect if need be. A failure here has sent nothing."""
        self._deadline = time.monotonic() + timeout
        if self._http is not None and self._http.is_connected:
            return
        self.close()
        # TCP and then TLS may each take half the timeout. That leaves time for a host's second address.
        self._http = self._new_connection(timeout / 2)
        self._http.response_class = self._new_response
        self._http.connect()
        if time.monotonic() >= self._deadline:
            # Only DNS can take this long, as when the first name server is down. A lookup cannot be cut
            # short, and failing now would fail every retry in the same way.
            self._deadline = time.monotonic() + timeout

    def post(self, target: str, body: bytes, headers: Mapping[str, str]) -> Reply:
        """Send one request, after `prepare`, and read the reply. Raises what the driver raises."""
        headers = {**headers, "Content-Length": str(len(body))}
        if self._proxy and self._url.scheme == "http":
            target = f"http://{self._url.netloc}{target}"
            headers = self._proxy_headers | headers
        try:
            self._http.request("POST", target, self._chunks(body), headers)
        except OSError:
            # A server may refuse a request without reading all of it, as it does with a 413.
            self._deadline = max(self._deadline, time.monotonic() + _EARLY_REPLY_WAIT)
            with suppress(*driver_errors()):
                if (reply := self._read_reply()).status >= 300:
                    self.close()
                    return reply
            raise
        return self._read_reply()

    def close(self) -> None:
        if self._http is not None:
            self._http.close()
            self._http = None

    def _new_connection(self, timeout: float) -> Any:
        classes = driver("urllib3.connection", "http")
        peer = self._proxy or self._url
        if self._url.scheme == "http":
            kind = classes.HTTPSConnection if peer.scheme == "https" else classes.HTTPConnection
            return kind(*_address(peer), timeout=timeout)
        if not self._proxy:
            return classes.HTTPSConnection(*_address(peer), timeout=timeout, ssl_context=self._tls)
        tunnel = classes.HTTPSConnection(
            *_address(peer),
            timeout=timeout,
            ssl_context=self._tls,
            proxy=peer,
            proxy_config=classes.ProxyConfig(None, False, None, None),  # the system's trust, for the proxy
        )
        tunnel.set_tunnel(*_address(self._url), headers=self._proxy_headers, scheme=peer.scheme)
        return tunnel

    def _new_response(self, sock: Any, *args: Any, **kwargs: Any) -> http.client.HTTPResponse:
        reader: Any = _DeadlineReader(sock, self._deadline)
        return _FinalResponse(reader, *args, **kwargs)

    def _chunks(self, body: bytes) -> Iterator[bytes]:
        for start in range(0, len(body), _CHUNK):
            self._http.sock.settimeout(_time_left(self._deadline))
            yield body[start : start + _CHUNK]

    def _read_reply(self) -> Reply:
        urllib3, errors = driver("urllib3", "http"), driver("urllib3.exceptions", "http")
        # urllib3's own `getresponse` logs the URL if a header is malformed.
        raw = http.client.HTTPConnection.getresponse(self._http)
        body, whole = bytearray(), False
        with urllib3.HTTPResponse(raw, raw.getheaders(), raw.status, preload_content=False) as response:
            try:
                while len(body) <= LARGEST_REPLY and (chunk := response.read1(_CHUNK)):
                    body += chunk
                whole = len(body) <= LARGEST_REPLY
            except errors.HTTPError as error:
                if isinstance(error, errors.ReadTimeoutError) and response.status < 300:
                    raise TimeoutError("timed out") from None
        if not whole:
            self.close()
        return Reply(response.status, response.headers.get("Retry-After"), bytes(body), whole)


class _FinalResponse(http.client.HTTPResponse):
    """Passes over interim replies, such as 102 Processing. Its base class does so only for 100 Continue."""

    def begin(self) -> None:
        super().begin()
        while self.status < 200:
            self.headers = None  # type: ignore[assignment]  # or `begin` would read nothing more
            super().begin()


class _DeadlineReader(io.RawIOBase):
    """The reading side of a socket, as `http.client` takes it. No read lasts past the deadline."""

    def __init__(self, sock: Any, deadline: float) -> None:
        self._sock = sock
        self._deadline = deadline
        self._file = sock.makefile("rb", buffering=0)  # keeps the socket open until the body has been read

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._sock.settimeout(_time_left(self._deadline))
        return int(self._file.readinto(buffer))

    def close(self) -> None:
        self._file.close()
        super().close()


def driver_errors() -> tuple[type[Exception], ...]:
    """What `HTTPClient` raises when the network, TLS or the server's HTTP is at fault."""
    wrong_host = driver("urllib3.util.ssl_match_hostname", "http").CertificateError
    return OSError, http.client.HTTPException, driver("urllib3.exceptions", "http").HTTPError, wrong_host


def basic_login(login: str) -> str:
    """The header value for a URL's percent-encoded `user:password`."""
    user, _, password = login.partition(":")
    return f"Basic {base64.b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left


def _address(url: Any) -> tuple[str, int]:
    return url.host.strip("[]"), url.port or (443 if url.scheme == "https" else 80)


def _proxy_for(url: Any) -> Any:
    """The parsed URL of the proxy that the environment gives for `url`, or None."""
    proxies = urllib.request.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or _is_exempt(url, proxies.get("no", "")):
        return None
    with suppress(ValueError):  # the parser's message would quote the proxy's password
        parsed = driver("urllib3.util", "http").parse_url(proxy if "://" in proxy else f"http://{proxy}")
        if parsed.scheme in ("http", "https") and parsed.host and parsed.request_uri == "/":
            return parsed
    raise Broken(
        f"{url.scheme.upper()}_PROXY is not the URL of an HTTP proxy; "
        "write http://user:password@host:port, or add the sink's host to NO_PROXY"
    )


def _is_exempt(url: Any, no_proxy: str) -> bool:
    """Whether NO_PROXY lists the host, by its name, its domain or a network such as 10.0.0.0/8."""
    host, port = _address(url)
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    by_name = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    return bool(by_name(f"{url.host}:{port}", {"no": no_proxy}))
