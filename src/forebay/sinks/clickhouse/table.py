"""A ClickHouse table as the server describes it, and rows encoded for it in the Native format.

Native is binary, so the server parses no text: its parsers alter values in ways that vary by version. Each
block of the format names its columns with their types. So a column that a block leaves out takes its default,
and the server refuses a block whose types are no longer the table's.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from forebay.errors import Refusal
from forebay.rows import as_mapping
from forebay.sinks.clickhouse.types import ColumnEncoding, column_for, insert_context
from forebay.sinks.connections import driver
from forebay.values import naming_column

_MOST_KEYS_NAMED = 20


class NativeEncoder:
    """Encodes rows for the insertable columns of one table, as they were when this object was made."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name
        self.columns: dict[str, ColumnEncoding] = {}
        self._without_default: list[str] = []
        self._by_lower_case: dict[str, list[str]] = {}
        answer = client.raw_query(f"DESCRIBE TABLE {name}", fmt="JSONEachRow")
        for column in map(json.loads, answer.splitlines()):
            if column["default_type"] not in ("ALIAS", "MATERIALIZED"):
                declared = re.sub(r"(?<=\()\n *|\n *(?= )", "", column["type"])  # a long type comes in lines
                self.columns[column["name"]] = column_for(declared, client.server_tz)
                self._by_lower_case.setdefault(column["name"].lower(), []).append(column["name"])
                if not column["default_type"]:
                    self._without_default.append(column["name"])

    def types(self) -> dict[str, str]:
        return {name: column.declared for name, column in self.columns.items()}

    def fit(self, row: Any) -> dict[str, Any]:
        """`row` with the values that `encode` takes.

        Raises:
            Refusal: A key has no column, or a column would alter its value.
        """
        fields, columns, fitted = as_mapping(row), self.columns, {}
        if not fields.keys() <= columns.keys():
            fields = {self._spelt(key): value for key, value in fields.items()}
            if len(fields) < len(as_mapping(row)):
                raise Refusal("two keys of a row differ only in case; rename one", code="key")
        for key, value in fields.items():
            if key not in columns:
                unknown = [f"{key!r:.100}" for key in fields if key not in columns]
                named = ", ".join(unknown[:_MOST_KEYS_NAMED]) + ", ..." * (len(unknown) > _MOST_KEYS_NAMED)
                raise Refusal(f"table {self._name} has no column {named} to insert into; add it", code="key")
            try:
                fitted[key] = columns[key].encode(value)
            except Refusal as error:
                raise naming_column(error, key) from None
        return fitted

    def _spelt(self, key: Any) -> Any:
        """The one column that `key` names in some letter case, or else `key`."""
        alike = self._by_lower_case.get(str(key).lower(), [])
        return alike[0] if len(alike) == 1 else key

    def statement(self, rows: Sequence[dict[str, Any]]) -> str:
        given = set().union(*rows)
        names = [name for name in self.columns if name in given or not given]
        return f"INSERT INTO {self._name} ({','.join(map(quote, names))}) FORMAT Native"

    def encode(self, rows: Sequence[dict[str, Any]]) -> bytes:
        """Fitted rows in their order, as one block for each run of rows that have the same keys."""
        write_size = driver("clickhouse_connect.driver.common", "clickhouse").write_leb128
        data, context = bytearray(), insert_context()
        if defaults := self._type_defaults(rows):
            rows = [defaults | row for row in rows]
        for keys, group in groupby(rows, dict.keys):
            run = list(group)
            columns = [(key, self.columns[key].sent_as, [row[key] for row in run]) for key in keys]
            # A block must have a column, so empty rows get one that the server skips.
            columns = columns or [("forebay filler", column_for("UInt8", None).sent_as, [0] * len(run))]
            write_size(len(columns), data)
            write_size(len(run), data)
            for name, sent_as, values in columns:
                for text in name.encode(), sent_as.name.encode():
                    write_size(len(text), data)
                    data += text
                sent_as.write_column(values, data, context)
        return bytes(data)

    def _type_defaults(self, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The value for each column with no DEFAULT that only some of `rows` give.

        Left to the server, an Enum would get 0 even if that is not a member. It also makes for fewer blocks.
        """
        sometimes = set().union(*rows) - set(rows[0]).intersection(*rows)
        names, defaults = [name for name in self._without_default if name in sometimes], {}
        if names:
            query = "SELECT " + ", ".join(f"defaultValueOfTypeName(%s) AS v{i}" for i in range(len(names)))
            types, iso = [self.columns[name].declared for name in names], {"date_time_output_format": "iso"}
            values = json.loads(self._client.raw_query(query, types, iso, fmt="JSONCompactEachRow"))
            for name, value in zip(names, values, strict=True):
                with suppress(Refusal):
                    defaults[name] = self.columns[name].encode(value)
        return defaults


def deduplicates(client: Any, table: str) -> bool:
    """Whether the table drops an insert whose token it has seen. False if the server will not say."""
    *database, name = table.split(".", 1)
    try:
        # Each family of engines has a window of its own, and ignores the other's.
        found = client.raw_query(
            "SELECT engine, engine_full, "
            "(SELECT CAST(groupArray((name, value)), 'Map(String, String)') FROM system.merge_tree_settings "
            "WHERE endsWith(name, 'replicated_deduplication_window')) AS defaults "
            f"FROM system.tables WHERE name = %s AND database = {'%s' if database else 'currentDatabase()'}",
            [name, *database],
            fmt="JSONEachRow",
        )
    except driver("clickhouse_connect.driver.exceptions", "clickhouse").Error:
        return False
    return any(_has_window(**json.loads(line)) for line in found.splitlines())


def _has_window(engine: str, engine_full: str, defaults: dict[str, str]) -> bool:
    replicated = engine.startswith(("Replicated", "Shared"))
    setting = "replicated_deduplication_window" if replicated else "non_replicated_deduplication_window"
    own = re.search(rf"\b{setting} = '?(\d+)", engine_full.rpartition(" SETTINGS ")[2])
    return engine.endswith("MergeTree") and int(own[1] if own else defaults.get(setting, 0)) > 0


def quote(name: str) -> str:
    # The driver's own quoting lets through a name that looks quoted already.
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
