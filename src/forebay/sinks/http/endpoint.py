"""A URL to post to: its login, headers and connections, and what a failure to reach it means."""

from __future__ import annotations

import gzip
import inspect
import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from http.client import responses
from typing import TypeAlias

from forebay.errors import Broken, SinkError, Unavailable
from forebay.model.url import URL, hide
from forebay.recognition import recognize
from forebay.recognition.http_status import failure_for
from forebay.redaction import full_text
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver
from forebay.sinks.http.connection import HTTPClient, Reply, basic_login, driver_errors

Headers: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str]]

_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_SET_PER_BATCH = {"idempotency-key", "content-length", "transfer-encoding"}
_PUBLIC_HEADERS = {"accept", "content-encoding", "content-type", "host", "user-agent"}
_PROXY_REFUSAL = re.compile(r"Tunnel connection failed: (40[357])")
_SHORTEST_TOKEN = 8
_LONGEST_REASON = 2000


class Endpoint:
    """Owns the connections to one URL, and keeps its secrets out of errors. It is safe from any thread.

    Args:
        name: What messages call it.
        authorization: That header's value, in place of the URL's login.
        headers: The user's, which overrule all of the sink's own.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        content_type: str,
        authorization: str = "",
        headers: Headers | None,
        gzip: bool,
        timeout: float,
        tls: ssl.SSLContext | None,
    ) -> None:
        parse_url = driver("urllib3.util", "http").parse_url
        parts = URL(url)
        parsed = None
        with suppress(ValueError):  # the parser's message would quote the URL
            parsed = parse_url(f"{parts.server}{parts.path}{parts.query and '?'}{parts.query}")
        if parsed is None or parsed.scheme not in ("http", "https") or not parsed.host:
            raise ValueError("the URL must begin with http:// or https://, a host and perhaps a port")
        if tls is not None and not isinstance(tls, ssl.SSLContext):
            raise ValueError("tls must be an ssl.SSLContext, such as ssl.create_default_context(cafile=...)")
        if inspect.iscoroutinefunction(headers):
            raise ValueError("headers is an async function; give a mapping or a plain function")
        self.name = name
        self.target: str = parsed.request_uri
        self._gzip = gzip
        self._timeout = messages.check_timeout(timeout)
        self._own_headers = {"Content-Type": content_type}
        if gzip:
            self._own_headers["Content-Encoding"] = "gzip"
        if authorization or parts.login.strip(":"):
            self._own_headers["Authorization"] = authorization or basic_login(parts.login)
        self._headers = (
            headers if callable(headers) else self._with_default_headers({} if headers is None else headers)
        )
        # A server may quote the request, and any long part of the path or query may be a token.
        words = re.split("[/?&=]", self.target)
        self._secrets = [*parts.secrets, *(word for word in words if len(word) >= _SHORTEST_TOKEN)]
        self._secrets += [part for part in (parts.path.rstrip("/"), parts.query) if part]
        self._connections = Connections(partial(HTTPClient, parsed, tls))

    def post(self, body: bytes, *, target: str = "", idempotency_key: str = "") -> Response:
        """Send one request, with no retry and no redirect. Any status is returned, not raised.

        Args:
            target: A path and query to use instead of the URL's.

        Raises:
            Unavailable, Broken: No reply came.
        """
        headers = self._headers_for_request()
        secrets = [*self._secrets, *_secrets_in_headers(headers)]
        if idempotency_key:
            headers["Idempotency-Key"] = f'"{idempotency_key}"'
        if self._gzip:
            body = gzip.compress(body, compresslevel=6, mtime=0)  # a resend must be the same bytes
        sent = False
        try:
            with self._connections.borrow() as connection:
                connection.prepare(self._timeout)
                sent = True
                return Response(connection.post(target or self.target, body, headers), self.name, secrets)
        except driver_errors() as error:
            failure = self._no_reply(error, sent)
            failure.maybe_written = sent
            failure.detail = hide(error.__cause__ or error, secrets)
        raise failure  # outside `except`, so that the driver's error is not chained

    def close(self) -> None:
        self._connections.close()

    def _headers_for_request(self) -> dict[str, str]:
        if not callable(self._headers):
            return dict(self._headers)
        # No row is at fault for what the function does, so whatever it raises must keep the batch.
        try:
            given = self._headers()
        except (Unavailable, Broken):
            raise
        except Exception as error:
            kind = Unavailable if isinstance(recognize(error), Unavailable) else Broken
            message = f"the headers function of {self.name} raised {type(error).__name__}"
            raise kind(message, detail=hide(full_text(error), self._secrets)) from None
        try:
            return self._with_default_headers(given)
        except ValueError as error:
            raise Broken(f"{self.name}: {error}") from None

    def _with_default_headers(self, given: object) -> dict[str, str]:
        """The user's headers, once checked, and those of the sink's own that they do not replace."""
        if not isinstance(given, Mapping):
            raise ValueError(f"headers: expected a mapping of names to values, not {type(given).__name__}")
        for name, value in given.items():
            if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
                raise ValueError("headers: a name may hold only letters, digits and marks such as - and _")
            if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
                raise ValueError(f"headers: the value of {name} must be ASCII text on one line; strip it")
            if name.lower() in _SET_PER_BATCH or (self._gzip and name.lower() == "content-encoding"):
                raise ValueError(f"headers: {name} is set for each batch; leave it out")
        replaced = {name.lower() for name in given}
        kept = {name: value for name, value in self._own_headers.items() if name.lower() not in replaced}
        return kept | dict(given)

    def _no_reply(self, error: BaseException, sent: bool) -> SinkError:
        cause = error.__cause__ or error
        if isinstance(cause, TimeoutError):
            failure = Unavailable(f"the request to {self.name} timed out (timeout={self._timeout:g})")
            failure.timed_out = sent
            return failure
        message = f"no answer from {self.name} ({type(cause).__name__})"
        if refusal := _PROXY_REFUSAL.match(str(cause)):
            message = f"the proxy answered {refusal[1]} for {self.name}; check HTTPS_PROXY and NO_PROXY"
            return Broken(message, code=refusal[1])
        # A certificate that fails verification is a ValueError, as is a malformed host name.
        if isinstance(cause, ValueError) or type(cause) is ssl.SSLError:
            return Broken(f"{message}; check the URL's scheme and host, and the certificate, or pass tls=")
        return Unavailable(message)


class Response:
    """A server's reply to one request, along with the secrets of that request, which it may quote."""

    def __init__(self, reply: Reply, name: str, secrets: list[str]) -> None:
        self.status, self._retry_after, self.body, self.whole = reply
        self._name = name
        self._secrets = secrets

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    def detail(self, text: str | None = None) -> str:
        """The server's words, by default the body, made fit for an error's `detail`."""
        if text is None:
            text = self.body[: 2**16].decode(errors="replace")
        return hide(text, self._secrets)[:_LONGEST_REASON]

    def failure(self, kind: type[SinkError] | None = None) -> SinkError:
        """The error that the status means, or one of the class `kind`."""
        message = f"{self._name} answered {self.status} {responses.get(self.status, '')}".rstrip()
        if 300 <= self.status < 400:
            message += "; redirects are not followed, so give the final URL"
        failure = failure_for(self.status, self._retry_after, message, detail=self.detail())
        if kind is None or isinstance(failure, kind):
            return failure
        if kind is Unavailable:
            failure = failure_for(429, self._retry_after, message, detail=failure.detail)
            failure.code = str(self.status)
            return failure
        return kind(message, code=failure.code, detail=failure.detail)


def _secrets_in_headers(headers: Mapping[str, str]) -> list[str]:
    """The last word of each value, which is the token of "Bearer TOKEN" as well as a bare key."""
    values = (value.split() for name, value in headers.items() if name.lower() not in _PUBLIC_HEADERS)
    return [words[-1] for words in values if words and (len(words) > 1 or len(words[0]) >= _SHORTEST_TOKEN)]
