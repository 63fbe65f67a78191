"""The one rule for values on a database server: each is stored as it was meant, or its row is refused.

Servers guess when a value does not match its column, and each guesses differently. So a value is converted
here to the Python type of its column's kind, and the server is sent only that type's plainest spelling.
Only what a column itself declares, such as its scale, may then alter it.

| kind | becomes |
|---|---|
| integer, float, boolean, bytes, date | int, float, bool, bytes, date |
| decimal | int, float or Decimal |
| text, json, other | str |
| timestamp | a naive datetime. One that had an offset is moved to UTC |
| timestamptz | a datetime. The server reads a naive one in its own zone |
| time, interval, uuid | time, timedelta, UUID, or text that the server cannot misread |
| array | a list of its element's type |

The work is done a column at a time, since one look at the types shows that most columns need none.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import UUID

from forebay.errors import Refusal
from forebay.rows import native, plain, shown, to_json
from forebay.rows.scalars import STANDARD_SCALARS
from forebay.sinks.sql.table import Column, Default, Kind, unfit
from forebay.sinks.sql.times import parse_datetime, parse_time

ABSENT = frozenset({NoneType, Default})
NUMERAL = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,6})?\s*", re.ASCII)

_NOT_FINITE = re.compile(r"\s*[+-]?(nan|inf|infinity)\s*", re.IGNORECASE)
_DURATION = re.compile(r"-?\d+:\d\d(:\d\d(\.\d+)?)?")
_TRUTH = {
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], False),
}
_READ_AS_JSON = ("vector", "halfvec", "geometry", "geography")  # types of pgvector and PostGIS
_SMALLEST_SINGLE = 1.5e-45


def convert(
    values: list[Any], column: Column, own: Callable[[Any], str | None] | None = None
) -> tuple[list[Any], set[type]]:
    """A column's values as its kind's type, and their types. None and `DEFAULT` stay as they are.

    Args:
        own: Gives the text of a value of one of the driver's own types, and None for any other.

    Raises:
        Refusal: The column would not store some value as it was meant.
    """
    types = set(map(type, values))
    if not _is_ready(values, types - ABSENT, column):
        values = each(lambda value, column: _convert(value, column, own), values, column)
        types = set(map(type, values))
    return values, types


def each(change: Callable[[Any, Column], Any], values: list[Any], column: Column) -> list[Any]:
    """Apply `change` to a column's values. Whatever goes wrong is a refusal that names the column."""
    try:
        return [change(value, column) for value in values]
    except Refusal as error:
        if error.column is None:
            error.args, error.column = (f"column {shown(column.name)}: {error}",), column.name
        raise
    except UnicodeError:
        raise unfit("text with a lone surrogate", column, "remove it, or put bytes") from None
    except (ValueError, ArithmeticError, RecursionError):
        raise unfit("a value so large, or nested so deeply", column) from None


def simplified(value: Any) -> Any:
    """`value` as a standard scalar, a dict or a list. An enum gives its value, and NumPy's types Python's."""
    while type(value) not in STANDARD_SCALARS and not isinstance(value, dict | list):
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if type(value) is tuple:
            return list(value)
        step = plain(value)
        # A subclass, as pendulum makes, becomes its base class. pandas' text stays, for its nanoseconds.
        if type(step) is str and isinstance(value, date | time) and native(value) is value:
            return next(kind for kind in (datetime, date, time) if isinstance(value, kind)).fromisoformat(
                step
            )
        value = step
    return value


def addend(value: Any, column: Column) -> Any:
    """A value for an `add` column, as a number, a duration or None."""
    [value] = each(lambda value, _: simplified(value), [value], column)
    if value is None or column.kind == "interval":
        return value
    if type(value) is str and NUMERAL.fullmatch(value):
        value = Decimal(value)
        return int(value) if value.as_tuple().exponent == 0 and value.adjusted() < 20 else value
    if type(value) not in (int, bool, float, Decimal) or not Decimal(value).is_finite():
        raise unfit("a sum with something that is not a number", column, "add= needs numbers")
    return +value if type(value) is bool else value


