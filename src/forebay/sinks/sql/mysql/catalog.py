"""Reading a table's definition from MySQL or MariaDB."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from typing import Any

from forebay.sinks.sql import creating
from forebay.sinks.sql.table import Column, NameRules
from forebay.values import ColumnType, integers

NAMES = NameRules(str.lower, lambda name: len(name) > 64)

WAS_SKIPPED = "CONVERT_TZ(CONVERT_TZ('{local}', {zone}, '+00:00'), '+00:00', {zone}) <> '{local}'"
"""True of a local time that the clocks skipped. Only the server knows its zone, which may have no name."""

ENGINE = (
    "SELECT table_name, engine, transactions FROM information_schema.tables "
    "LEFT JOIN information_schema.engines USING (engine) "
    "WHERE table_schema = {schema} AND table_name = {table}"
)
TRIGGERS = (
    "SELECT 1 FROM information_schema.triggers "
    "WHERE event_object_schema = {schema} AND event_object_table = {table} LIMIT 1"
)
UNIQUE = (
    "SELECT index_name, column_name FROM information_schema.statistics "
    "WHERE table_schema = {schema} AND table_name = {table} AND NOT non_unique"
)

TYPES = {
    "boolean": "tinyint(1)",
    "integer": "bigint",
    "float": "double",
    "decimal": "decimal(65,30)",
    "text": "longtext",
    "bytes": "longblob",
    "json": "json",
    "date": "date",
    "time": "time(6)",
    "timestamp": "datetime(6)",
    "timestamptz": "datetime(6)",  # in UTC, since TIMESTAMP ends in 2038
    "interval": "decimal(20,6)",  # seconds, since TIME ends at 35 days
    "uuid": "char(36)",
    creating.UNDECIDED: "longtext",
}
"""What `create=True` declares for each kind."""

AS_TEXT = {
    "boolean": "CASE BINARY {0} WHEN '1' THEN 'true' WHEN '0' THEN 'false' ELSE {0} END",
    "decimal": "IF({0} RLIKE '^-?[0-9]+[.][0-9]{{30}}$', REGEXP_REPLACE({0}, '[.]?0*$', ''), {0})",
    "time": "IF({0} LIKE '__:__:__.000000', LEFT({0}, 8), {0})",
    **{
        kind: "IF({0} LIKE '____-__-__ __:__:__.______', "
        f"CONCAT(REPLACE(REPLACE({{0}}, ' ', 'T'), '.000000', ''), '{offset}'), {{0}})"
        for kind, offset in [("timestamp", ""), ("timestamptz", "+00:00")]
    },
}
"""For a column that was widened to text: the server's spelling of each value, changed to the sink's."""

YEAR = ColumnType("integer", "year", limits=(1901, 2155))
"""The server would take 26 for 2026."""
ORACLES_JSON = ColumnType("json", doubles=True, limits=(-(2**63), 2**64 - 1))
"""Oracle's MySQL keeps each number inside JSON as a 64-bit integer or a float. MariaDB keeps the text."""

_LONGEST_TIME = timedelta(hours=839) - timedelta.resolution
_COLUMN_TYPES = {
    # The server checks the range of an integer, since an amount to add may be negative in an UNSIGNED column.
    **dict.fromkeys(["tinyint", "smallint", "mediumint", "int", "bigint"], ColumnType("integer")),
    "bit": ColumnType("integer", limits=integers(64, signed=False)),
    "year": YEAR,
    "decimal": ColumnType("decimal", finite=True),
    "float": ColumnType("float", bits=32, finite=True),
    "double": ColumnType("float", finite=True),
    **dict.fromkeys(["char", "varchar", "mediumtext", "longtext", "enum"], ColumnType("text")),
    "tinytext": ColumnType("text", size=255),
    "text": ColumnType("text", size=65_535),
    "set": ColumnType("set"),
    **dict.fromkeys(
        ["binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"], ColumnType("bytes")
    ),
    "json": ORACLES_JSON,
    "date": ColumnType("date"),
    "time": ColumnType("time", limits=(-_LONGEST_TIME, _LONGEST_TIME)),
    "datetime": ColumnType("timestamp"),
    "timestamp": ColumnType("timestamptz"),
    "uuid": ColumnType("uuid"),
}
"""By the server's name for a type. A type that is not here takes only text."""

_DECLARED = re.compile(r"(\w+)(?:\((.*)\))?", re.DOTALL)
_MEMBER = re.compile(r"'((?:[^']|'')*)'")


def fixed_zone(minutes: int) -> tuple[timezone, str]:
    """A session's zone for that offset, and its name in SQL. MariaDB takes no offset past +13:00."""
    zone = timezone(timedelta(minutes=min(minutes, 13 * 60)))
    return zone, datetime.now(zone).isoformat()[-6:]


def quarter_hour(moment: datetime) -> datetime:
    """The start of the quarter of an hour. No zone's clocks change within one."""
    return moment.replace(minute=moment.minute // 15 * 15, second=0, microsecond=0)


def column_from(row: Any, definition: str, json_text: bool) -> Column:
    """A row of SHOW FULL COLUMNS. `definition` is what SHOW CREATE TABLE gives."""
    name, declared, _, nullable, _, default, extra, _, comment = (
        field.decode() if isinstance(field, bytes) else field for field in row
    )
    # In MariaDB, JSON is a name for LONGTEXT with this check. In Oracle's MySQL, `create=True` uses LONGTEXT.
    has_json_check = f"CHECK (json_valid(`{name.replace('`', '``')}`))" in definition
    is_json_in_text = has_json_check or (declared, comment) == ("longtext", f"{creating.COMMENT}json")
    described = ColumnType("json") if is_json_in_text else _column_type(declared)
    # `create=True` makes a VARCHAR in place of a LONGTEXT for a column of the key.
    as_made = "longtext" if declared.startswith("varchar") else declared.replace("bigint(20)", "bigint")
    made_as = creating.made_as(comment, "json" if is_json_in_text else as_made, TYPES)
    draws_a_number = "auto_increment" in extra
    return Column(
        name,
        replace(described, json_text=json_text and not made_as),
        nullable=nullable == "YES" or draws_a_number,
        # In the session's mode, DEFAULT would put 0 in an AUTO_INCREMENT column, where NULL draws a number.
        has_default=default is not None and not draws_a_number,
        generated="VIRTUAL GENERATED" in extra or "STORED GENERATED" in extra,
        numbered=draws_a_number,
        made_as=made_as,
    )


def _column_type(declared: str) -> ColumnType:
    if declared.startswith("tinyint(1)"):  # BOOLEAN is a name for this small integer
        return ColumnType("boolean", "tinyint", limits=(-128, 255))
    parts = _DECLARED.match(declared)
    assert parts is not None
    base, arguments = parts[1], parts[2] or ""
    described = replace(_COLUMN_TYPES.get(base, ColumnType("other")), name=base)
    if base in ("char", "varchar", "binary", "varbinary"):
        return replace(described, size=int(arguments))
    if base in ("enum", "set"):
        members = (member.replace("''", "'").replace("\\\\", "\\") for member in _MEMBER.findall(arguments))
        return replace(described, choices=tuple(members))
    return described
