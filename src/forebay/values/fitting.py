"""Fitting values to a column.

Destinations guess when a value does not match its column, and each guesses differently. So a value is
converted here to the Python type of its column's kind, and the destination is sent only that type's plainest
spelling. Only what a column itself declares, such as its scale, may alter a value.

| kind | gives |
|---|---|
| integer, float, boolean, bytes, date, uuid | int, float, bool, bytes, date, UUID |
| decimal | a Decimal if the column has a scale, and otherwise an int, a float or a Decimal |
| text, set, json, other | str |
| timestamp | a naive datetime. One that had an offset is moved to UTC |
| timestamptz | a datetime. The destination places a naive one in its own zone |
| time, timetz | a time, or a timedelta if it is outside one day |
| interval | a timedelta |
| array | a list of what its element gives |

With `reads_text`, an interval, a UUID or an array may also stay text. So does a column's `own_text`.

To support a new kind of column, name it in `Kind` and give it a function in `_FITTERS`.
"""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import MAX_PREC, ROUND_FLOOR, ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from operator import attrgetter
from types import NoneType
from typing import Any
from uuid import UUID

from forebay.rows import JSONText, each_to_json, native, plain, to_json
from forebay.rows.scalars import STANDARD_SCALARS
from forebay.values.column_type import DEFAULT, ColumnType, Default, Kind, Spelling
from forebay.values.misfit import Misfit, in_column
from forebay.values.numbers import BOOLEANS, parse_number
from forebay.values.times import (
    as_datetime,
    date_orders,
    parse_date,
    parse_datetime,
    parse_duration,
    parse_time,
)

_UNKNOWN_SPELLING = Spelling()
_ABSENT = frozenset({NoneType, Default})
_ANY_INTEGER = (-(2**256), 2**256)  # without some limit, "1e999999" would take seconds to convert
_EXACT = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UUID = re.compile(r"\s*\{?([0-9a-f]{4}(?:-?[0-9a-f]{4}){7})\}?\s*", re.IGNORECASE)
_UUID_BYTES = 16
_SMALLEST_SINGLE, _LARGEST_SINGLE = 1e-37, 1e38  # a little inside the range of a 32-bit float


def fit(values: list[Any], column: ColumnType, name: str) -> list[Any]:
    """The values of the column `name`, each as its kind's Python type. None and `DEFAULT` stay as they are.

    Raises:
        Refusal: The column would not store some value as it was meant.
    """
    return fit_with_types(values, column, name)[0]


def fit_with_types(values: list[Any], column: ColumnType, name: str) -> tuple[list[Any], set[type]]:
    """As `fit`, and the Python types of the result, which saves an encoder from looking again.

    The work is done a column at a time, since one look at the types shows that most columns need none.
    """
    types = set(map(type, values))
    given = values if types.isdisjoint(_ABSENT) else [v for v in values if v is not None and v is not DEFAULT]
    with in_column(name):
        if not given or _is_ready(given, types - _ABSENT, column):
            return values, types
        fitted = _all_at_once(given, types - _ABSENT, column) or [fit_value(value, column) for value in given]
    if given is not values:
        results = iter(fitted)
        fitted = [v if v is None or v is DEFAULT else next(results) for v in values]
    return fitted, set(map(type, fitted))


def fit_value(value: Any, column: ColumnType, spelling: Spelling = _UNKNOWN_SPELLING) -> Any:
    """As `fit`, for one value or for a CSV cell with its `spelling`. The `Refusal` names no column."""
    if value is None or value is DEFAULT:
        return value
    try:
        if type(value) not in STANDARD_SCALARS:
            if column.own and (own := column.own(value)) is not None:
                return _checked_text(own, column) if type(own) is str else own
            if type(value) is JSONText and column.kind == "json":
                value, column = str(value), replace(column, json_text=True)
            elif column.kind != "any" and (value := simplified(value)) is None:
                return None
        if not (column.own_text and type(value) is str and column.own_text.fullmatch(value)):
            value = _FITTERS[column.kind](value, column, spelling)
        if type(value) is str:
            _checked_text(value, column)
        return column.finish(value) if column.finish else value
    except UnicodeError:
        raise _lone_surrogate() from None
    except (ValueError, ArithmeticError, RecursionError):
        raise Misfit("a value so large, or nested so deeply") from None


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
            base = next(kind for kind in (datetime, date, time) if isinstance(value, kind))
            return base.fromisoformat(step)
        value = step
    return value