def _is_ready(values: list[Any], types: set[type], column: Column) -> bool:
    if not types <= _READY.get(column.kind, set()):
        return False
    if column.kind == "timestamp":
        return all(type(value) in ABSENT or value.tzinfo is None for value in values)
    if column.size is not None:
        return all(type(value) in ABSENT or len(value) <= column.size for value in values)
    return not column.choices and column.type != "float"


def _convert(value: Any, column: Column, own: Callable[[Any], str | None] | None) -> Any:
    if type(value) is Default:
        return value
    if own and type(value) not in STANDARD_SCALARS and (text := own(value)) is not None:
        return text
    if (value := simplified(value)) is None:
        return None
    if column.element is None:
        return _CONVERTERS[column.kind](value, column)
    if isinstance(value, list):
        return _array(value, column.element, own)
    # The server would read the times in an array's text by its own rules.
    if type(value) is str and column.element.kind not in ("date", "time", "timestamp"):
        return value
    raise unfit(_a(value), column, "put a list")


def _array(values: list[Any], element: Column, own: Callable[[Any], str | None] | None) -> list[Any]:
    return [
        _array(list(value), element, own)
        if type(value) in (list, tuple) and element.kind != "json" and element.element is None
        else _convert(value, element, own)
        for value in values
    ]


def _a(value: Any) -> str:
    return f"a value of type {type(value).__name__}"


