"""What a SQLSTATE means. PostgreSQL's drivers report one, and their exception classes say much less."""

from __future__ import annotations

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable

OVER_LIMIT = frozenset({"53200", "57014"})
"""The server ran out of memory or time. If it keeps doing so, the batch is too large."""

_REPLY_LOST = frozenset({"08000", "08003", "08006", "08007", "08S01", "40003", "57P01", "57P02"})

# States that do not say who is at fault. PostgreSQL uses the last three both for a bad statement and for a
# bad value of ltree, tsquery, jsonpath or hstore. ODBC drivers give 42000 to any error with no other state.
_AMBIGUOUS = frozenset({"42000", "42601", "42622", "XX000"})

# By state, or else by its class, which is the first two characters.
_MEANINGS: dict[str, tuple[type[SinkError], str]] = {
    "08": (Unavailable, "the connection to the database failed"),
    "0A": (Broken, "the database does not support the statement"),
    "21000": (Refusal, "one statement would change the same row twice"),
    "22": (Refusal, "a value does not fit its column's type"),
    "22001": (Refusal, "a value is too long for its column"),
    "22003": (Refusal, "a number is out of its column's range"),
    "23": (Refusal, "a row breaks a constraint"),
    "23502": (Refusal, "a row has no value for a NOT NULL column"),
    "23503": (Refusal, "a row breaks a foreign key"),
    "23505": (BadItem, "a row repeats a unique key"),
    "23514": (Refusal, "a row fails a check, or has no partition"),
    "25006": (Unavailable, "the database is read-only"),
    "25P03": (Unavailable, "the transaction timed out"),
    "25P04": (Unavailable, "the transaction timed out"),
    "28": (Broken, "the database refused the login; check the user and password"),
    "3D": (Broken, "the database does not exist"),
    "3F": (Broken, "the schema does not exist"),
    "40": (Unavailable, "the transaction clashed with another and was rolled back"),
    "42": (Broken, "the statement does not match the database's schema"),
    "42501": (Broken, "permission denied"),
    "42703": (Broken, "a column does not exist"),
    "42P01": (Broken, "a table does not exist"),
    "42P10": (Broken, "no unique index matches the key; add one"),
    "44": (Refusal, "a row fails a view's check"),
    "53": (Unavailable, "the database is out of disk space, memory or connections"),
    "54": (Refusal, "a row is past one of the database's limits"),
    "55": (Broken, "the table is not in a state to take rows"),
    "55006": (Unavailable, "the table is in use"),
    "55P03": (Unavailable, "another transaction holds a lock"),
    "57": (Unavailable, "the database is starting or stopping"),
    "57014": (Unavailable, "the statement timed out or was cancelled"),
    "58": (Unavailable, "the database cannot read or write its files"),
    "P0001": (Refusal, "a trigger or function raised an exception"),
    "XX": (Broken, "the database's data is damaged"),
}


def meaning(state: str, detail: str = "") -> SinkError | None:
    """The error for `state`, or None if it says nothing. `detail` is the server's own message."""
    known = _MEANINGS.get(state) or _MEANINGS.get(state[:2])
    if known is None or state in _AMBIGUOUS:
        return None
    kind, words = known
    error = kind(f"{words} (SQLSTATE {state})", code=state, detail=detail)
    error.denied = state == "42501"
    error.maybe_written = state in _REPLY_LOST
    return error
