"""The `HTTP` sink: it turns a batch into a request, and the reply into an outcome for each row."""

from __future__ import annotations

import hashlib
import inspect
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from forebay.errors import BadItem, Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.model.batch import Results
from forebay.model.traits import built_in
from forebay.model.url import URL, hide
from forebay.rows import as_mapping, deep_copy, snapshot, to_json
from forebay.sinks import messages
from forebay.sinks.http.endpoint import Endpoint, Headers, Response
from forebay.sinks.http.partial_failure import reports_failure

ResultsHook: TypeAlias = Callable[[bytes, list[Any]], Sequence[Any]]

_CONTENT_TYPES = {"json": "application/json", "jsonl": "application/x-ndjson"}


@built_in
class HTTP:
    """Posts each batch to `url`, with its id as the `Idempotency-Key`. Redirects are never followed.

    A user and password in `url` are sent as basic authentication. `HTTPS_PROXY`, `HTTP_PROXY` and
    `NO_PROXY` are obeyed.

    Args:
        format: "json" for one array, or "jsonl" for one row a line.
        encode: `encode(rows)` gives the body instead: bytes, text, or a dict or list to send as JSON. The
            items may then be of any type.
        headers: A mapping, or a function that gives one and is called for each request.
        timeout: The longest that a request may take, from connecting to the end of the reply, in seconds.
        id_field: Adds each row's identity under this key. Unlike the batch's id, it outlasts a split or a
            restart, so a server can drop repeats by it.
        statuses: Overrides what a status means, as in `{409: BadItem}`.
        results: `results(body, rows)` reads the reply, and gives one outcome for each of the rows sent, as
            in `Results`. After an error status it is believed only if the rows' outcomes differ.
        tls: For a private authority or a client certificate.

    An error raised for a status has the reply's body as `body`, and its start as `detail`.
    """

    def __init__(
        self,
        url: str,
        *,
        format: Literal["json", "jsonl"] = "json",
        encode: Callable[[list[Any]], Any] | None = None,
        gzip: bool = False,
        headers: Headers | None = None,
        timeout: float = messages.TIMEOUT,
        id_field: str | None = None,
        statuses: Mapping[int, type[SinkError]] | None = None,
        results: ResultsHook | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        if format not in _CONTENT_TYPES:
            raise ValueError(f'format must be "json" or "jsonl", not {format!r}')
        for option, function in ("encode", encode), ("results", results):
            if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
                raise ValueError(f"{option} must be a plain function")
        self._statuses = dict(statuses or {})
        if not set(self._statuses.values()) <= {Unavailable, BadItem, TooLarge, Broken}:
            raise ValueError("statuses must map each status to Unavailable, BadItem, TooLarge or Broken")
        self.former_name = _format_1_name(url)
        self.drops_repeats = id_field is not None
        self.name = URL(url, strict=False).name()
        self.snapshot = deep_copy if encode and id_field is None else snapshot
        self._format, self._encode, self._id_field, self._results = format, encode, id_field, results
        content_type = _CONTENT_TYPES[format]
        self._endpoint = Endpoint(
            url, self.name, content_type=content_type, headers=headers, gzip=gzip, timeout=timeout, tls=tls
        )

    def __repr__(self) -> str:
        return f"<HTTP {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        labelled = zip(batch, messages.labels(batch), strict=True)
        return messages.deliver(labelled, self._pack, partial(self._send, batch.id))

    def close(self) -> None:
        self._endpoint.close()

    def _pack(self, labelled: tuple[Any, str]) -> tuple[Any, Any]:
        """The row as it was put, and its part of the body: JSON, or a row for `encode`."""
        row, label = labelled
        part = row
        if self._id_field is not None:
            fields = as_mapping(row)
            if self._id_field in fields:
                message = f'the row already has the key "{self._id_field}"; choose another id_field'
                raise Refusal(message, code="id_field")
            part = {self._id_field: label, **fields}
        # `encode` gets a copy. If it changed the row itself, a resend would have other contents.
        return row, deep_copy(part) if self._encode else messages.encode(part)

    def _body(self, parts: list[Any]) -> bytes:
        if self._encode is None:
            return b"[%b]" % b",".join(parts) if self._format == "json" else b"\n".join(parts) + b"\n"
        body = self._encode(parts)
        if isinstance(body, dict | list):
            body = to_json(body)
        if isinstance(body, str):
            return body.encode()
        if isinstance(body, bytes | bytearray | memoryview):
            return bytes(body)
        raise Broken(f"encode gave {type(body).__name__}; return bytes, text, a dict or a list")

    def _send(self, batch_id: str, packed: list[tuple[Any, Any]]) -> Sequence[Any]:
        rows, body = [row for row, _ in packed], self._body([part for _, part in packed])
        response = self._endpoint.post(body, idempotency_key=batch_id)
        if response.status in self._statuses:
            raise _with_body(response.failure(self._statuses[response.status]), response)
        if not response.ok:
            return self._outcomes_of_error(response, rows)
        if self._results is not None:
            return self._outcomes_of_success(self._results, response, rows)
        if reports_failure(response.status, response.body, body, len(rows)):
            return self._in_doubt(
                "reported a failure; pass results= to tell which rows failed", response, rows
            )
        return [None] * len(rows)

    def _outcomes_of_success(self, hook: ResultsHook, response: Response, rows: list[Any]) -> Sequence[Any]:
        if not response.whole:
            raise Unavailable(f"{self.name} sent no whole answer of at most 64 MiB", maybe_written=True)
        # The server has taken the batch. If the hook's error escaped, the batch would be split and resent.
        try:
            outcomes = list(hook(response.body, rows))
        except SinkError:
            raise
        except Exception as error:
            problem = f"raised {type(error).__name__}"
        else:
            if len(outcomes) == len(rows):
                return outcomes
            problem = f"gave {len(outcomes)} outcomes for {len(rows)} rows"
        return self._in_doubt(f"took the batch, but the results function {problem}", response, rows)

    def _outcomes_of_error(self, response: Response, rows: list[Any]) -> Sequence[Any]:
        """The hook's outcomes if the reply tells the rows apart. Otherwise raise what the status means.

        Given an error page that it was not written for, a hook may well call every row good, or every row
        bad. Believing that would lose the batch.
        """
        failure = _with_body(response.failure(), response)
        try:
            outcomes = list(self._results(response.body, rows)) if self._results and response.whole else []
        except Exception:
            outcomes = []
        fates = {(isinstance(each, Exception), isinstance(each, Unavailable | Broken)) for each in outcomes}
        if len(outcomes) != len(rows) or len(fates) < 2:
            raise failure
        for outcome in outcomes:
            if isinstance(outcome, Unavailable) and outcome.retry_after is None:
                outcome.retry_after = getattr(failure, "retry_after", None)
        return outcomes

    def _in_doubt(self, problem: str, response: Response, rows: list[Any]) -> list[BadItem]:
        """Dead letters for all: some rows may have been kept, and a resend would double them."""
        outcome = messages.in_doubt(f"{self.name} answered {response.status} and {problem}")
        outcome.code, outcome.detail = str(response.status), response.detail()
        return [outcome] * len(rows)


def _with_body(error: SinkError, response: Response) -> SinkError:
    error.body = response.body if response.whole else None  # type: ignore[attr-defined]
    return error


def _format_1_name(url: str) -> str:
    """The name under which format 1 stored this sink's items. It shows the path, so it is never displayed."""

    def digest(text: str) -> str:
        return "~" + hashlib.sha256(text.encode()).hexdigest()[:8]

    parts = URL(url)
    path = re.sub(r"[^/]{20,}", lambda segment: digest(segment[0]), parts.path)
    name = parts.server + path
    return f"{name}?{digest(hide(parts.query, parts.secrets))}" if parts.query else name
