"""Noticing that a 2xx reply says that some rows failed, when no `results` function is there to read it.

Bulk APIs say so in a few usual ways. This only tells that something failed, never which row.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jiter

_PARTIAL_STATUSES = {206, 207}

# Keys are compared in lower case, without "_" or "-".
_FAILURE_KEY = re.compile(
    r"(has|num|total|insert|write|items|rows|records)?(errors?|failed|failures?|rejected|invalid|quarantined)"
    r"(items?|rows?|records?|events?|entry|entries|put|spans|datapoints|logrecords)?(count)?"
)
_SUCCESS_KEYS = {"ok", "success"}
_LIST_KEYS = {"items", "results", "responses", "partialsuccess"}
_FAILED_STATUS = re.compile(r"error|fail|partial|rejected|[45]\d\d$")
_NOTHING = {"", "0", "false", "no", "none", "null", "ok", "success"}


def reports_failure(status: int, body: bytes, rows: Sequence[Any]) -> bool:
    """Whether the reply plainly says that not all of `rows` were taken."""
    if status in _PARTIAL_STATUSES:
        return True
    try:
        reply = jiter.from_json(body.removeprefix(b"\xef\xbb\xbf"), partial_mode=True)
    except ValueError:
        return False
    return _any_failure(reply, rows)


def _any_failure(reply: Any, rows: Sequence[Any]) -> bool:
    """Look through one JSON object, or a list of them, which may be one for each row."""
    entries = reply if isinstance(reply, list) else [reply]
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict):
            continue
        row = rows[place] if place < len(rows) else None
        for key, value in entry.items():
            name = key.lower().replace("_", "").replace("-", "")
            says_so = _any_failure(value, rows) if name in _LIST_KEYS else _is_failure(name, value)
            if says_so and not _echoes(row, key, value):
                return True
    return False


def _is_failure(name: str, value: Any) -> bool:
    if name in _SUCCESS_KEYS:
        return value is False
    if name in ("status", "statuscode"):
        return _FAILED_STATUS.match(str(value).lower()) is not None
    return _FAILURE_KEY.fullmatch(name) is not None and _is_something(value)


def _is_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_something, value.values()))
    return value.lower() not in _NOTHING if isinstance(value, str) else bool(value)


def _echoes(row: Any, key: str, value: Any) -> bool:
    """Some APIs reply with the rows that they stored, and a row may itself hold "status": 500."""
    sent = row.get(key) if isinstance(row, Mapping) else getattr(row, key, None)
    return sent is not None and (isinstance(value, dict | list) or str(sent) == str(value))