def as_text(value: Any) -> str:
    """A simplified value as a text column holds it, in every destination."""
    if type(value) is str:
        return value
    if type(value) is bytes:
        raise Misfit("bytes", "decode them")
    if type(value) is float and math.isnan(value):  # NaN is how pandas marks missing text
        raise Misfit("NaN", "put None")
    if type(value) is bool or isinstance(value, dict | list):
        return to_json(value)
    return str(value if type(value) in (int, float) else plain(value))


def _is_ready(values: list[Any], types: set[type], column: ColumnType) -> bool:
    """A quick test that `fit_value` would change none of `values`. It may raise as that would."""
    if column.finish or column.choices or not types <= _READY.get(column.kind, set()):
        return False
    if column.size is not None and max(map(len, values)) > column.size:
        return False
    match column.kind:
        case "integer" | "date":
            least, greatest = column.limits or (_ANY_INTEGER if int in types else (date.min, date.max))
            return bool(least <= min(values) and max(values) <= greatest)
        case "float":
            if column.bits < 64:
                return all(_SMALLEST_SINGLE < abs(value) < _LARGEST_SINGLE for value in values if value)
            return not column.finite or math.isfinite(sum(values))
        case "decimal":
            is_unlimited = column.scale is None and not (column.finite or column.doubles)
            return is_unlimited and (int not in types or all(_is_short(value) for value in values))
        case "text" | "other":
            _checked_text("".join(values), column)
        case "timestamp":
            return not (column.limits or any(map(attrgetter("tzinfo"), values)))
        case "timestamptz":
            if column.limits or column.zone is None or all(map(attrgetter("tzinfo"), values)):
                return not column.limits
            return not any(_clocks_change(column.zone, day) for day in set(map(datetime.date, values)))
    return True


def _all_at_once(values: list[Any], types: set[type], column: ColumnType) -> list[Any] | None:
    """Short cuts for the conversions that rows from JSON most often need. None if neither applies."""
    if column.kind == "json" and types <= {dict, list} and not (column.doubles or column.finish):
        return each_to_json(values)
    if column.kind in ("timestamp", "timestamptz") and types == {str}:
        with suppress(ValueError):
            moments = list(map(parse_datetime, values))
            return moments if _is_ready(moments, {datetime}, column) else None
    return None


def _check_range(value: Any, limits: tuple[Any, Any] | None, what: str) -> None:
    if limits is not None and not limits[0] <= value <= limits[1]:
        raise Misfit(f"{what} outside {limits[0]} to {limits[1]}", "use a wider column")


def _wrong_type(value: Any, remedy: str | None = None) -> Misfit:
    return Misfit(f"a value of type {type(value).__name__}", remedy)


# Numbers


