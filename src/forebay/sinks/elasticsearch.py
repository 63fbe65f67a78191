"""Indexing rows in Elasticsearch or OpenSearch, through the `_bulk` API.

A resend adds nothing because every document is sent with an `_id`. A row without one gets its item's identity
and the action `create`, so a 409 means that an earlier attempt got in. A row with its own `_id` gets the
action `index`, which replaces the document. A data stream allows only `create`, and says so on the first try.
"""

from __future__ import annotations

import copy
import json
import re
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote
from uuid import UUID

from forebay.errors import BadItem, Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.model.batch import RETRY_PREFIXES, Results
from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.recognition.http_status import failure_for
from forebay.rows import as_mapping, snapshot
from forebay.sinks import messages
from forebay.sinks.http.endpoint import Endpoint, Headers, Response

LARGEST_REQUEST = 16 * 2**20
"""A node answers 429, and not 413, to a request too large for its heap, so a resend would never end."""

_SCHEME = re.compile(r"(?:elasticsearch|opensearch)(?:\+(https?))?|(https?)")
_BULK_PARAMETERS = ("pipeline", "refresh", "require_alias", "routing", "wait_for_active_shards")
_LONGEST_ID = 512
_CONFLICT = 409
_CREATE_ONLY = "only write ops with an op_type of create"
_TIME_SERIES = "_id must be unset or set to"
# These errors come with the status 400, though no document is at fault.
_INDEX_FAULTS = {"index_closed_exception", "invalid_index_name_exception", "validation_exception"}
_INDEX_FAULT_REASONS = re.compile(
    r"no write index is defined|pipeline with id \[.*\] does not exist|no handler found for uri"
)


class _Document(NamedTuple):
    id: str
    source: bytes
    has_own_id: bool


