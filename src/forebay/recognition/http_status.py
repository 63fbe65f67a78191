"""What an HTTP status says about a failed write: the rule of the `HTTP` sink, and of function sinks."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from forebay.errors import BadItem, Broken, SinkError, TooLarge, Unavailable

LONGEST_RETRY_AFTER = 3600.0
"""A wrong clock or a mistyped header must not stall a batcher for days."""

_BAD_ITEM = {400, 422}
_TOO_LARGE = 413
_TURNED_AWAY = {408, 423, 425, 429, 503}
_FIRST_ATTEMPT_STILL_RUNNING = 409  # Its meaning in reply to an Idempotency-Key.
_SERVER_FAULTS = set(range(500, 600)) - {501, 505, 511}  # These three do not pass with time.


def failure_for(status: int, retry_after: str | None = None, message: str = "") -> SinkError:
    """The error to raise for a response that did not take the batch.

    A status with no known meaning, or a redirect, is `Broken`, which blames no item.

    Args:
        retry_after: The `Retry-After` header: seconds or a date. Anything else is ignored.
    """
    message = message or f"HTTP {status}"
    if status in _BAD_ITEM:
        return BadItem(message)
    if status == _TOO_LARGE:
        return TooLarge(message)
    if status in _TURNED_AWAY:
        return Unavailable(message, _seconds(retry_after))
    if status in _SERVER_FAULTS or status == _FIRST_ATTEMPT_STILL_RUNNING:
        return Unavailable(message, _seconds(retry_after), maybe_written=True)
    return Broken(message)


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
