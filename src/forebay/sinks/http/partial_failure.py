"""Noticing that a 2xx reply says that some rows failed, when no `results` function is there to read it.

Bulk APIs say so in a few usual ways. This only tells that something failed, never which row.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jiter

_PARTIAL_STATUSES = {206, 207}

# Keys are compared in lower case, without "_" or "-".
_FAILURE_KEY = re.compile(
    r"(has|num|total|insert|write|parse|validation|partial(failure)?|items|rows|records|events|lines)?"
    r"(errors?|failed|failures?|rejected|invalid|quarantined|dropped|discarded|unprocessed)"
    r"(items?|rows?|records?|events?|entry|entries|lines?|docs|documents|messages?|ids|indexes|indices|put"
    r"|spans|datapoints|logrecords)?(count)?"
)
_SUCCESS_KEYS = {"ok", "success"}
_ENVELOPE_KEY = re.compile(
    r"data|body|summary|stats|details|entries|(item|result|response|record|event|row|message|document)s?"
)
_FAILED_STATUS = re.compile(r"error|fail|partial|rejected|[45]\d\d$")
_NOTHING = {"", "0", "false", "no", "none", "null", "ok", "success"}


def reports_failure(status: int, body: bytes, rows: Sequence[Any]) -> bool:
    """Whether the reply plainly says that not all of `rows` were taken."""
    if status in _PARTIAL_STATUSES:
        return True
    try:
        return _any_failure(_parsed(body.removeprefix(b"\xef\xbb\xbf")), rows)
    except ValueError:
        return False


def _parsed(body: bytes) -> Any:
    """JSON Lines as a list, or else one JSON value, which may be cut short."""
    with suppress(ValueError):
        if len(lines := body.strip().splitlines()) > 1:
            return list(map(jiter.from_json, lines))
    return jiter.from_json(body, partial_mode=True)


def _any_failure(reply: Any, rows: Sequence[Any]) -> bool:
    """Look through one JSON object, or a list of them, which may be one for each row."""
    entries = reply if isinstance(reply, list) else [reply]
    for place, entry in enumerate(entries):
        if not isinstance(entry, dict):
            continue
        row = rows[place] if place < len(rows) else None
        for key, value in entry.items():
            name = key.lower().replace("_", "").replace("-", "")
            if _ENVELOPE_KEY.fullmatch(name):
                says_so = _any_failure(value, [row] if isinstance(reply, list) else rows)
            else:
                says_so = _is_failure(name, value)
            if says_so and not _echoes(row, key, value):
                return True
    return False


def _is_failure(name: str, value: Any) -> bool:
    if name in _SUCCESS_KEYS:
        return value is False or value == "false"
    if name == "partialsuccess":  # in OTLP, a message with no count is only a warning
        return _is_something(value | {"errorMessage": ""} if isinstance(value, dict) else value)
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
