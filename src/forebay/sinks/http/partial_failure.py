"""Noticing that a 2xx reply says that some rows failed, when no `results` function is there to read it.

Bulk APIs use a few usual words for that, at any depth of the reply. Some also send back the rows that they
stored, and a row may itself hold "status": 500, so what the request said just as often does not count.
This only tells that something failed, never which row.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import jiter

_PARTIAL_STATUSES = {206, 207}

# Keys are compared in lower case, without "_" or "-".
_FAILED = "failed|rejected|invalid|quarantined|dropped|discarded|unprocessed"
_FAILURE_KEY = re.compile(
    rf"(num|total)?({_FAILED}).*"
    rf"|.*(errors?|failures?|fail(?=count)|{_FAILED})"
    r"(items?|rows?|records?|events?|entries|lines?|docs|ids|indexes|indices)?(count)?"
)
_SETTING_KEY = re.compile(r"max|ignore|skip|allow|last|invalidat|(fail|stop|abort|continue|retry)?on")
_FAILED_STATUS = re.compile(r"error|fail|partial|rejected|invalid|[45]\d\d\b")
_NOTHING = {"", "0", "false", "no", "none", "null", "ok", "success"}


def reports_failure(status: int, reply: bytes, request: bytes) -> bool:
    """Whether the reply plainly says that not all the rows of the request were taken."""
    if status in _PARTIAL_STATUSES:
        return True
    said = Counter(_failures(_parsed(reply)))
    sent = Counter(_failures(_parsed(request) if said else None))
    return any(sent[failure] != times for failure, times in said.items())


def _parsed(body: bytes) -> Any:
    """JSON Lines as a list, or else one JSON value, which may be cut short. None if it is neither."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    with suppress(ValueError):
        if len(lines := body.strip().splitlines()) > 1:
            return list(map(jiter.from_json, lines))
    with suppress(ValueError):
        return jiter.from_json(body, partial_mode=True)
    return None


def _failures(value: Any) -> Iterator[tuple[str, str]]:
    """Each key that tells of a failure, with its value if that is a plain one."""
    if isinstance(value, list):
        for each in value:
            yield from _failures(each)
    elif isinstance(value, dict):
        for key, each in value.items():
            name, is_nested = key.lower().replace("_", "").replace("-", ""), isinstance(each, dict | list)
            if _is_failure(name, each):
                yield name, "" if is_nested else str(each).lower()
            elif is_nested:
                yield from _failures(each)


def _is_failure(name: str, value: Any) -> bool:
    if name in ("ok", "success", "status") and (value is False or value == "false"):
        return True
    if name in ("status", "statuscode", "httpstatus", "httpstatuscode"):
        return _FAILED_STATUS.match(str(value).lower()) is not None
    if name == "code":
        return type(value) is int and 400 <= value < 600
    if name in ("errorcode", "errcode"):
        return _is_something(value) and str(value) != "200"
    if name == "partialsuccess":  # OTLP has an object here, whose counts decide
        return not isinstance(value, dict) and _is_something(value)
    return _is_something(value) and bool(_FAILURE_KEY.fullmatch(name)) and not _SETTING_KEY.match(name)


def _is_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_something, value.values()))
    return value.lower() not in _NOTHING if isinstance(value, str) else bool(value)
