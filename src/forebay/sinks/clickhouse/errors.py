"""What the errors of ClickHouse, and of the way to it, mean for a batch."""

from __future__ import annotations

import re
from typing import Any

from forebay.errors import BadItem, Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.model.url import URL
from forebay.recognition.http_status import failure_for as failure_for_status

_BAD_ROW = {6, 25, 26, 27, 38, 41, 53, 69, 70, 72, 117, 128, 130, 131, 153, 190, 321, 349, 376, 395}
_BAD_ROW |= {407, 441, 467, 469, 632, 675, 676, 691}
_BUSY = {202, 203, 242, 243, 252, 285, 286, 373, 745}
_INTERRUPTED = {3, 32, 33, 159, 209, 210, 225, 236, 241, 279, 319, 394, 999}
_TOO_MANY_PARTS = 252


def failure_for(error: Any, name: str, url: str) -> SinkError:
    """What an error of clickhouse-connect means. Its text can quote a row, so that is only the detail."""
    detail = URL(url).scrub(error)
    if error.code is None:
        return _failure_in_transit(error, name, detail)
    message, code = f"{name}: {error.name or 'error'} ({error.code})", str(error.code)
    detail = detail.partition("DB::Exception: ")[2].partition(" (version ")[0] or detail
    if error.code in _BAD_ROW:
        return Refusal(message, code=code, detail=detail)
    if error.code == _TOO_MANY_PARTS and "too many partitions" in detail.lower():
        return TooLarge(f"{message}, too many partitions in one insert", code=code)
    if error.code in _BUSY | _INTERRUPTED:
        return Unavailable(message, maybe_written=error.code in _INTERRUPTED, code=code, detail=detail)
    return Broken(message, code=code, detail=detail)


def _failure_in_transit(error: Exception, name: str, detail: str) -> SinkError:
    """The network, a proxy or the driver failed, and ClickHouse itself said nothing."""
    if status := re.search(r"received HTTP status (\d+)", detail):
        message = f"{name} answered HTTP {status[1]} with no ClickHouse code; is it the HTTP port?"
        failure = failure_for_status(int(status[1]), message=message)
        return Broken(message, code=failure.code) if isinstance(failure, BadItem) else failure
    if "CERTIFICATE_VERIFY_FAILED" in detail:
        return Broken(f"{name}: its TLS certificate is not trusted, or is for another host", detail=detail)
    if type(error).__name__ == "OperationalError":
        return Unavailable(f"no answer from {name}", maybe_written=True, detail=detail)
    return Broken(f"{name}: the driver raised {type(error).__name__}", detail=detail)