@built_in
class Elasticsearch:
    """Indexes each row as a document. An item's result is its `_id`.

    A row's own `_id` names the document that it replaces; in a data stream, the first one stays.

    Args:
        url: `https://user:password@host:9200`, or the same after `elasticsearch+` or `opensearch+`.
            `elasticsearch://` alone is plain HTTP, to port 9200. The query may give `api_key`, and the
            `_bulk` parameters `pipeline`, `refresh`, `require_alias`, `routing` and `wait_for_active_shards`.
        index: An index, alias or data stream.
        api_key: The encoded key, in place of a login.
        headers, gzip, timeout, tls: As for `HTTP`.
    """

    snapshot = staticmethod(snapshot)
    has_ledger = True
    updates = True

    def __init__(
        self,
        url: str,
        index: str,
        *,
        api_key: str | None = None,
        headers: Headers | None = None,
        gzip: bool = False,
        timeout: float = messages.TIMEOUT,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        if not isinstance(index, str) or not index.strip("."):
            raise ValueError("index must be the name of an index, an alias or a data stream")
        server, parameters = _read_url(url)
        key_in_url = unquote(parameters.pop("api_key", ""))
        api_key = key_in_url if api_key is None else api_key
        if not isinstance(api_key, str) or not re.fullmatch("[!-~]*", api_key):
            raise ValueError("api_key must be the encoded key, as text with no space or line break")
        self.name = f"{URL(server).name(database=True).rstrip('/')}/{index}"
        self._endpoint = Endpoint(
            server,
            self.name,
            content_type="application/x-ndjson",
            authorization=api_key and f"ApiKey {api_key}",
            headers=headers,
            gzip=gzip,
            timeout=timeout,
            tls=tls,
        )
        parameters["filter_path"] = "error,items.*.status,items.*.error,items.*.failure_store"
        query = "&".join(f"{name}={value}" for name, value in parameters.items())
        self._target = f"{self._endpoint.target.rstrip('/')}/{quote(index, safe='')}/_bulk?{query}"
        self._rows_may_be_stale = False
        self._is_data_stream = False

    def __repr__(self) -> str:
        return f"<Elasticsearch {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        return messages.deliver(zip(batch, messages.labels(batch), strict=True), self._pack, self._send)

    def close(self) -> None:
        self._endpoint.close()

    @staticmethod
    def partition_by(row: Any) -> object:
        """Rows with the same `_id` keep their order at any concurrency. The others need none."""
        with suppress(BadItem):
            if (own_id := as_mapping(row).get("_id")) is not None:
                return _id_text(own_id)
        return object()

    def for_retry(self, *, overwrite: bool = False) -> Self:
        """A copy for retrying dead letters. Without `overwrite` it leaves existing documents alone."""
        sink = copy.copy(self)
        sink._rows_may_be_stale = not overwrite
        return sink

    def _pack(self, labelled: tuple[Any, str]) -> _Document:
        row, label = labelled
        fields = dict(as_mapping(row))
        own_id = fields.pop("_id", None)
        # A retried dead letter keeps the `_id` that it had at first.
        label = label.partition(":")[2] if label.startswith(RETRY_PREFIXES) else label
        id = label if own_id is None else _id_text(own_id)
        return _Document(id, messages.encode(fields), own_id is not None)

    def _send(self, documents: list[_Document]) -> list[Any]:
        may_replace = not (self._is_data_stream or self._rows_may_be_stale)
        outcomes = self._bulk(documents, may_replace)
        reasons = (each.detail for each in outcomes if isinstance(each, Refusal))
        if may_replace and any(reason.startswith(_CREATE_ONLY) for reason in reasons):
            self._is_data_stream = True
            outcomes = self._bulk(documents, may_replace=False)
        # If only the earlier of two rows with one `_id` were resent, it would replace the later.
        resent: dict[str, SinkError] = {}
        for place, (document, outcome) in enumerate(zip(documents, outcomes, strict=True)):
            if isinstance(outcome, Unavailable | Broken):
                resent[document.id] = outcome
            elif document.id in resent and not isinstance(outcome, SinkError):
                outcomes[place] = resent[document.id]
        return outcomes

    def _bulk(self, documents: list[_Document], may_replace: bool) -> list[Any]:
        lines = []
        for document in documents:
            action = b"index" if may_replace and document.has_own_id else b"create"
            lines.append(
                b'{"%b":{"_id":%b}}\n%b\n' % (action, json.dumps(document.id).encode(), document.source)
            )
        if len(lines) > 1 and sum(map(len, lines)) > LARGEST_REQUEST:
            raise TooLarge(f"a request to {self.name} would be over 16 MiB")
        response = self._endpoint.post(b"".join(lines), target=self._target)
        if not response.ok:
            with suppress(ValueError, LookupError, TypeError):
                if response.status == 400:
                    raise self._failure(response.status, json.loads(response.body)["error"], response)
            raise response.failure()
        if not response.whole:
            raise Unavailable(f"{self.name} sent no whole answer", maybe_written=True)
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            items = json.loads(response.body)["items"]
            return [self._outcome(*pair, response) for pair in zip(documents, items, strict=True)]
        raise Broken(
            f"{self.name} did not answer as Elasticsearch does; check the URL", detail=response.detail()
        )

    def _outcome(self, document: _Document, item: dict[str, Any], response: Response) -> str | SinkError:
        ((action, report),) = item.items()
        status = report["status"]
        exists = status == _CONFLICT and action == "create"
        if exists and document.has_own_id and self._rows_may_be_stale:
            return BadItem(
                "the index has a document with this _id, which may be newer than this letter; "
                "to replace it anyway, retry with --overwrite (overwrite=True)"
            )
        if report.get("failure_store") == "used":  # comes with the status 201, and no reason
            message = f"{self.name} could not index a document; search its failure store for the reason"
            return Refusal(message, code="failure_store")
        if 200 <= status < 300 or exists:
            return document.id
        return self._failure(status, report.get("error"), response)

    def _failure(self, status: int, error: Any, response: Response) -> SinkError:
        """What the `error` object of one item, or of a whole request, means."""
        kind, reasons = "", []
        while isinstance(error, dict):
            kind = kind or str(error.get("type", ""))
            reasons.append(str(error.get("reason", "")))
            error = error.get("caused_by")
        code = kind if re.fullmatch("[a-z_]{1,80}", kind) else str(status)  # only a plain word may be logged
        message = f"{self.name} answered {status} ({code})"
        detail = response.detail(": ".join(reasons) or str(error))
        if any(reason.startswith(_TIME_SERIES) for reason in reasons):
            remedy = "a time-series index takes no _id, which this sink needs; write to another kind"
            return Broken(f"{message}: {remedy}", code=code, detail=detail)
        if kind in _INDEX_FAULTS or _INDEX_FAULT_REASONS.match(detail):
            return Broken(message, code=code, detail=detail)
        failure = failure_for(status, None, message, detail=detail)
        failure.code = code
        return failure


def _read_url(url: str) -> tuple[str, dict[str, str]]:
    """The server's HTTP URL, and the parameters of the query, still percent-encoded."""
    parts = URL(url)
    if not (scheme := _SCHEME.fullmatch(parts.scheme)):
        raise ValueError(
            "the URL must begin with https://, http://, elasticsearch+https:// or elasticsearch://"
        )
    protocol = scheme[1] or scheme[2]
    port = "" if protocol or parts.address.port else ":9200"
    pairs = (pair.partition("=") for pair in parts.parameters)
    parameters = {name: value for name, _, value in pairs}
    if not parameters.keys() <= {"api_key", *_BULK_PARAMETERS}:
        raise ValueError(
            f"the URL has an unknown parameter; those known are api_key, {', '.join(_BULK_PARAMETERS)}"
        )
    return (
        f"{protocol or 'http'}://{parts.netloc}{port}{parts.path.rstrip('/')}",
        parameters,
    )


def _id_text(value: Any) -> str:
    """A row's `_id` as text. The server would turn down the whole request for one that is malformed."""
    if isinstance(value, str | int | UUID) and not isinstance(value, bool):
        with suppress(ValueError):  # a lone surrogate, or an integer too long to print
            text = value if isinstance(value, str) else str(value)
            if 0 < len(text.encode()) <= _LONGEST_ID:
                return text
    raise Refusal(f"a row's _id must be text of 1 to {_LONGEST_ID} bytes, an integer or a UUID", code="_id")
