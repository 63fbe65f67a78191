"""Reading a table's definition from PostgreSQL's catalog."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from forebay.sinks.sql import creating
from forebay.sinks.sql.dialects import LONGEST_POSTGRES_NAME, ascii_lower
from forebay.sinks.sql.postgres.values import psycopgs_own
from forebay.sinks.sql.table import Column, NameRules
from forebay.values import ColumnType, integers

NAMES = NameRules(ascii_lower, lambda name: len(name.encode(errors="replace")) > LONGEST_POSTGRES_NAME)

# Any change to a column rewrites its row of pg_attribute, which gives that row a new xmin.
VERSION = """
    SELECT concat_ws(' ', c.oid, c.relhasrules, c.relrowsecurity,
        (SELECT sum(xmin::text::bigint) FROM pg_attribute WHERE attrelid = c.oid),
        (SELECT count(*) FROM pg_trigger WHERE tgrelid = c.oid))
    FROM pg_class c WHERE c.oid = to_regclass({name})"""

TABLE = """
    SELECT c.relname, n.nspname, c.relkind IN ('r', 'p') AND NOT (c.relhasrules OR c.relrowsecurity),
        EXISTS (SELECT FROM pg_trigger WHERE NOT tgisinternal
            AND tgrelid IN (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid)))
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass({name})"""

SCHEMA = "SELECT nspname FROM pg_namespace WHERE nspname = {name}"

# A column's type is followed through domains and arrays, down to a type that is neither.
COLUMNS = """
    WITH RECURSIVE layers (attnum, type, modifier, depth) AS (
        SELECT attnum, atttypid, atttypmod, 0 FROM pg_attribute
        WHERE attrelid = to_regclass({name}) AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, typtypmod, depth + 1
        FROM layers JOIN pg_type ON oid = type WHERE typtype = 'd' OR typoutput = 'array_out'::regproc
    )
    SELECT attname, array_agg(typname::text ORDER BY depth) FILTER (WHERE typtype <> 'd'),
        bool_or(typcategory IN ('S', 'E')), max(modifier),
        NOT (attnotnull OR bool_or(typnotnull AND depth = 0)),
        atthasdef OR attidentity <> '' OR bool_or(typdefault IS NOT NULL AND depth = 0),
        attgenerated <> '' OR attidentity = 'a', col_description(attrelid, attnum),
        attnotnull AND (attidentity <> '' OR EXISTS (SELECT FROM pg_attrdef
            WHERE (adrelid, adnum) = (attrelid, attnum) AND pg_get_expr(adbin, adrelid) ~ '^nextval')),
        current_setting('TimeZone')
    FROM pg_attribute JOIN layers USING (attnum) JOIN pg_type ON pg_type.oid = type
    WHERE attrelid = to_regclass({name})
    GROUP BY attrelid, attnum, attname, attnotnull, atthasdef, attidentity, attgenerated ORDER BY attnum"""

UNIQUE = """
    SELECT ARRAY(SELECT attname::text FROM pg_attribute
        WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1]))
    FROM pg_index
    WHERE indrelid = to_regclass({name}) AND indisunique AND indpred IS NULL AND indexprs IS NULL"""

TYPES = {
    "boolean": "bool",
    "integer": "int8",
    "float": "float8",
    "decimal": "numeric",
    "text": "text",
    "bytes": "bytea",
    "json": "jsonb",
    creating.UNDECIDED: "text",
    **{kind: kind for kind in ("date", "time", "timestamp", "timestamptz", "interval", "uuid")},
}
"""What `create=True` declares for each kind."""

_COLUMN_TYPES = {
    "int2": ColumnType("integer", limits=integers(16)),
    "int4": ColumnType("integer", limits=integers(32)),
    "int8": ColumnType("integer", limits=integers(64)),
    "numeric": ColumnType("decimal"),
    "money": ColumnType("decimal"),
    "float4": ColumnType("float", bits=32),
    "float8": ColumnType("float"),
    "bool": ColumnType("boolean"),
    "name": ColumnType("text", size=63),
    "char": ColumnType("text", size=1),
    "bytea": ColumnType("bytes", hex_text=True),
    "json": ColumnType("json"),
    "jsonb": ColumnType("json"),
    "date": ColumnType("date"),
    "time": ColumnType("time", limits=(timedelta(0), timedelta(days=1))),
    "timetz": ColumnType("timetz"),
    "timestamp": ColumnType("timestamp"),
    "timestamptz": ColumnType("timestamptz"),
    "interval": ColumnType("interval"),
    "uuid": ColumnType("uuid"),
    # The types of pgvector and PostGIS
    **dict.fromkeys(["vector", "halfvec", "geometry", "geography"], ColumnType("other", reads_json=True)),
}
"""By the server's name for a type. A type that is not here takes only text."""

_CLOCK = r"\d\d:\d\d:\d\d(\.\d+)?"
_DATE_TEXT = r"-?infinity|\d{{4}}-\d\d-\d\d{0} BC|\d{{5,7}}-\d\d-\d\d{0}"
_ARRAY_TEXT = r'\{{(?:[{{}},"]|NULL|-?infinity|{0})++'
_OWN_TEXT = {
    "money": r"-?\$\d{1,3}(,\d{3})*\.\d\d",
    "date": _DATE_TEXT.format(""),
    "timestamp": _DATE_TEXT.format(f" {_CLOCK}"),
    "timestamptz": _DATE_TEXT.format(rf" {_CLOCK}[+-][\d:]+"),
    "_date": _ARRAY_TEXT.format(r"\d{4}-\d\d-\d\d"),
    "_time": _ARRAY_TEXT.format(_CLOCK),
    "_timestamp": _ARRAY_TEXT.format(rf"\d{{4}}-\d\d-\d\d {_CLOCK}"),
}
"""By type: text that the server exports and cannot misread, and that `fit` would otherwise refuse."""
_LENGTH_HEADER = 4  # which a varchar's modifier includes


def column_from(row: Any, *, ordinary: bool) -> Column:
    """A row of `COLUMNS`. What is behind a view may have a default that the view does not show."""
    name, [*arrays, base], is_text, modifier, nullable, has_default, generated, comment, numbered, zone = row
    described = replace(
        _COLUMN_TYPES.get(base) or ColumnType("text" if is_text else "other"),
        name=base,
        takes_nul=False,
        zone=_zone(zone),
        reads_text=True,
        own_text=_own_text(base),
        own=psycopgs_own,
    )
    if base in ("varchar", "bpchar") and modifier >= 0:
        described = replace(described, size=modifier - _LENGTH_HEADER)
    for array in reversed(arrays):
        described = replace(
            described, kind="array", name=array, size=None, own_text=_own_text(array), element=described
        )
    return Column(
        name,
        described,
        nullable=nullable,
        has_default=has_default or not ordinary,
        generated=generated,
        numbered=numbered,
        made_as=creating.made_as(comment, described.name if modifier < 0 else "", TYPES),
    )


def _own_text(type_name: str) -> re.Pattern[str] | None:
    return re.compile(_OWN_TEXT[type_name], re.ASCII) if type_name in _OWN_TEXT else None


def _zone(name: str) -> tzinfo | None:
    """The session's zone. None if its clocks never change, or Python does not know it."""
    with suppress(LookupError, ValueError, OSError):
        if (zone := ZoneInfo(name)).utcoffset(None) is None:
            return zone
    return None
