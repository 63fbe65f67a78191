"""The one rule for text that leaves the process in logs, metrics, status files and names.

Such text holds nothing from an item, from a URL's credentials, from an HTTP URL's path or query, or from an
exception message that forebay did not write. Error classes, codes and column names may be shown.
"""

from __future__ import annotations

import traceback

from forebay.errors import ForebayError, SinkError

_LONGEST_TEXT = 2000


def public_text(error: BaseException) -> str:
    """What a log may say of `error`: forebay's own message, or else the class and where it was raised."""
    name, frames = type(error).__name__, list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return name
    frame, line = frames[-1]
    module = str(frame.f_globals.get("__name__"))
    if isinstance(error, ForebayError) and module.startswith("forebay.") and ".testing." not in module:
        return f"{name}: {error}"
    return f"{name} at {frame.f_code.co_filename}:{line}"


def full_text(error: BaseException) -> str:
    """All that `error` says, even if its `__str__` is broken. Only for dead letters and `last_error`."""
    try:
        message = str(error)
    except Exception:
        message = ""
    detail = error.detail if isinstance(error, SinkError) else ""
    return ": ".join(str(part)[:_LONGEST_TEXT] for part in (type(error).__name__, message, detail) if part)
