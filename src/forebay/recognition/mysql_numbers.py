"""What a MySQL or MariaDB error number means. The drivers' classes and SQLSTATEs say much less."""

from __future__ import annotations

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable

OVER_LIMIT = frozenset({1037, 1041, 1153, 1197, 1206, 1969, 3024})
"""The server ran out of memory, room or time. If it keeps doing so, the batch is too large."""

_DENIED = {1044, 1142, 1143, 1227}
_REPLY_LOST = frozenset({1152, 1158, 1159, 1160, 1161, 1180, 1927, 2006, 2013, 2014, 2055})
_MARIADB_CHECK = 4025  # MySQL uses the number for a tablespace setting, which no write can meet
_WRONG_TYPE = {1265, 1292, 1300, 1366, 1367, 1411, 1416, 1525, 3037, 3643, 3751, 3854, 3988, 6136}
_WRONG_JSON = {3140, 3141, 3144, 3146, 3156, 3158, 3903}
_OUT_OF_RANGE = {1264, 1365, 1441, 1690, 3155, 3616, 3617, 3752, 3904}

_GROUPS: list[tuple[type[SinkError], str, set[int] | frozenset[int]]] = [
    (Unavailable, "the connection to the database failed", _REPLY_LOST | {2002, 2003, 2005, 4031}),
    (Unavailable, "the database is busy or stopping", {1040, 1047, 1053, 1135, 1203, 1226, 1317, 3032}),
    (Unavailable, "another transaction holds a lock, or has changed the table", {1020, 1205, 1213, 1412}),
    (Unavailable, "the transaction clashed with another and was rolled back", {3101}),
    (Unavailable, "the database is read-only", {1290, 1792, 1836, 3989}),
    (Unavailable, "the database is out of disk space", {1021, 1114}),
    (Unavailable, "the statement ran out of memory, room or time", OVER_LIMIT),
    (BadItem, "a row repeats a unique key", {1022, 1062, 1586}),
    (Refusal, "a value does not fit its column's type", _WRONG_TYPE | _WRONG_JSON),
    (Refusal, "a value is too long for its column", {1406, 3907}),
    (Refusal, "a number is out of its column's range", _OUT_OF_RANGE),
    (Refusal, "a row has no value for a NOT NULL column", {1048, 1263, 1364}),
    (Refusal, "a row breaks a foreign key", {1216, 1217, 1451, 1452}),
    (Refusal, "a row fails a check", {3819, _MARIADB_CHECK}),
    (Refusal, "a row is past one of the database's limits", {1117, 1118, 3150, 3151, 3157, 3905, 3906}),
    (Refusal, "a trigger raised an exception", {1644}),
    (Broken, "the database refused the login; check the user and password", {1045, 1130, 1698}),
    (Broken, "the account is locked, or its password has expired", {1820, 1862, 3118}),
    (Broken, "the server requires each table to have a primary key; add one", {3750}),
    (Broken, "permission denied", _DENIED),
    (Broken, "the database does not exist", {1049}),
    (Broken, "a table does not exist", {1146}),
    (Broken, "a column does not exist", {1054}),
    (Broken, "the database does not support the statement", {1064, 1665}),
]
_MEANINGS = {number: (kind, words) for kind, words, numbers in _GROUPS for number in numbers}


def meaning(number: int, detail: str = "") -> SinkError | None:
    """The error for `number`, or None if it says nothing. `detail` is the server's own message."""
    if number not in _MEANINGS:
        return None
    kind, words = _MEANINGS[number]
    error = kind(f"{words} (error {number})", code=str(number), detail=detail)
    error.denied = number in _DENIED
    error.maybe_written = number in _REPLY_LOST
    return error
