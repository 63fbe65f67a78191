"""Posting batches to an HTTP endpoint, on urllib3."""

from __future__ import annotations

import base64
import gzip
import hashlib
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from http.client import responses
from operator import methodcaller
from typing import Any, Literal, TypeAlias
from urllib.parse import unquote_to_bytes

from forebay.errors import BadItem, Broken, SinkError, TooLarge, Unavailable
from forebay.model.batch import Results
from forebay.recognition.http_status import failure_for
from forebay.rows import as_mapping, snapshot
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver, redact, scrub, split_url

ResultsHook: TypeAlias = Callable[[bytes, list[Any]], Sequence[Any]]

LARGEST_RESPONSE = 64 * 2**20

_CONTENT_TYPES = {"json": "application/json", "jsonl": "application/x-ndjson"}
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_SET_PER_BATCH = {"idempotency-key", "content-length", "content-encoding", "transfer-encoding"}
_TOKEN_LIKE = re.compile(r"[^/]{20,}")


class HTTP:
    """Posts each batch to `url`, with its id as the `Idempotency-Key`. Redirects are never followed.

    A user and password in `url` are sent as basic authentication.

    Args:
        format: "json" for one array, or "jsonl" for one row a line.
        timeout: The longest wait to connect, and for each read or write, in seconds.
        id_field: Adds each row's identity under this key. Unlike the batch's id, it outlasts a split or a
            restart, so a server can drop repeats by it.
        statuses: Overrides what a status means, as in `{409: BadItem}`.
        results: `results(body, rows)` reads the body of a 2xx response, and gives one outcome for each of the
            rows sent, as in `Results`.
        tls: For a private authority or a client certificate.

    An error raised for a status has the response's body as `body`. It may quote rows, so no message holds it.
    """

    snapshot = staticmethod(snapshot)

    def __init__(
        self,
        url: str,
        *,
        format: Literal["json", "jsonl"] = "json",
        gzip: bool = False,
        headers: Mapping[str, str] | None = None,
        timeout: float = messages.TIMEOUT,
        id_field: str | None = None,
        statuses: Mapping[int, type[SinkError]] | None = None,
        results: ResultsHook | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        urllib3 = driver("urllib3", "http")
        parts = split_url(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL must begin with http:// or https:// and a host")
        if format not in _CONTENT_TYPES:
            raise ValueError(f'format must be "json" or "jsonl", not {format!r}')
        self._statuses = dict(statuses or {})
        if not set(self._statuses.values()) <= {Unavailable, BadItem, TooLarge, Broken}:
            raise ValueError("statuses must map each status to Unavailable, BadItem, TooLarge or Broken")
        self.name = _name(url)
        self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        self._format, self._gzip, self._id_field, self._results = format, gzip, id_field, results
        self._headers = urllib3.HTTPHeaderDict({"Content-Type": _CONTENT_TYPES[format]})
        if gzip:
            self._headers["Content-Encoding"] = "gzip"
        if parts.username or parts.password:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        self._headers.update(_checked(headers or {}))
        timeout = messages.check_seconds("timeout", timeout)
        connect = partial(urllib3.PoolManager, timeout=timeout, retries=False, ssl_context=tls)
        self._pools: Connections[Any] = Connections(connect, methodcaller("clear"))

    def __repr__(self) -> str:
        return f"<HTTP {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        labelled = zip(batch, messages.labels(batch), strict=True)
        return messages.deliver(labelled, self._pack, partial(self._send, batch.id))

    def close(self) -> None:
        self._pools.close()

    def _pack(self, labelled: tuple[Any, str]) -> tuple[Any, bytes]:
        row, label = labelled
        if self._id_field is None:
            return row, messages.encode(row)
        fields = as_mapping(row)
        if self._id_field in fields:
            raise BadItem(f'the row already has the key "{self._id_field}"; choose another id_field')
        return row, messages.encode({self._id_field: label, **fields})

    def _send(self, batch_id: str, messages: list[tuple[Any, bytes]]) -> Sequence[Any]:
        lines = [line for _, line in messages]
        body = b"[%b]" % b",".join(lines) if self._format == "json" else b"\n".join(lines) + b"\n"
        if self._gzip:
            body = gzip.compress(body, compresslevel=6, mtime=0)  # a resend must be the same bytes
        response, answer = self._post(body, batch_id)
        if response.status in self._statuses or not 200 <= response.status < 300:
            error = self._failure(response.status, response.headers.get("Retry-After"))
            error.body = answer  # type: ignore[attr-defined]
            raise error
        if self._results is None:
            return [None] * len(lines)
        if answer is None:
            raise Unavailable(f"{self.name} sent no whole answer of at most 64 MiB", maybe_written=True)
        return _outcomes(self._results, answer, [row for row, _ in messages])

    def _post(self, body: bytes, batch_id: str) -> tuple[Any, bytes | None]:
        """The response, and its body if that could be read."""
        errors = driver("urllib3.exceptions", "http")
        headers = self._headers | {"Idempotency-Key": f'"{batch_id}"'}
        with self._pools.borrow() as pool:
            try:
                response = pool.urlopen(
                    "POST", self._url, body=body, headers=headers, redirect=False, preload_content=False
                )
            except errors.HTTPError as error:
                raise self._no_response(error, errors) from None
            with response, suppress(errors.HTTPError):
                answer = response.read(LARGEST_RESPONSE + 1)
                if len(answer) <= LARGEST_RESPONSE and not response.read(1):  # this read finds a cut body
                    return response, answer
            return response, None

    def _no_response(self, error: Exception, errors: Any) -> SinkError:
        if isinstance(error, errors.LocationValueError):
            return Broken(f"{self.name} is not a usable URL; check its host and port")
        cause = error.__cause__ or error.__context__ or error
        message = f"no answer from {self.name}: {scrub(cause, self._url) or type(cause).__name__}"
        if isinstance(cause, ssl.SSLCertVerificationError) or type(cause) is ssl.SSLError:
            return Broken(f"{message}; check the scheme and the certificate, or pass tls=")
        return Unavailable(message, maybe_written=not isinstance(error, errors.ConnectTimeoutError))

    def _failure(self, status: int, retry_after: str | None) -> SinkError:
        message = f"{self.name} answered {status} {responses.get(status, '')}".rstrip()
        if 300 <= status < 400:
            message += "; redirects are not followed, so give the final URL"
        failure = failure_for(status, retry_after, message)
        kind = self._statuses.get(status, type(failure))
        if kind is type(failure):
            return failure
        return failure_for(503, retry_after, message) if kind is Unavailable else kind(message)


def _outcomes(hook: ResultsHook, answer: bytes, rows: list[Any]) -> Sequence[Any]:
    # The server has taken the batch. If a fault in the hook escaped, the batch would be split and doubled.
    try:
        outcomes = list(hook(answer, rows))
    except SinkError:
        raise
    except Exception as error:
        problem = f"raised {type(error).__name__}"
    else:
        if len(outcomes) == len(rows):
            return outcomes
        problem = f"gave {len(outcomes)} outcomes for {len(rows)} rows"
    return [messages.in_doubt(f"the server took the batch, but the results hook {problem}")] * len(rows)


def _checked(headers: Mapping[str, str]) -> Mapping[str, str]:
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ValueError("headers: a name may hold only letters, digits and marks such as - and _")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise ValueError(f"headers: the value of {name} must be ASCII text on one line; strip it")
        if name.lower() in _SET_PER_BATCH:
            raise ValueError(f"headers: {name} is set for each batch; leave it out")
    return headers


def _name(url: str) -> str:
    """A webhook's secret can lie in its path or query, so those parts appear as digests."""
    parts = split_url(url)
    name = redact(url).removesuffix(parts.path) + _TOKEN_LIKE.sub(lambda part: _digest(part[0]), parts.path)
    # Scrubbed first, so that a new key does not make it another destination.
    return f"{name}?{_digest(scrub(parts.query, url))}" if parts.query else name


def _digest(text: str) -> str:
    return "~" + hashlib.sha256(text.encode()).hexdigest()[:8]