def as_number(value: Any, column: Column) -> int | float | Decimal:
    """A simplified value as a number. A boolean is 1 or 0, since SQLite and MySQL have no other spelling."""
    if type(value) is bool and column.kind != "interval":
        return +value
    if type(value) is str:
        if not (NUMERAL.fullmatch(value) or _NOT_FINITE.fullmatch(value)):
            raise unfit("text that is not a number", column)
        return Decimal(value)
    if type(value) is timedelta:
        return Decimal(value // timedelta.resolution).scaleb(-6)
    if type(value) not in (int, float, Decimal):
        raise unfit(_a(value), column)
    number: int | float | Decimal = value
    return number


def _integer(value: Any, column: Column) -> int:
    number = as_number(value, column)
    if not Decimal(number).is_finite() or not -(2**64) < number < 2**64 or number != int(number):
        raise unfit("a fraction, or a number out of range", column)
    return int(number)


def _float(value: Any, column: Column) -> float:
    number = as_number(value, column)
    nearest = float(number)
    # A fraction is rounded to the precision that the column declares. An integer may be an id.
    is_integer = type(number) is int or (type(number) is Decimal and number.as_tuple().exponent == 0)
    stored = (
        struct.unpack("f", struct.pack("f", nearest))[0] if column.type in ("float", "float4") else nearest
    )
    if is_integer and stored != number:
        raise unfit("every digit of this integer", column, "use a decimal column, or put a float")
    vanishes = abs(nearest) < _SMALLEST_SINGLE if column.type == "float" else not nearest
    if (vanishes and number) or (math.isinf(nearest) and Decimal(number).is_finite()):
        raise unfit("a number so large or so small", column)
    return nearest


def _boolean(value: Any, column: Column) -> bool | int:
    if type(value) is str and value.strip().lower() in _TRUTH:
        return _TRUTH[value.strip().lower()]
    if (number := _integer(value, column)) in (0, 1):
        return bool(number)
    if column.type != "tinyint":  # MySQL's BOOL is a small integer
        raise unfit("a number other than 0 or 1", column)
    return number


def as_text(value: Any, column: Column) -> str:
    """A simplified value as a text column holds it, on every database."""
    if type(value) is bytes:
        raise unfit("bytes", column, "decode them")
    if type(value) is float and math.isnan(value):  # which is how pandas marks missing text
        raise unfit("NaN", column, "put None")
    if type(value) is bool or isinstance(value, dict | list):
        return to_json(value)
    return str(value if type(value) in (str, int, float) else plain(value))


def _text(value: Any, column: Column) -> str:
    if column.type == "set" and isinstance(value, list):
        value = ",".join(as_text(simplified(member), column) for member in value)
    text = as_text(value, column)
    # A server would cut off spaces without a word, and MySQL would take "1" for an ENUM's first member.
    if column.size is not None and len(text) > column.size:
        raise unfit(f"over {column.size} characters", column, "shorten the text, or widen the column")
    if column.choices:
        members = (text.split(",") if text else []) if column.type == "set" else [text]
        if not all(member in column.choices for member in members):
            raise unfit("a value that is not one of its members", column, "check its spelling and case")
    return text


def _bytes(value: Any, column: Column) -> bytes:
    return value if type(value) is bytes else as_text(value, column).encode()


def _moment(value: Any, column: Column) -> datetime | str:
    if type(value) is datetime:
        return value
    if type(value) is date:
        return datetime.combine(value, time())
    if type(value) is not str:
        raise unfit(_a(value), column, "put a datetime, or ISO 8601 text")
    if value in ("infinity", "-infinity"):
        return value
    try:
        return parse_datetime(value)
    except ValueError:
        raise unfit("text that is no date, or an ambiguous one", column, "write it as 2026-03-31") from None


def _date(value: Any, column: Column) -> date | str:
    moment = _moment(value, column)
    return moment.date() if isinstance(moment, datetime) else moment


def _timestamp(value: Any, column: Column) -> datetime | str:
    moment = _moment(value, column)
    if isinstance(moment, datetime) and moment.utcoffset() is not None:
        return moment.astimezone(UTC).replace(tzinfo=None)
    return moment


def _time(value: Any, column: Column) -> time | str:
    if type(value) is timedelta:  # MySQL's TIME is also a duration. PostgreSQL refuses one past a day.
        seconds, micros = divmod(abs(value) // timedelta.resolution, 10**6)
        sign = "-" if value < timedelta(0) else ""
        value = f"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{micros:06}"
    if type(value) is str:
        try:
            value = parse_time(value)
        except ValueError:
            if _DURATION.fullmatch(value):
                return str(value)
            raise unfit("text that is not a time", column, "write it as 23:59:00") from None
    if type(value) is not time:
        raise unfit(_a(value), column)
    if value.tzinfo is not None and (column.kind == "time" or value.utcoffset() is None):
        raise unfit("a time with an offset or a zone", column)
    return value


def _interval(value: Any, column: Column) -> timedelta | str:
    return value if type(value) in (timedelta, str) else f"{Decimal(str(as_number(value, column))):f} seconds"


def _other(value: Any, column: Column) -> str:
    """Only text is safe for a type that is not known here: a range would read the tuple (1, 5) as [1,5]."""
    nested = isinstance(value, dict | list) and column.type in _READ_AS_JSON
    if not nested and type(value) not in (str, UUID):
        raise unfit(_a(value), column, "put the text that its type reads")
    return as_text(value, column)


_CONVERTERS: dict[Kind, Callable[[Any, Column], Any]] = {
    "integer": _integer,
    "decimal": as_number,
    "float": _float,
    "boolean": _boolean,
    "text": _text,
    "bytes": _bytes,
    "json": lambda value, _: to_json(value),
    "json_text": lambda value, _: value if type(value) is str else to_json(value),
    "date": _date,
    "time": _time,
    "timetz": _time,
    "timestamp": _timestamp,
    "timestamptz": _moment,
    "interval": _interval,
    "uuid": _other,
    "other": _other,
}
_READY: dict[Kind, set[type]] = {
    "integer": {int},
    "decimal": {int, float, Decimal},
    "float": {float},
    "boolean": {bool},
    "text": {str},
    "bytes": {bytes},
    "date": {date},
    "timestamp": {datetime},
    "timestamptz": {datetime},
    "uuid": {UUID},
    "other": {str},
}
"""The types that need no conversion, by kind of column."""
