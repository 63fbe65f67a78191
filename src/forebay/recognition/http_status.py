"""What an HTTP status says about a failed write: the rule of the `HTTP` sink, and of function sinks."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from forebay.errors import Broken, Refusal, ServerError, SinkError, TooLarge, Unavailable

LONGEST_RETRY_AFTER = 3600.0
"""A wrong clock or a mistyped header must not stall a batcher for days."""

_REFUSED = {400, 422}
_TOO_LARGE = 413
_GATEWAY_TIMEOUT = 504
_NOT_HANDLED = {408, 423, 425, 429, 503}
# 501, 505 and 511 do not pass with time. 409 does if it means that an attempt with the same Idempotency-Key
# is still running. If it lasts, one item is the likely cause, as with a 500.
_SERVER_FAULTS = {409, *range(500, 600)} - {501, 505, 511}


def failure_for(
    status: int, retry_after: str | None = None, message: str = "", *, detail: str = ""
) -> SinkError:
    """The error to raise for a response that did not take the batch.

    A status with no known meaning, or a redirect, is `Broken`, which blames no item.

    Args:
        retry_after: The `Retry-After` header: seconds or a date. Anything else is ignored.
        message: Safe to log. By default it is the status, which is also the error's `code`.
        detail: The server's own words, which are kept out of logs.
    """
    message, code = message or f"HTTP {status}", str(int(status))
    if status in _REFUSED:
        return Refusal(message, code=code, detail=detail)
    if status == _TOO_LARGE:
        return TooLarge(message, code=code, detail=detail)
    if status in _SERVER_FAULTS | _NOT_HANDLED:
        kind = ServerError if status in _SERVER_FAULTS else Unavailable
        failure = kind(message, _seconds(retry_after), status not in _NOT_HANDLED, code=code, detail=detail)
        failure.timed_out = status == _GATEWAY_TIMEOUT
        return failure
    return Broken(message, code=code, detail=detail)


def _seconds(header: str | None) -> float | None:
    if header is None:
        return None
    if re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", header):
        return min(float(header), LONGEST_RETRY_AFTER)
    try:
        when = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return None
    # The asctime form names no zone, and HTTP dates are always in GMT.
    wait = when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)
    return min(max(wait.total_seconds(), 0.0), LONGEST_RETRY_AFTER)
