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
_ROW_TAKEN = {"200", "201", "202", "204", "ok", "success", "created", "accepted", "true"}
_ENVELOPES = ("", "data", "result", "summary")
_LINK = re.compile(r"(https?:/)?/\S*")

_FAILED = "failed|errored|rejected|invalid|quarantined|dropped|discarded|unprocessed"
_FAILURE_KEY = re.compile(
    rf"(num|total)?({_FAILED}).*"
    rf"|.*(errors?|failures?|fail(?=count)|{_FAILED})"
    r"(items?|rows?|records?|events?|entries|lines?|docs|ids|indexes|indices)?(count)?"
)
_SETTING_KEY = re.compile(r"max|ignore|skip|allow|last|invalidat|(fail|stop|abort|continue|retry)?on")
_STATUS_KEYS = ("status", "statuscode", "httpstatus", "httpstatuscode")
_FAILED_STATUS = re.compile(r"error|fail|partial|rejected|invalid|[45]\d\d\b")
_NOTHING = re.compile(r"0*|false|no|no errors?|none|null|ok|success")
_NOT_ABOUT_ROWS = ("links", "urls", "shards")
"""A link is named after what it leads to. Elasticsearch counts as failed a replica that missed a write."""


def reports_failure(status: int, reply: bytes, request: bytes, rows: int) -> bool:
    """Whether the reply says that not all the `rows` of the request were taken.

    A 206 or 207 says so by itself, unless its body says the opposite.
    """
    if status in _PARTIAL_STATUSES and not _reports_success(reply, rows):
        return True
    said = Counter(_failures(_parsed(reply)))
    sent = Counter(_failures(_parsed(request) if said else None))
    return any(sent[failure] != times for failure, times in said.items())


def _reports_success(reply: bytes, rows: int) -> bool:
    """Whether the reply is whole JSON that has no failures to list, or a status of success for each row."""
    try:
        return _shows_success("", jiter.from_json(reply), rows)
    except ValueError:
        return False


def _shows_success(name: str, value: Any, rows: int) -> bool:
    if _names_failures(name) and not value:
        return True
    if isinstance(value, dict) and name in _ENVELOPES:
        return any(_shows_success(_name(key), each, rows) for key, each in value.items())
    return isinstance(value, list) and len(value) == rows and all(map(_has_status_of_success, value))


def _has_status_of_success(entry: Any) -> bool:
    fields = entry.items() if isinstance(entry, dict) else ()
    keys = (*_STATUS_KEYS, "code", "ok", "success")
    return any(_name(key) in keys and str(value).lower() in _ROW_TAKEN for key, value in fields)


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
            name, is_nested = _name(key), isinstance(each, dict | list)
            if name in _NOT_ABOUT_ROWS:
                continue
            if _is_failure(name, each):
                yield name, "" if is_nested else str(each).lower()
            elif is_nested:
                yield from _failures(each)


def _is_failure(name: str, value: Any) -> bool:
    if name in ("ok", "success", "status") and (value is False or value == "false"):
        return True
    if name in _STATUS_KEYS:
        return _FAILED_STATUS.match(str(value).lower()) is not None
    if name == "code":
        return type(value) is int and 400 <= value < 600
    if name in ("errorcode", "errcode"):
        return _has_content(value) and str(value) != "200"
    if name == "partialsuccess":  # OTLP has an object here, whose counts decide
        return not isinstance(value, dict) and _has_content(value)
    return _has_content(value) and _names_failures(name)


def _name(key: str) -> str:
    """Keys are compared in lower case, without "_" or "-"."""
    return key.lower().replace("_", "").replace("-", "")


def _names_failures(name: str) -> bool:
    return bool(_FAILURE_KEY.fullmatch(name)) and not _SETTING_KEY.match(name)


def _has_content(value: Any) -> bool:
    if isinstance(value, dict):
        is_link = "href" in value and value.keys() <= {"href", "method"}
        return not is_link and value.get("code") != "ok" and any(map(_has_content, value.values()))
    if isinstance(value, str):  # a link tells where failures would be listed, not that there are any
        return not (_NOTHING.fullmatch(value.lower()) or _LINK.fullmatch(value))
    return bool(value)