def _number(value: Any, spelling: Spelling) -> int | float | Decimal:
    """A boolean is 1 or 0, since SQLite and MySQL have no other spelling. A duration is its seconds."""
    if type(value) is str:
        word = value.strip().lower()
        return +BOOLEANS[word] if word in ("true", "false") else parse_number(value, spelling.mark)
    if type(value) is timedelta:
        return Decimal(value // timedelta.resolution).scaleb(-6)
    if type(value) not in (int, float, Decimal, bool):
        raise _wrong_type(value)
    number: int | float | Decimal = +value if type(value) is bool else value
    return number


def _is_finite(number: int | float | Decimal, column: ColumnType) -> bool:
    """Raises `Misfit` if the number is not finite and the column needs that."""
    if type(number) is int or (number.is_finite() if type(number) is Decimal else math.isfinite(number)):
        return True
    if column.finite:
        raise Misfit("NaN or infinity", "put None")
    return False


def _is_short(number: int | float | Decimal) -> bool:
    """False for an int with so many digits that `str` may refuse it."""
    return type(number) is not int or number.bit_length() < 1000


def _integer(value: Any, column: ColumnType, spelling: Spelling) -> int:
    number = _number(value, spelling)
    if not _is_finite(number, column):
        raise Misfit("NaN or infinity", "put None")
    if type(number) is float and abs(number) > 2**53:
        number = Decimal(repr(number))  # 1e23 means 10**23, though the nearest float is another integer
    _check_range(number, column.limits or _ANY_INTEGER, "a number")
    if number != int(number):
        raise Misfit("a fraction", "round it, or use a decimal column")
    return int(number)


def _float(value: Any, column: ColumnType, spelling: Spelling) -> float:
    number = _number(value, spelling)
    stored = nearest = float(number)
    if not _is_finite(number, column):
        return nearest
    if column.bits < 64:
        kept = struct.pack(">f", nearest)[: column.bits // 8]
        [stored] = struct.unpack(">f", kept.ljust(4, b"\0"))
    if math.isinf(stored) or (number and not stored):
        raise Misfit("a number so large or so small")
    # A fraction is rounded to the precision that the column declares. An integer may be an id, so it is not.
    is_integer = type(number) is int or (type(number) is Decimal and number.as_tuple().exponent == 0)
    if is_integer and stored != number:
        raise Misfit("every digit of this integer", "use a decimal column, or put a float")
    return nearest


def _decimal(value: Any, column: ColumnType, spelling: Spelling) -> int | float | Decimal:
    number = _number(value, spelling)
    if column.scale is not None or not _is_short(number):
        number = Decimal(repr(number) if type(number) is float else number)
    if not _is_finite(number, column):
        return number
    if column.scale is not None and column.precision is not None:
        number = _rounded(Decimal(number), column.precision, column.scale)
    if column.doubles:
        _exact_float(str(number))
    return number


def _rounded(number: Decimal, precision: int, scale: int) -> Decimal:
    step, greatest = Decimal(f"1e{-scale}"), Decimal(f"{'9' * precision}e{-scale}")
    if number.adjusted() < precision - scale or not number:  # a huge number would be slow to round
        number = number.quantize(step, context=_EXACT)
    _check_range(number, (greatest.copy_negate(), greatest), "a number")
    return number


def _exact_float(numeral: str) -> float:
    nearest = float(numeral)
    if repr(nearest) != numeral and Decimal(repr(nearest)) != Decimal(numeral):
        raise Misfit("every digit of a number", "round it, or keep it as text")
    return nearest


def _boolean(value: Any, column: ColumnType, spelling: Spelling) -> bool | int:
    try:
        if type(value) is str and (word := value.strip().lower()) in BOOLEANS:
            return BOOLEANS[word]
        if (number := _integer(value, column, spelling)) in (0, 1):
            return bool(number)
        if column.limits:
            return number
    except Misfit:
        pass
    raise Misfit("a value that is neither true nor false")


# Text, bytes and JSON


def _lone_surrogate() -> Misfit:
    return Misfit("text with a lone surrogate", "remove it, or put bytes")


def _checked_text(text: str, column: ColumnType) -> str:
    if not column.takes_nul and "\0" in text:
        raise Misfit("text with a NUL in it", "remove it")
    if not text.isascii() and column.kind != "any":
        try:
            text.encode()
        except UnicodeError:
            raise _lone_surrogate() from None
    return text


def _check_members(members: list[str], column: ColumnType) -> None:
    """MySQL would take "1" for an enum's first member, and ignore letter case."""
    if column.choices and not all(member in column.choices for member in members):
        raise Misfit("a value that is not one of its members", "check its spelling and case")


def _text(value: Any, column: ColumnType, spelling: Spelling) -> str:
    text = as_text(value)
    # A server would cut off trailing spaces without an error.
    if column.size is not None and len(text) > column.size:
        raise Misfit(f"over {column.size} characters", "shorten the text, or widen the column")
    if column.choices:
        _check_members([text], column)
    return text


def _set(value: Any, column: ColumnType, spelling: Spelling) -> str:
    members = value if isinstance(value, list) else [value]
    text = ",".join(as_text(simplified(member)) for member in members)
    _check_members(text.split(",") if text else [], column)
    return text


def _bytes(value: Any, column: ColumnType, spelling: Spelling) -> bytes:
    data = value if type(value) is bytes else as_text(value).encode()
    if type(value) is not bytes:
        if column.hex_text and data.startswith(b"\\x"):
            try:
                data = bytes.fromhex(value[2:])
            except ValueError:
                raise Misfit("text that begins with \\x and is not hex", "put bytes") from None
        elif column.size == _UUID_BYTES and (found := _UUID.fullmatch(data.decode())):
            data = UUID(found[1]).bytes
    if column.size is not None and len(data) > column.size:
        raise Misfit(f"over {column.size} bytes", "shorten the value, or widen the column")
    return data


def _uuid(value: Any, column: ColumnType, spelling: Spelling) -> UUID | str:
    if type(value) is UUID or (type(value) is str and column.reads_text):
        return value
    if type(value) is not str:
        raise _wrong_type(value, "put a UUID, or its text")
    if not (found := _UUID.fullmatch(value)):
        raise Misfit("text that is not a UUID")
    return UUID(found[1])


def _json(value: Any, column: ColumnType, spelling: Spelling) -> str:
    text = value if column.json_text and type(value) is str else to_json(value)
    if column.doubles:

        def check_integer(numeral: str) -> None:
            _check_range(Decimal(numeral), column.limits, "an integer inside JSON")

        try:
            json.loads(text, parse_float=_exact_float, parse_int=check_integer, parse_constant=int)
        except ValueError:  # `int` raises it too, for NaN and Infinity
            raise Misfit("text that is not JSON", "pass json_text=False to store it as a string") from None
    return text


def _other(value: Any, column: ColumnType, spelling: Spelling) -> str:
    """Only text is safe for a type that is not known here: a range would read the tuple (1, 5) as [1,5]."""
    if type(value) in (str, UUID) or (column.reads_json and isinstance(value, dict | list)):
        return as_text(value)
    raise _wrong_type(value, "put the text that its type reads")


# Dates and times


def _moment(value: Any, column: ColumnType, spelling: Spelling) -> datetime:
    if type(value) is str:
        try:
            value = parse_date(value, spelling.order)
        except ValueError:
            if spelling.order is None and len(date_orders(value)) > 1:
                remedy = "write it as 2026-03-31, or for a CSV pass --day-first or --month-first"
                raise Misfit("a date that could have its day or its month first", remedy) from None
            raise Misfit("text that is no date, or an ambiguous one", "write it as 2026-03-31") from None
    elif column.epoch and type(value) in (int, float, Decimal):
        _check_range(value, (-(10**11), 10**12), "a number of seconds")
        micros = Decimal(str(value)).scaleb(6, _EXACT).to_integral_value(ROUND_FLOOR)
        return _EPOCH + timedelta(microseconds=int(micros))
    if not isinstance(value, date):
        raise _wrong_type(value, "put a datetime, or ISO 8601 text")
    return as_datetime(value)


def _date(value: Any, column: ColumnType, spelling: Spelling) -> date:
    """A time gives the date that it spells, whatever its offset."""
    day = _moment(value, column, spelling).date()
    _check_range(day, column.limits, "a date")
    return day


def _timestamp(value: Any, column: ColumnType, spelling: Spelling) -> datetime:
    moment = _moment(value, column, spelling)
    if moment.utcoffset() is not None:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    _check_range(moment, column.limits, "a time")
    return moment


def _timestamptz(value: Any, column: ColumnType, spelling: Spelling) -> datetime:
    instant = moment = _moment(value, column, spelling)
    if moment.utcoffset() is None:
        instant = moment.replace(tzinfo=column.zone or UTC)
        if column.zone and _was_skipped(instant, column.zone):
            raise skipped_time()
    _check_range(instant, column.limits, "a time")
    return moment


@lru_cache(maxsize=4096)
def _clocks_change(zone: tzinfo, day: date) -> bool:
    first, last = (datetime.combine(day, clock, zone) for clock in (time.min, time.max.replace(fold=1)))
    return first.utcoffset() != last.utcoffset()


def _was_skipped(local: datetime, zone: tzinfo) -> bool:
    # Within one zone, datetimes compare by their digits.
    return _clocks_change(zone, local.date()) and local.astimezone(UTC).astimezone(zone) != local


def skipped_time() -> Misfit:
    return Misfit("a local time that the clocks skipped", "correct it, or give it an offset")


def _time(value: Any, column: ColumnType, spelling: Spelling) -> time | timedelta:
    if type(value) is str:
        try:
            value = parse_time(value) if (length := parse_duration(value)) is None else length
        except ValueError:
            raise Misfit("text that is not a time", "write it as 23:59:00") from None
    if type(value) is timedelta:
        if value.days == 0:
            return (datetime.min + value).time()
        if column.limits is None:
            raise Misfit("a time outside one day")
        _check_range(value, column.limits, "a duration")
        return value
    if type(value) is not time:
        raise _wrong_type(value)
    if value.tzinfo is not None and (column.kind == "time" or value.utcoffset() is None):
        raise Misfit("a time with an offset or a zone")
    return value


def _interval(value: Any, column: ColumnType, spelling: Spelling) -> timedelta | str:
    """A number is seconds, which is how `forebay dead export` writes a duration."""
    if type(value) is timedelta or (type(value) is str and column.reads_text):
        return value
    if type(value) is str and (length := parse_duration(value)) is not None:
        return length
    if type(value) is bool:
        raise _wrong_type(value)
    seconds = Decimal(str(_number(value, spelling)))
    _check_range(seconds, (-(10**14), 10**14), "a number of seconds")
    if column.reads_text:
        return f"{seconds:f} seconds"
    return timedelta(microseconds=round(seconds.scaleb(6)))


# Collections


def _array(value: Any, column: ColumnType, spelling: Spelling) -> list[Any] | str:
    element = column.element
    assert element is not None
    # The destination would read the times in an array's text by its own rules.
    if type(value) is str and column.reads_text and element.kind not in ("date", "time", "timestamp"):
        return value
    if not isinstance(value, list):
        raise _wrong_type(value, "put a list")
    # A list inside is one more dimension, unless the element itself can be a list.
    has_dimensions = element.kind not in ("json", "array", "any")
    return [
        _array(list(inner), column, spelling)
        if has_dimensions and type(inner) in (list, tuple)
        else fit_value(inner, element, spelling)
        for inner in value
    ]


_FITTERS: dict[Kind, Callable[[Any, ColumnType, Spelling], Any]] = {
    "integer": _integer,
    "decimal": _decimal,
    "float": _float,
    "boolean": _boolean,
    "text": _text,
    "set": _set,
    "bytes": _bytes,
    "json": _json,
    "date": _date,
    "time": _time,
    "timetz": _time,
    "timestamp": _timestamp,
    "timestamptz": _timestamptz,
    "interval": _interval,
    "uuid": _uuid,
    "array": _array,
    "any": lambda value, column, spelling: value,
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
"""The types that may need no conversion, by kind of column."""
