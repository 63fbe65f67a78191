"""Rows as an Arrow table: choosing a schema for them, and finding those that do not fit one.

pyarrow cannot be left to decide what fits. It drops a key that the schema lacks, reads an integer as a time,
takes a naive time for UTC, and aborts the process on some values of the wrong shape. So each value's type is
checked first, and pyarrow is trusted only to refuse what is out of range.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

from forebay.errors import Refusal
from forebay.rows import as_mapping, native, plain
from forebay.sinks.connections import driver
from forebay.values import parse_datetime

Row: TypeAlias = dict[str, Any]
Check: TypeAlias = Callable[[Any], bool]

MOST_COLUMNS = 1000
DEEPEST = 20

_MOST_STRUCT_FIELDS = 200
"""With more, the keys are taken for data, such as user ids, and the column is a map."""
_DECIMAL_PLACES = 18
_LARGEST_FLOAT32 = 3.4e38
_MICROSECONDS = {"s": 10**6, "ms": 1000, "us": 1, "ns": 1}
_PAST_MICROSECONDS = re.compile(r"[.,]\d{6}0*[1-9]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALARS = frozenset({type(None), bool, int, float, Decimal, str, bytes, date, timedelta})


def normal_row(row: Any) -> Row:
    """`row` as a dict that holds only dicts, lists and the scalars that Arrow has. Raises `Refusal`."""
    fields: Row = _normal(row if type(row) is dict else as_mapping(row), 0)
    if not fields:
        raise Refusal("a row has no keys, which Parquet cannot hold", code="row")
    return fields


def _normal(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth > DEEPEST:
        raise Refusal(
            f"a value holds itself or is nested over {DEEPEST} levels deep; flatten it", code="value"
        )
    if kind is dict:
        if not all(isinstance(key, str) and (key.isascii() or not _SURROGATE.search(key)) for key in value):
            raise Refusal("a key is not valid text, so it cannot name a Parquet column", code="value")
        return {key: _normal(inner, depth + 1) for key, inner in value.items()}
    if kind is list or kind is tuple:
        return [_normal(inner, depth + 1) for inner in value]
    if (converted := native(value)) is not value:
        return _normal(converted, depth + 1)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        try:
            return value.astimezone(UTC)
        except OverflowError:
            raise Refusal("a time is out of range in UTC", code="value") from None
    if isinstance(value, date | time):
        return value
    return bytes(value) if isinstance(value, bytearray) else _normal(plain(value), depth + 1)


def infer_schema(rows: Sequence[Row]) -> Any:
    """The schema that most of the values have, so that an odd row does not decide it."""
    columns = _by_key(rows)
    kept = set(sorted(columns, key=lambda name: -len(columns[name]))[:MOST_COLUMNS])
    return _arrow().schema([(name, _type_of(values)) for name, values in columns.items() if name in kept])


def _by_key(mappings: Sequence[Row]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            columns[key].append(value)
    return columns


def _type_of(values: list[Any]) -> Any:
    pa = _arrow()
    counts = Counter(map(type, values))
    del counts[type(None)]
    kind = max(counts, key=counts.__getitem__, default=str)  # a column of nothing but None is text
    if kind is int and all(abs(value) <= 2**53 for value in values if type(value) is int):
        kind = max((float, Decimal), key=counts.__getitem__) if counts[float] or counts[Decimal] else int
    values = [value for value in values if type(value) is kind]
    if kind is dict:
        fields = _by_key(values)
        if 0 < len(fields) <= _MOST_STRUCT_FIELDS:
            return pa.struct([(name, _type_of(inner)) for name, inner in fields.items()])
        return pa.map_(pa.string(), _type_of([each for inner in fields.values() for each in inner]))
    if kind is list:
        return pa.list_(_type_of([each for inner in values for each in inner]))
    if issubclass(kind, datetime):
        aware = sum(value.tzinfo is not None for value in values)
        return pa.timestamp("us", "UTC" if 2 * aware >= len(values) else None)
    types = {
        bool: pa.bool_(),
        int: pa.int64(),
        float: pa.float64(),
        Decimal: pa.decimal128(38, _DECIMAL_PLACES),
        bytes: pa.binary(),
        date: pa.date32(),
        time: pa.time64("us"),
        timedelta: pa.duration("us"),
    }
    return types.get(kind, pa.string())


def to_table(rows: Sequence[Row], schema: Any) -> tuple[Any, list[Refusal | None]]:
    """The table of those rows that fit `schema`, and for each row None or the reason that it does not."""
    pa = _arrow()
    refusals: list[Refusal | None] = [None] * len(rows)
    names = set(schema.names)
    for place, row in enumerate(rows):
        if not names.issuperset(row):
            # The key may be data, so it is not logged.
            message = "a row has a key that the Parquet schema lacks; pass a schema= that has it"
            refusals[place] = Refusal(message, code="column", detail=", ".join(sorted(row.keys() - names)))
    arrays = []
    for field in schema:
        values, fits = [row.get(field.name) for row in rows], _check_for(field)
        misfits = []
        for place in [place for place, value in enumerate(values) if not fits(value)]:
            values[place] = _respelt(values[place], field.type)
            if not fits(values[place]):
                values[place] = None
                misfits.append(place)
        arrays.append(pa.chunked_array(_convert(values, field.type, 0, misfits), field.type))
        message = f'a value does not fit the column "{field.name}"; convert it, or pass schema='
        refusal = Refusal(message, code="value", detail=f"its type is {field.type}")
        for place in misfits:
            refusals[place] = refusals[place] or refusal
    kept = pa.array([each is None for each in refusals], pa.bool_())
    return pa.Table.from_arrays([array.filter(kept) for array in arrays], schema=schema), refusals


def _respelt(value: Any, kind: Any) -> Any:
    """What JSON has no type for, as Arrow's `kind` takes it: a time as text, or a number with its digits."""
    types = _arrow().types
    with suppress(ValueError, ArithmeticError):
        if type(value) is dict and types.is_struct(kind):
            kinds = {field.name: field.type for field in kind}
            return {key: _respelt(each, kinds[key]) if key in kinds else each for key, each in value.items()}
        if type(value) is list and types.is_list(kind):
            return [_respelt(each, kind.value_type) for each in value]
        if type(value) is str and types.is_timestamp(kind) and not _PAST_MICROSECONDS.search(value):
            moment = parse_datetime(value)
            return moment.astimezone(UTC) if moment.tzinfo else moment
        if type(value) is str and types.is_date(kind):
            return date.fromisoformat(value)
        if type(value) is float and types.is_decimal(kind):
            return Decimal(repr(value))
        if type(value) is Decimal and types.is_float64(kind):
            nearest = float(value)
            return nearest if value in (Decimal(repr(nearest)), Decimal(f"{nearest:.17g}")) else value
    return value


