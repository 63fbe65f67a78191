"""What a SQL Server error number means.

pymssql calls nearly every error an `OperationalError`, and ODBC gives most of them the SQLSTATE 42000.
"""

from __future__ import annotations

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable

_DENIED = 229
_REPLY_LOST = {596, 6005, 40197}

_GROUPS: list[tuple[type[SinkError], str, set[int]]] = [
    (Unavailable, "the database ended the session", _REPLY_LOST),
    (Unavailable, "the database is busy or starting", {701, 10928, 10929, 40501, 40613}),
    (Unavailable, "another transaction holds a lock", {1205, 1222}),
    (Unavailable, "the database is read-only", {3906}),
    (Unavailable, "the database is out of disk space", {1105, 9002}),
    (BadItem, "a row repeats a unique key", {2601, 2627}),
    (Refusal, "a value does not fit its column's type", {241, 242, 245, 8114}),
    (Refusal, "a value is too long for its column", {2628, 8152}),
    (Refusal, "a number is out of its column's range", {220, 8115}),
    (Refusal, "a row has no value for a NOT NULL column", {515}),
    (Refusal, "a row breaks a foreign key or fails a check", {547}),
    (Broken, "permission denied", {_DENIED}),
    (Broken, "a table does not exist", {208}),
    (Broken, "a column does not exist", {207}),
]
_MEANINGS = {number: (kind, words) for kind, words, numbers in _GROUPS for number in numbers}


def meaning(number: int) -> SinkError | None:
    """The error for `number`, or None if it says nothing."""
    if number not in _MEANINGS:
        return None
    kind, words = _MEANINGS[number]
    error = kind(f"{words} (error {number})", code=str(number))
    error.denied = number == _DENIED
    error.maybe_written = number in _REPLY_LOST
    return error
