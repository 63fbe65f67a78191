"""Finds the HTTP or gRPC status in a client's error, and how long the server asked it to wait."""

from __future__ import annotations

import re
from enum import Enum
from http import HTTPStatus
from typing import Any

from forebay.errors import BadItem, Broken, Refusal, ServerError, SinkError, TooLarge, Unavailable
from forebay.recognition.attributes import attribute, class_names, entry, message
from forebay.recognition.http_status import LONGEST_RETRY_AFTER, failure_for

# AWS answers 400 to much that is no item's fault, and only its error code tells which.
_AWS_CODES: list[tuple[str, type[SinkError]]] = [
    (
        "Throttl|Throughput|LimitExceeded|TooManyRequests|RequestTimeout|InProgress|Conflict|Unavailable",
        Unavailable,
    ),
    (
        "NotFound|NonExistent|DoesNotExist|Denied|Expired|Token|Signature|Authoriz|UnrecognizedClient|KMS",
        Broken,
    ),
    ("TooLarge|TooLong|TooManyEntries", TooLarge),
]

_GRPC_STATUSES: dict[str, type[SinkError]] = {
    **dict.fromkeys(
        ["UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "RESOURCE_EXHAUSTED", "ABORTED"], Unavailable
    ),
    **dict.fromkeys(["UNKNOWN", "INTERNAL", "DATA_LOSS"], ServerError),
    **dict.fromkeys(["INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION"], Refusal),
    **dict.fromkeys(["NOT_FOUND", "PERMISSION_DENIED", "UNAUTHENTICATED", "UNIMPLEMENTED"], Broken),
    "ALREADY_EXISTS": BadItem,
}
_GRPC_NOT_CONNECTED = re.compile("failed to connect|DNS resolution failed|errors resolving")


def meaning(error: BaseException) -> SinkError | None:
    """What the status in `error` means, or None if it has none."""
    return _by_grpc_status(error) or _by_aws_reply(error) or _by_http_status(error)


def _by_http_status(error: BaseException) -> SinkError | None:
    if "HttpProcessingError" in class_names(error) + class_names(error.__cause__):
        return None  # aiohttp makes up the status 400 for a reply that it cannot parse
    holders = [error, *(attribute(error, name) for name in ("response", "resp", "meta"))]
    headers = [found for holder in holders if (found := attribute(holder, "headers")) is not None]
    names = ["status_code", "status", "http_status"]
    # Many errors have a `code` that means something else, so `code` needs another sign of HTTP.
    if headers or "HTTP" in type(error).__name__.upper() or isinstance(attribute(error, "code"), HTTPStatus):
        names.append("code")
    for holder in holders:
        statuses = (attribute(holder, name) for name in names)
        status = next((each for each in statuses if isinstance(each, int)), 0)
        if 300 <= status <= 599:
            return failure_for(int(status), _retry_after([*headers, *holders[1:]]))
    # When its own retries run out, urllib3 keeps the status only in its message.
    if type(error).__name__ == "ResponseError" and (
        found := re.match(r"too many ([45]\d\d) ", message(error))
    ):
        return failure_for(int(found[1]))
    return None


def _retry_after(candidates: list[Any]) -> str | None:
    for headers in candidates:
        for name in ("Retry-After", "retry-after"):
            try:
                value = headers.get(name)
            except Exception:
                continue
            if isinstance(value, str | int | float):
                return str(value)
    return None


def _by_aws_reply(error: BaseException) -> SinkError | None:
    reply = attribute(error, "response")
    status = entry(reply, "ResponseMetadata", "HTTPStatusCode")
    if not isinstance(status, int) or status < 300:
        return None
    failure = failure_for(status, _retry_after([entry(reply, "ResponseMetadata", "HTTPHeaders")]))
    if status == 400:
        for pattern, kind in _AWS_CODES:
            if re.search(pattern, str(entry(reply, "Error", "Code"))):
                return kind(str(failure), code=failure.code)
    return failure


def _by_grpc_status(error: BaseException) -> SinkError | None:
    if not any(name.lower().endswith("rpcerror") for name in class_names(error)):
        return None
    status = _result_of(error, "code") or attribute(error, "status")
    if not isinstance(status, Enum) or status.name not in _GRPC_STATUSES:
        return None
    name, details = status.name, str(_result_of(error, "details"))
    kind = _GRPC_STATUSES[name]
    if name == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        kind = TooLarge
    failure = kind(f"gRPC status {name}", code=name)
    if isinstance(failure, Unavailable):
        turned_away = name in ("RESOURCE_EXHAUSTED", "ABORTED") or _GRPC_NOT_CONNECTED.search(details)
        failure.maybe_written = not turned_away
        failure.timed_out = name == "DEADLINE_EXCEEDED" and not turned_away
        failure.retry_after = _grpc_pushback(_result_of(error, "trailing_metadata"))
    return failure


def _grpc_pushback(metadata: Any) -> float | None:
    try:
        milliseconds = int(dict(tuple(metadata))["grpc-retry-pushback-ms"])
    except (TypeError, ValueError, KeyError):
        return None
    return min(milliseconds / 1000, LONGEST_RETRY_AFTER) if milliseconds >= 0 else None


def _result_of(error: BaseException, method: str) -> Any:
    try:
        return attribute(error, method)()
    except Exception:
        return None