def _convert(values: list[Any], kind: Any, offset: int, misfits: list[int]) -> list[Any]:
    """`values` as a series of arrays. Those that pyarrow refuses are found by halving, and join `misfits`."""
    pa = _arrow()
    with suppress(ValueError, TypeError, ArithmeticError, pa.ArrowException):
        array = pa.array(values, kind)
        return list(getattr(array, "chunks", [array]))
    if len(values) == 1:
        misfits.append(offset)
        return [pa.nulls(1, kind)]
    half = len(values) // 2
    return _convert(values[:half], kind, offset, misfits) + _convert(
        values[half:], kind, offset + half, misfits
    )


def _check_for(field: Any) -> Check:
    """A function that says whether `field` can hold a value without changing its meaning."""
    fits, nullable = _check_for_type(field.type), field.nullable
    return lambda value: nullable if value is None else fits(value)


def _check_for_type(kind: Any) -> Check:
    types = _arrow().types
    if types.is_dictionary(kind):
        return _check_for_type(kind.value_type)
    if types.is_struct(kind):
        checks = {field.name: _check_for(field) for field in kind}
        return lambda value: (
            type(value) is dict
            and value.keys() <= checks.keys()
            and all(fits(value.get(name)) for name, fits in checks.items())
        )
    if types.is_map(kind):
        key_fits, item_fits = _check_for(kind.key_field), _check_for(kind.item_field)
        return lambda value: (
            type(value) is dict and all(map(key_fits, value)) and all(map(item_fits, value.values()))
        )
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        element_fits = _check_for(kind.value_field)
        return lambda value: type(value) is list and all(map(element_fits, value))
    if types.is_date(kind):
        return lambda value: isinstance(value, date) and not isinstance(value, datetime)
    if types.is_duration(kind):
        step = _MICROSECONDS[kind.unit]
        return lambda value: type(value) is timedelta and value.microseconds % step == 0
    if types.is_timestamp(kind) or types.is_time(kind):
        clock = datetime if types.is_timestamp(kind) else time
        step, naive = _MICROSECONDS[kind.unit], getattr(kind, "tz", None) is None
        return lambda value: (
            isinstance(value, clock) and (value.tzinfo is None) == naive and value.microsecond % step == 0
        )
    if types.is_float32(kind):  # which rounds, as its user expects, but must not overflow
        return lambda value: type(value) in (int, float) and not _LARGEST_FLOAT32 < abs(value) < math.inf
    if types.is_integer(kind):
        return lambda value: type(value) is int or (type(value) is float and value.is_integer())
    python_types: tuple[type, ...] = ()  # so a column of a type that is not known here takes only None
    if types.is_boolean(kind):
        python_types = (bool,)
    elif types.is_float64(kind):
        python_types = (float, int)
    elif types.is_decimal(kind):
        python_types = (Decimal, int)
    elif types.is_string(kind) or types.is_large_string(kind):
        python_types = (str,)
    elif types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        python_types = (bytes,)
    return lambda value: type(value) in python_types


def _arrow() -> Any:
    return driver("pyarrow", "files")
