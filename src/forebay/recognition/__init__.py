"""What other libraries' errors mean. The engine and the built-in sinks read them by the same rules."""

from __future__ import annotations

from forebay.errors import BadItem, Closed, Full, SinkError, Unavailable
from forebay.recognition.http_status import failure_for

_REPLY_LOST = (TimeoutError, ConnectionResetError, ConnectionAbortedError, BrokenPipeError)


def recognize(error: BaseException) -> SinkError | None:
    """What `error` means, as one of forebay's classes, or None if it is not recognised."""
    # HTTP comes first, because the errors of urllib and requests are also OSErrors.
    if (meaning := _by_http_status(error)) is not None:
        return meaning
    names = {family.__name__ for family in type(error).__mro__}  # DB-API classes share only their names
    if isinstance(error, OSError | Full | Closed) or "InterfaceError" in names:
        return Unavailable(maybe_written=isinstance(error, _REPLY_LOST))
    return BadItem() if names & {"IntegrityError", "DataError"} else None


def _by_http_status(error: BaseException) -> SinkError | None:
    for holder in (error, getattr(error, "response", None)):
        headers = getattr(holder, "headers", None)
        # Many errors have a `code` that means something else, so it counts only beside headers.
        for name in ("status_code", "status", *(("code",) if headers is not None else ())):
            status = getattr(holder, name, None)
            if isinstance(status, int) and 300 <= status <= 599:
                return failure_for(status, headers.get("Retry-After") if headers else None)
    return None
