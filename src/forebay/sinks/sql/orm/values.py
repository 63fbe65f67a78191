"""Converting a column's values for an ORM, by the SQL sinks' rule in `sinks/sql/values.py`.

An ORM passes most values on with little checking, and then it or the database guesses: 1.6 becomes 1 or 2,
a dict becomes its `repr`, and a time loses its offset. This adds only what an ORM needs besides that rule:
exactly the Python type that it reads back, and the limits for which a server would not name the column.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from datetime import timedelta
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from forebay.rows import each_to_json
from forebay.sinks.sql.table import Column, Kind, unfit
from forebay.sinks.sql.values import as_number, convert, each, simplified

SINGLE = 24
"""The bits of precision in a single-precision float."""

_ROUNDING = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)


class Declared(NamedTuple):
    """What a model says of a column's type.

    Attributes:
        kind: None leaves the values to the ORM, as for a custom type.
        size: The most characters, digits of a decimal, or bits of an integer or a float's precision.
        scale: A decimal's places.
        element: What an array holds.
        finish: The ORM's own last step for each value. It raises `Refusal` for one that it cannot take.
    """

    kind: Kind | None
    size: int | None = None
    scale: int | None = None
    element: Declared | None = None
    finish: Callable[[Any, Column], Any] | None = None


def converted(values: list[Any], name: str, declared: Declared, vendor: str) -> list[Any]:
    """The values as the column will hold them, so that they compare as the database's do.

    Raises:
        Refusal: The column would not store some value as it was meant.
    """
    kind = declared.kind
    size = None if vendor == "sqlite" else declared.size  # SQLite enforces none
    column = Column(name, kind or "any", size=size if kind == "text" else None)
    if kind == "float" and size and size <= SINGLE:
        column = column._replace(type="float")
    untouched = set(filter(_is_left_to_orm, set(map(type, values))))
    ours = [value for value in values if type(value) not in untouched]
    if kind == "json":
        [ours] = each(_json, [ours], column)
    elif kind not in (None, "array", "interval"):
        ours, _ = convert(ours, column)
    if kind in _CHECKS:
        ours = each(partial(_CHECKS[kind], declared, vendor), ours, column)
    if declared.finish:
        ours = each(declared.finish, ours, column)
    results = iter(ours)
    return [value if type(value) in untouched else next(results) for value in values]


def _is_left_to_orm(kind: type) -> bool:
    """None, Django's expressions, and the libraries' own values, such as a `Range` or `JSON.NULL`.

    Not so SQLAlchemy's expressions, which have `compile`: as a parameter, one would be stored as its text.
    """
    if kind.__module__.startswith(("sqlalchemy.", "psycopg", "asyncpg")):
        return not hasattr(kind, "compile")
    return kind is type(None) or hasattr(kind, "resolve_expression")


def _integer(declared: Declared, vendor: str, value: int, column: Column) -> int:
    bits = declared.size if vendor == "postgresql" else 64 if vendor == "sqlite" else None
    if bits and not -(2 ** (bits - 1)) <= value < 2 ** (bits - 1):
        raise unfit(f"an integer past {bits} bits", column, "widen the column")
    return value


def _float(declared: Declared, vendor: str, value: Any, column: Column) -> Any:
    """SQLite would store NaN as NULL, and MySQL has neither NaN nor infinities."""
    if vendor != "postgresql" and not math.isfinite(value):
        raise unfit("NaN or infinity", column, "put None")
    return value


def _decimal(declared: Declared, vendor: str, value: Any, column: Column) -> Decimal:
    number = Decimal(str(value))
    if not number.is_finite():
        return Decimal(_float(declared, vendor, number, column))
    if declared.size and declared.scale is not None:
        limit = 10 ** (declared.size - declared.scale)
        if number.copy_abs() < limit:
            number = number.quantize(Decimal(1).scaleb(-declared.scale), context=_ROUNDING)
        if number.copy_abs() >= limit:
            raise unfit(f"a number of over {declared.size} digits", column, "widen the column")
    if vendor == "sqlite":
        _exact_float(column, str(number))  # which is how both ORMs store it there
    return number


def _exact_float(column: Column, numeral: str) -> float:
    nearest = float(numeral)
    if repr(nearest) != numeral and Decimal(repr(nearest)) != Decimal(numeral):
        raise unfit("every digit of a number", column, "round it, or keep it as text")
    return nearest


def _text(declared: Declared, vendor: str, value: str, column: Column) -> str:
    if vendor == "postgresql" and "\0" in value:
        raise unfit("text with a NUL in it", column, "remove it")
    if not value.isascii():
        value.encode()  # raises for a lone surrogate
    return value


def _json(values: list[Any], column: Column) -> Any:
    """Values that the ORM's `json.dumps` will write as the other sinks would."""
    return json.loads(f"[{','.join(each_to_json(values))}]", parse_float=partial(_exact_float, column))


def _not_text(declared: Declared, vendor: str, value: Any, column: Column) -> Any:
    if type(value) is str:  # such as "infinity" or "25:00", which a server takes but an ORM cannot read
        raise unfit("a time that Python has no value for", column)
    return value


def _interval(declared: Declared, vendor: str, value: Any, column: Column) -> timedelta:
    """A number is seconds, which is how `forebay dead export` writes a duration."""
    value = simplified(value)
    return value if type(value) is timedelta else timedelta(seconds=float(as_number(value, column)))


def _uuid(declared: Declared, vendor: str, value: UUID | str, column: Column) -> UUID:
    try:
        return value if isinstance(value, UUID) else UUID(value)
    except ValueError:
        raise unfit("text that is not a UUID", column) from None


def _array(declared: Declared, vendor: str, value: Any, column: Column) -> list[Any]:
    assert declared.element is not None
    if not isinstance(value := simplified(value), list):
        raise unfit(f"a value of type {type(value).__name__}", column, "put a list")
    if declared.element.kind not in (None, "array", "json") and value and type(value[0]) in (list, tuple):
        return [_array(declared, vendor, inner, column) for inner in value]
    return converted(value, column.name, declared.element, vendor)


_CHECKS: dict[Kind | None, Callable[[Declared, str, Any, Column], Any]] = {
    "integer": _integer,
    "float": _float,
    "decimal": _decimal,
    "text": _text,
    "date": _not_text,
    "time": _not_text,
    "timetz": _not_text,
    "timestamp": _not_text,
    "timestamptz": _not_text,
    "interval": _interval,
    "uuid": _uuid,
    "array": _array,
}
