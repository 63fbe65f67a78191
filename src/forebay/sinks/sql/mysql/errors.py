"""What PyMySQL's errors mean, where the error number alone does not say."""

from __future__ import annotations

import re
from collections.abc import Collection

import pymysql

from forebay.errors import BadItem, Broken, SinkError, Unavailable
from forebay.model.spelling import spell
from forebay.recognition import mysql_numbers
from forebay.sinks.sql.backend import about_column, unexplained

_MANY_ROWS = 1242
_TLS_REFUSED = re.compile("certificate|SSL is required", re.IGNORECASE)
# MySQL 8's default login needs cryptography unless it is over TLS, and MariaDB's ed25519 needs PyNaCl.
_LOGIN_PACKAGES = {"cryptography": "cryptography", "nacl": "PyNaCl"}


def _parts(error: Exception) -> tuple[int, str]:
    match error.args:
        case (int(number), str(text)) if isinstance(error, pymysql.Error):
            return number, text
    return 0, str(error)


def failure_to_connect(error: Exception, detail: str) -> SinkError:
    if not isinstance(error, pymysql.Error):
        for word, package in _LOGIN_PACKAGES.items():
            if word in detail.lower():
                return Broken(f"this server's way of logging in needs a package; pip install {package}")
    if _TLS_REFUSED.search(detail):
        message = "the server's TLS certificate is missing or not trusted; check ssl_ca and the host's name"
        return Broken(message, detail=detail)
    number, _ = _parts(error)
    code, known = str(number) if number else None, mysql_numbers.meaning(number)
    if isinstance(known, Unavailable) or (number == 0 and isinstance(error, pymysql.Error)):
        return Unavailable("cannot connect to the database", code=code, detail=detail)
    message = "cannot log in; check the URL's user, password, database and parameters"
    return Broken(message, code=code, detail=detail)


def meaning(error: pymysql.Error, columns: Collection[str]) -> SinkError | None:
    """`columns` are the table's. One is named only if it is among them, so no value can pass for one."""
    number, text = _parts(error)
    if number == 0 and isinstance(error, pymysql.ProgrammingError):
        return None  # PyMySQL was misused, or could not encode a value
    if number == 0:
        return Unavailable("the connection to the database failed", detail=text)
    if number == _MANY_ROWS and columns:  # see MySQLTable._on_duplicate
        return BadItem(
            f"a row repeats a unique value, other than {spell('key=')}, that belongs to another row"
        )
    known = mysql_numbers.meaning(number, text) or unexplained(str(number), text)
    if isinstance(known, BadItem):
        for name in columns:
            if re.search(rf"(?i)(column|field|constraint) (\S*[`'.])?{re.escape(name)}[`'] ", text):
                return about_column(known, name)
    return known
