"""Finds the SQLSTATE or error number in a database driver's error."""

from __future__ import annotations

import re
from typing import NamedTuple

from forebay.errors import Refusal, SinkError
from forebay.recognition import mysql_numbers, sql_server_numbers, sqlite_codes, sqlstate
from forebay.recognition.attributes import attribute, class_names, entry, message

_REFUSALS = ("IntegrityError", "DataError")
_DB_API_CLASSES = {"DatabaseError", "InterfaceError", "OperationalError", *_REFUSALS}
_SQLSTATE = re.compile(r"(?=.*[0-9])[0-9A-Z]{5}")
# The last match, since the server's own text comes first and may quote a value.
_ODBC_SQL_SERVER_NUMBER = re.compile(r"(?>.*?\[SQL Server\]).* \((\d{1,9})\) \(SQL\w+\)", re.DOTALL)
_FREETDS_NUMBERS = range(20_000, 21_000)
"""Those of pymssql's own library, such as for a lost connection. The error's class says enough of them."""

# Messages in which the quoted word is sure to be a column's name. In others the word may be a value.
_COLUMN = re.compile(
    r"""column "(\w+)" of relation|(?:Column|Field) '(\w+)' (?:cannot be null|doesn't have a default)"""
    r"|Unknown column '(\w+)' in 'INSERT INTO'|Data too long for column '(\w+)'"
    r"|NOT NULL constraint failed: \w+\.(\w+)$|table \w+ has no column named (\w+)$"
)


class Code(NamedTuple):
    label: str
    """Such as "SQLSTATE 23502". It is safe to log."""
    meaning: SinkError | None


def is_driver_error(error: BaseException) -> bool:
    """Whether its class is one that the DB-API names."""
    return not _DB_API_CLASSES.isdisjoint(class_names(error))


def code_of(error: BaseException) -> Code | None:
    """The code that `error` carries, if any. It outranks the error's class, even if it has no meaning."""
    if isinstance(number := attribute(error, "sqlite_errorcode"), int):
        return Code(f"SQLite code {number}", sqlite_codes.meaning(number, message(error)))
    arguments = attribute(error, "args")
    first = arguments[0] if isinstance(arguments, tuple) and arguments else None
    lineage = " ".join(f"{base.__module__}.{base.__name__}" for base in type(error).__mro__).lower()
    if "pymssql" in lineage and isinstance(first, int) and first > 0 and first not in _FREETDS_NUMBERS:
        return Code(f"error {first}", sql_server_numbers.meaning(first))
    if first == "42000" and (found := _ODBC_SQL_SERVER_NUMBER.match(message(error))):
        return Code(f"error {found[1]}", sql_server_numbers.meaning(int(found[1])))
    if "mysql" in lineage or "mariadb" in lineage:
        for number in (attribute(error, "errno"), first):
            if isinstance(number, int) and number >= 1000:  # the rest are the system's, or mean "none"
                return Code(f"error {number}", mysql_numbers.meaning(number))
    states = [attribute(error, "sqlstate"), attribute(error, "pgcode")]
    if is_driver_error(error):
        states += [first, entry(first, "C")]  # where ODBC drivers and pg8000 keep the SQLSTATE
    for state in states:
        if isinstance(state, str) and len(state) == 5 and _SQLSTATE.fullmatch(state):
            return Code(f"SQLSTATE {state}", sqlstate.meaning(state))
    return None


def column_of(error: BaseException) -> str | None:
    """The column that a driver's error is about, if it names one."""
    if code_of(error) is None:
        return None
    for name in (attribute(attribute(error, "diag"), "column_name"), attribute(error, "column_name")):
        if isinstance(name, str) and name.isprintable():
            return name
    found = _COLUMN.match(text) if error.args and isinstance(text := error.args[-1], str) else None
    return found[found.lastindex or 0] if found else None


def refusal(error: BaseException) -> Refusal | None:
    """For an error with no code, such as a driver raises when it cannot encode a value."""
    for name in class_names(error):
        if name in _REFUSALS:
            return Refusal("the database or its driver refused a row", code=name)
    return None
