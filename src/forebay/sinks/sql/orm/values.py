"""The types to which an ORM's values are fitted.

An ORM passes most values on with little checking, and then it or the database guesses: 1.6 becomes 1 or 2,
a dict becomes its `repr`, and a time loses its offset. A model describes a column for no database in
particular, so this adds the limits of the database in use, and asks for the Python types that an ORM reads.
"""

from __future__ import annotations

import json
from dataclasses import replace
from decimal import Decimal
from typing import Any

from forebay.sinks.sql.mysql.catalog import ORACLES_JSON
from forebay.values import ColumnType, integers

UNSIGNED = "unsigned"
"""The `name` of an integer type that MySQL stores without a sign."""

CUSTOM = ColumnType("any")
"""A type that converts its values by itself."""


def as_stored(declared: ColumnType, vendor: str) -> ColumnType:
    """The type that a model has `declared`, as the database `vendor` stores it."""
    is_postgres, is_sqlite = vendor == "postgresql", vendor == "sqlite"
    column = replace(
        declared,
        finite=not is_postgres,  # SQLite would store NaN as NULL, and MySQL has neither NaN nor infinities
        takes_nul=not is_postgres,
        hex_text=is_postgres,
        element=declared.element and as_stored(declared.element, vendor),
        own=_orm_or_driver_value,
    )
    if is_sqlite:  # SQLite enforces no size, and both ORMs store a decimal there as a float
        limits = integers(64) if column.kind == "integer" else column.limits
        column = replace(column, size=None, bits=64, limits=limits, doubles=True)
    elif column.name == UNSIGNED and column.limits and not is_postgres:
        greatest = 2 * column.limits[1] + 1
        column = replace(column, limits=(-greatest, greatest))  # an amount to add may be negative
    if column.kind == "decimal":
        return replace(column, finish=lambda number: Decimal(str(number)))
    if column.kind == "json":  # the ORM's `json.dumps` will write these values as the other sinks would
        limits = ORACLES_JSON.limits if vendor == "mysql" else None
        return replace(column, doubles=True, limits=limits, finish=json.loads)
    return column


def _orm_or_driver_value(value: Any) -> Any:
    """`value`, if it is one of Django's expressions or a library's own value, such as `JSON.NULL`.

    Not so SQLAlchemy's expressions, which have `compile`: as a parameter, one would be stored as its text.
    """
    kind = type(value)
    if kind.__module__.startswith(("sqlalchemy.", "psycopg", "asyncpg")):
        return None if hasattr(kind, "compile") else value
    return value if hasattr(kind, "resolve_expression") else None
