"""The HTTP answer to a request whose put was refused, shared by the ASGI, WSGI and Django middleware."""

from __future__ import annotations

import json
import math
from http import HTTPStatus
from typing import NamedTuple

from forebay.errors import Closed, Full
from forebay.model.checks import check_seconds

AFTER_COMMIT = "The transaction had already committed when this put was refused."
"""A note on a refusal. Such a request must not be asked to try again, since that would repeat its work."""


class Rejection(NamedTuple):
    status: HTTPStatus
    headers: dict[str, str]
    body: bytes


def check_retry_after(seconds: float) -> int:
    """`seconds`, rounded up to the whole number that the `Retry-After` header takes."""
    check_seconds("retry_after", seconds)
    if seconds == math.inf:
        raise ValueError("retry_after is infinite; give a number of seconds")
    return math.ceil(seconds)


def answer_to(error: BaseException, retry_after: int) -> Rejection | None:
    """429 for `Full` and 503 for `Closed`, alone or in an exception group. None for anything else."""
    refusals = _refusals(error)
    if not refusals:
        return None
    if any(isinstance(refusal, Closed) for refusal in refusals):
        status, detail = HTTPStatus.SERVICE_UNAVAILABLE, "shutting down"
    else:
        status, detail = HTTPStatus.TOO_MANY_REQUESTS, "too busy"
    accepted = sum(refusal.accepted for refusal in refusals)
    body = json.dumps({"detail": f"{detail}; try again later", "accepted": accepted}).encode()
    headers = {
        "Content-Type": "application/json",
        "Content-Length": str(len(body)),
        "Retry-After": str(retry_after),
    }
    return Rejection(status, headers, body)


def _refusals(error: BaseException) -> list[Full | Closed]:
    """The refusals that `error` is made of, or none if it holds anything else."""
    if isinstance(error, BaseExceptionGroup):
        parts = [_refusals(each) for each in error.exceptions]
        return [refusal for part in parts for refusal in part] if all(parts) else []
    if isinstance(error, Full | Closed) and AFTER_COMMIT not in getattr(error, "__notes__", ()):
        return [error]
    return []
