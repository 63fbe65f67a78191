"""What psycopg's errors mean, where the SQLSTATE alone does not say."""

from __future__ import annotations

import re
from collections.abc import Iterable

import psycopg

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable
from forebay.recognition import sqlstate
from forebay.rows import shown
from forebay.sinks.sql.backend import about_column, unexplained

# A failure to connect has no SQLSTATE, only the server's or libpq's words.
_LOGIN_REFUSED = re.compile(
    "authentication|password|does not exist|no such (database|user)|pg_hba|not permitted|permission denied"
    "|certificate|SSL was required|invalid .* value|startup parameter|service .* not found"
)
_PROTOCOL_VIOLATION = "08P01"  # in a COPY, a binary value for a column whose type has changed


def failure_to_connect(detail: str) -> SinkError:
    if _LOGIN_REFUSED.search(detail):
        return Broken("cannot log in; check the URL's user, password, database and parameters", detail=detail)
    return Unavailable("cannot connect to the database", detail=detail)


def meaning(error: psycopg.Error, message: str, columns: Iterable[str]) -> SinkError | None:
    """`message` is the SQL that drew the error, and `columns` are those that it gave values for."""
    state, report = error.sqlstate, error.diag
    if state is None and isinstance(error, psycopg.DataError):  # psycopg could not encode a value
        return Refusal("the driver refused a value", code="value", detail=str(error))
    if state is None and isinstance(error, psycopg.ProgrammingError | psycopg.NotSupportedError):
        return None  # psycopg was misused, or given a value of an unknown type
    if state is None:
        return Unavailable("the connection to the database failed", detail=" ".join(str(error).split()))
    detail = ": ".join(filter(None, [report.message_primary, report.message_detail]))
    known = sqlstate.meaning(state, detail)

    # A type's parser may raise nearly any SQLSTATE. If one was reading a value, that value is at fault.
    copied = re.search(r"^COPY .*?, line \d+, column (.*)", report.context or "", re.MULTILINE)
    column = next(
        (name for name in columns if copied and re.match(re.escape(name) + "(:|$)", copied[1])), None
    )
    position = int(report.statement_position or 0)
    in_a_value = column is not None or (position > 0 and message.startswith("E'", position - 1))
    if in_a_value and (state == _PROTOCOL_VIOLATION or not isinstance(known, BadItem | Unavailable)):
        known = Refusal(
            f"a value does not fit its column's type (SQLSTATE {state})", code=state, detail=detail
        )
    # The next two errors may strike every row. So they are plain `SinkError`s, and the batcher finds out
    # whether a row is at fault.
    if state == "42501" and report.source_function == "ExecWithCheckOptions":
        return SinkError("a row-level security policy refuses a row", code=state, detail=detail)
    if state == "23514" and not report.constraint_name:
        return SinkError("the table has no partition for a row", code=state, detail=detail)
    if known is None:
        return unexplained(state, detail)
    if isinstance(known, BadItem) and report.constraint_name:
        known.args = (f"{known}: {shown(report.constraint_name)}",)
    return about_column(known, column or report.column_name) if isinstance(known, BadItem) else known
