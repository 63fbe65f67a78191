"""What the sinks for database servers share."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from forebay.errors import BadItem
from forebay.sinks.sql.table import Block, Column, shown


def split_name(table: str, schema: str | None) -> tuple[str | None, str]:
    """The schema and the table. A dot parts them, unless the schema is given apart."""
    if schema is None and "." in table:
        schema, table = table.split(".", 1)
    if not table or not (schema is None or (isinstance(schema, str) and schema and schema.isprintable())):
        raise ValueError('the table or its schema has no name; write "events" or "schema.events"')
    return schema, table


def in_utc(value: Any) -> datetime | None:
    """A datetime or ISO 8601 text that has an offset, moved to UTC and stripped of it. Otherwise None.

    Into a column with no time zone, a server would drop the offset and keep the digits.
    """
    if isinstance(value, str):
        with suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return value.astimezone(UTC).replace(tzinfo=None)
    return None


def whole(value: float | Decimal, column: Column) -> int:
    """3.0 as 3, for an integer column. Servers differ on the rest: some would round it."""
    with suppress(ArithmeticError):
        if -(2**64) < value < 2**64 and value == int(value):
            return int(value)
    raise unfit("a fraction, or a number out of range", column)


def unfit(what: str, column: Column) -> BadItem:
    return BadItem(f"column {shown(column.name)} cannot hold {what}; convert it before the put")


def literals(block: Block, literal: Callable[[Any, Column], str]) -> list[tuple[str, ...]]:
    """The rows, with each value as SQL."""
    columns = [each(literal, *pair) for pair in zip(block.values, block.columns, strict=True)]
    return list(zip(*columns, strict=True)) if columns else [()] * block.size


def each(convert: Callable[[Any, Column], Any], values: list[Any], column: Column) -> list[Any]:
    """Convert a column's values. What that raises is the fault of a row."""
    try:
        return [convert(value, column) for value in values]
    except UnicodeError:
        raise
    except (ValueError, ArithmeticError, RecursionError):
        raise unfit("a value so large, or nested so deeply", column) from None
