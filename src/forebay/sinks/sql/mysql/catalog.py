"""Reading a table's definition from MySQL or MariaDB."""

from __future__ import annotations

import re
from typing import Any

from forebay.sinks.sql import creating
from forebay.sinks.sql.table import Column, Kind

ENGINE = (
    "SELECT table_name, engine, transactions FROM information_schema.tables "
    "LEFT JOIN information_schema.engines USING (engine) "
    "WHERE table_schema = {schema} AND table_name = {table}"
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

_GROUPS: dict[Kind, str] = {
    "integer": "tinyint smallint mediumint int bigint year bit",
    "decimal": "decimal",
    "float": "float double",
    "text": "char varchar tinytext text mediumtext longtext enum set",
    "bytes": "binary varbinary tinyblob blob mediumblob longblob",
    "json": "json",
    "date": "date",
    "time": "time",
    "timestamp": "datetime",
    "timestamptz": "timestamp",
}
_KINDS = {name: kind for kind, names in _GROUPS.items() for name in names.split()}
_DECLARED = re.compile(r"(\w+)(?:\((.*)\))?", re.DOTALL)
_MEMBER = re.compile(r"'((?:[^']|'')*)'")
_TEXT_SIZES = {"tinytext": 255, "text": 65_535}


def column_from(row: Any, definition: str, json_text: bool) -> Column:
    """A row of SHOW FULL COLUMNS. `definition` is what SHOW CREATE TABLE gives."""
    name, declared, _, nullable, _, default, extra, _, comment = (
        field.decode() if isinstance(field, bytes) else field for field in row
    )
    parts = _DECLARED.match(declared)
    assert parts is not None
    base, arguments = parts[1], parts[2] or ""
    kind = "boolean" if declared.startswith("tinyint(1)") else _KINDS.get(base, "other")
    # In MariaDB, JSON is a name for LONGTEXT with this check.
    is_mariadb_json = f"CHECK (json_valid(`{name.replace('`', '``')}`))" in definition
    made_as = creating.made_as(
        comment, "json" if is_mariadb_json else declared.replace("bigint(20)", "bigint"), TYPES
    )
    if is_mariadb_json:
        kind = "json_text" if json_text and not made_as else "json"
    members = _MEMBER.findall(arguments) if base in ("enum", "set") else []
    draws_a_number = "auto_increment" in extra
    return Column(
        name,
        kind,
        base,
        nullable=nullable == "YES" or draws_a_number,
        # In the session's mode, DEFAULT would put 0 in an AUTO_INCREMENT column, where NULL draws a number.
        has_default=default is not None and not draws_a_number,
        generated="VIRTUAL GENERATED" in extra or "STORED GENERATED" in extra,
        size=int(arguments) if base in ("char", "varchar") else _TEXT_SIZES.get(base),
        choices=tuple(member.replace("''", "'").replace("\\\\", "\\") for member in members),
        numbered=draws_a_number,
        made_as=made_as,
    )
