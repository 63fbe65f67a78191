"""Log records as rows of plain JSON values, which any sink can store and any codec can encode."""

from __future__ import annotations

import copy
import json
import logging
import math
import traceback
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

MAX_DEPTH = 10
MAX_VALUES = 10_000

_CONTAINERS = (Mapping, list, tuple, set, frozenset)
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
        "extra": _bounded_json_value(extra) if extra else None,
    }


def _message(record: logging.LogRecord, formatter: logging.Formatter | None) -> str:
    try:
        # A formatter of another class may look for the dict itself, as JSON formatters do.
        if _is_structured(record) and (formatter is None or type(formatter) is logging.Formatter):
            record = copy.copy(record)  # other handlers get the same record
            record.msg = json.dumps(_bounded_json_value(record.msg), ensure_ascii=False)
        return record.getMessage() if formatter is None else formatter.format(record)
    except Exception as error:
        # A mistake in a log call often shows only during the rare failure that it reports, so keep it.
        return f"{_to_text(record.msg)} % {_to_text(record.args)} (formatting raised {type(error).__name__})"


def _is_structured(record: logging.LogRecord) -> bool:
    """Whether the message is a container, which `logging` would show as its `repr`."""
    has_own_text = type(record.msg).__str__ is not object.__str__
    return isinstance(record.msg, _CONTAINERS) and not has_own_text and not record.args


def _bounded_json_value(value: Any) -> Any:
    return _to_json_value(value, MAX_DEPTH, iter(range(MAX_VALUES, 0, -1)))


def _to_json_value(value: Any, depth: int, budget: Iterator[int]) -> Any:
    if value is None or type(value) is bool or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is int and value.bit_length() < 64:
        return value
    if not isinstance(value, _CONTAINERS):
        return _to_text(value)
    if not depth:
        return "..."
    pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    kept = {
        _to_text(key): _to_json_value(inner, depth - 1, budget)
        for (key, inner), _ in zip(pairs, budget, strict=False)
    }
    if len(kept) < len(pairs):
        kept["..."] = f"... {len(pairs) - len(kept)} more"
    return kept if isinstance(value, Mapping) else list(kept.values())


def _to_text(value: object) -> str:
    try:
        return _storable(str(value))
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _storable(text: str) -> str:
    """UTF-8 cannot carry a lone surrogate, and Postgres refuses NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
