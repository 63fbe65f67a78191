"""Log records as rows of plain JSON values, which any sink can store and any codec can encode."""

from __future__ import annotations

import logging
import math
import traceback
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

DEEPEST = 10
MOST_VALUES = 10_000

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def as_row(record: logging.LogRecord, formatter: logging.Formatter | None = None) -> dict[str, Any]:
    """The row for `record`. It shares nothing with the caller, and keeps no frame alive."""
    details = [record.exc_text] if record.exc_text else []
    if not details and record.exc_info and record.exc_info[0]:
        details = ["".join(traceback.format_exception(*record.exc_info)).rstrip("\n")]
    if record.stack_info:
        details.append(record.stack_info)
    extra = {name: value for name, value in vars(record).items() if name not in _STANDARD}
    return {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="microseconds"),
        "level": record.levelname,
        "logger": _storable(str(record.name)),
        "message": _storable(_message(record, formatter)),
        "exception": _storable("\n".join(details)) if details else None,
        "source": _storable(f"{record.pathname}:{record.lineno}"),
        "process": record.process,
        "thread": record.threadName,
        "extra": _plain(extra, DEEPEST, iter(range(MOST_VALUES, 0, -1))) if extra else None,
    }


def _message(record: logging.LogRecord, formatter: logging.Formatter | None) -> str:
    try:
        return record.getMessage() if formatter is None else formatter.format(record)
    except Exception as error:
        # A log call is often wrong on just the rare path that it was written for.
        return f"{_shown(record.msg)} % {_shown(record.args)} (formatting raised {type(error).__name__})"


def _plain(value: Any, depth: int, allowance: Iterator[int]) -> Any:
    if value is None or type(value) is bool or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is int and value.bit_length() < 64:
        return value
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        return _shown(value)
    if not depth:
        return "..."
    pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    kept = {
        _shown(key): _plain(inner, depth - 1, allowance)
        for (key, inner), _ in zip(pairs, allowance, strict=False)
    }
    if len(kept) < len(pairs):
        kept["..."] = f"... {len(pairs) - len(kept)} more"
    return kept if isinstance(value, Mapping) else list(kept.values())


def _shown(value: object) -> str:
    try:
        return _storable(str(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _storable(text: str) -> str:
    """UTF-8 cannot carry a lone surrogate, and Postgres refuses NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
