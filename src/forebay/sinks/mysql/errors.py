"""What MySQL's and MariaDB's errors mean. PyMySQL's classes do not say, so this goes by number."""

from __future__ import annotations

import re

import pymysql

from forebay.errors import BadItem, Broken, ForebayError, Unavailable
from forebay.sinks.sql.session import Refused, Strained

_BUSY = {1040, 1053, 1203, 1205, 1213, 1226, 1317}
_READ_ONLY = {1290, 1792, 1836}
_CUT_OFF = {1152, 1158, 1159, 1160, 1161, 1180, 1927, 2002, 2003, 2006, 2013, 2014, 2055, 4031}
_STRAINED = {1037, 1041, 1153, 1197, 1969, 3024}  # out of memory, of room or of time
_BAD_VALUE = {1264, 1265, 1292, 1366, 1367, 1406, 1411, 1416, 1690, 3140}
_BAD_ROW = _BAD_VALUE | {1048, 1062, 1118, 1263, 1364, 1365, 1451, 1452, 1586, 1644, 3819}
_BROKEN = {1021, 1044, 1045, 1049, 1054, 1064, 1114, 1130, 1142, 1143, 1146, 1665, 1698}
_MARIADB_CHECK = 4025  # MySQL has another use for the number
_MANY_ROWS = 1242

_VALUE = re.compile(r"(?<=entry )'.*'(?= for key)|(?<=value: )'.*'|(?<=range in )'.*'", re.DOTALL)
_VALUE_BEFORE_COLUMN = re.compile(r"(?<=value: )'.*'(?= for (column|function))", re.DOTALL)


def _parts(error: Exception) -> tuple[int, str]:
    match error.args:
        case (int(number), str(text)) if isinstance(error, pymysql.Error):
            return number, text or "the connection is closed"
    return 0, str(error)


def failure_to_connect(error: Exception, text: str) -> ForebayError:
    number, _ = _parts(error)
    passing = number in _BUSY | _CUT_OFF or (number == 0 and isinstance(error, pymysql.Error))
    if passing and "certificate" not in text:
        return Unavailable(text)
    return Broken(f"{text}; check the URL's user, password, database and parameters")


def meaning(error: pymysql.Error, *, mariadb: bool) -> ForebayError:
    number, text = _parts(error)
    text, found = _VALUE_BEFORE_COLUMN.subn("...", text)
    text = f"{text if found else _VALUE.sub('...', text)} (error {number})"
    if number == 0 or number in _BUSY | _READ_ONLY | _CUT_OFF:
        return Unavailable(text)
    if number in _STRAINED:
        return Strained(text)
    if number in _BAD_ROW or (mariadb and number == _MARIADB_CHECK):
        return BadItem(text)
    if number == _MANY_ROWS:  # see MySQLSession._on_duplicate
        return BadItem("a row repeats a unique value, other than key=, that belongs to another row")
    return Broken(text) if number in _BROKEN else Refused(text)
