"""What PostgreSQL's errors mean. psycopg's classes do not say, so this goes by SQLSTATE."""

from __future__ import annotations

import re

import psycopg

from forebay.errors import BadItem, Broken, ForebayError, Unavailable
from forebay.sinks.sql.session import Refused, Strained

_PASSING = ("08", "25006", "25P03", "25P04", "40", "53", "55006", "55P03", "57", "58")
_STRAINED = ("53200", "57014")  # out of memory, or of time
# 21000 is one key twice in an upsert, spelt in two ways: the split parts them, and no row is blamed.
_BAD_ROW = ("21000", "22", "23", "44", "54000", "P0001")
_BROKEN = ("0A", "28", "3D", "3F", "42", "55", "XX")
# A failure to connect has no SQLSTATE, only the server's or libpq's words.
_REFUSED_ENTRY = re.compile(
    "authentication|password|does not exist|no such (database|user)|pg_hba|not permitted|permission denied"
    "|certificate|SSL was required|invalid .* value|startup parameter|service .* not found"
)
_QUOTED = re.compile('["«»„].*["«»“]', re.DOTALL)
_COPY_COLUMN = re.compile(r", line \d+, column (.+?): ")


def failure_to_connect(text: str) -> ForebayError:
    if _REFUSED_ENTRY.search(text):
        return Broken(f"{text}; check the URL's user, password and database")
    return Unavailable(text)


def meaning(error: psycopg.Error) -> ForebayError:
    state, details = error.sqlstate, error.diag
    if state is None:
        text = " ".join(str(error).split())
        return BadItem(text) if isinstance(error, psycopg.DataError) else Unavailable(text)

    text = details.message_primary or ""
    if state.startswith("22"):
        column = _COPY_COLUMN.search(details.context or "")
        text = (f'column "{column[1]}": ' if column else "") + _QUOTED.sub("...", text)
    text = f"{text} (SQLSTATE {state})"
    # No partition for the row, or no policy that allows it: that may well be so for every row.
    if (state == "23514" and not details.constraint_name) or (
        state == "42501" and details.source_function == "ExecWithCheckOptions"
    ):
        return Refused(text)
    if state in _STRAINED:
        return Strained(text)
    if state == "42P10":
        return Broken(f"{text}; add a unique index on the columns of key=")
    for states, kind in ((_PASSING, Unavailable), (_BAD_ROW, BadItem), (_BROKEN, Broken)):
        if state.startswith(states):
            return kind(text)
    return Refused(text)
