"""Rows as an Arrow table: choosing a schema for them, and finding those that do not fit one.

pyarrow converts generously. It drops a key that the schema lacks, reads an integer as a time, and takes a
naive time for UTC. So each column is converted and then read back, and a value that comes back different
costs its row. That one rule covers every Arrow type, including those of a schema that the user gives.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, TypeAlias

from forebay.errors import Refusal
from forebay.rows import as_mapping, native, plain
from forebay.sinks.connections import driver

Row: TypeAlias = dict[str, Any]

MOST_COLUMNS = 1000
DEEPEST = 20

_MOST_STRUCT_FIELDS = 200
"""With more, the keys are taken for data, such as user ids, and the column is a map."""
_DECIMAL_PLACES = 18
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
        if not all(isinstance(key, str) and (key.isascii() or key.isprintable()) for key in value):
            raise Refusal("a key is not printable text, so it cannot name a Parquet column", code="value")
        return {key: _normal(inner, depth + 1) for key, inner in value.items()}
    if kind is list or kind is tuple:
        return [_normal(inner, depth + 1) for inner in value]
    if (converted := native(value)) is not value:
        return _normal(converted, depth + 1)
    if isinstance(value, datetime) and value.utcoffset() is not None:
        try:
            return value.astimezone(UTC)  # in a repeated hour, a time never equals one in another zone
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
        values = [row.get(field.name) for row in rows]
        array = _exact_array(values, field)
        if array is None:
            message = f'a value does not fit the column "{field.name}"; convert it, or pass schema='
            refusal = Refusal(message, code="value", detail=f"its type is {field.type}")
            for place in _misfits(values, field, 0):
                values[place] = None
                refusals[place] = refusals[place] or refusal
            array = pa.array(values, field.type)
        arrays.append(array)
    fits = pa.array([each is None for each in refusals], pa.bool_())
    return pa.Table.from_arrays([array.filter(fits) for array in arrays], schema=schema), refusals


def _misfits(values: list[Any], field: Any, offset: int) -> Iterator[int]:
    """The places of the values at fault, found by halving. At least one of `values` is."""
    if len(values) == 1:
        yield offset
        return
    middle = len(values) // 2
    for half, start in (values[:middle], offset), (values[middle:], offset + middle):
        if _exact_array(half, field) is None:
            yield from _misfits(half, field, start)


def _exact_array(values: list[Any], field: Any) -> Any:
    """`values` as an array of the field's type, or None if that would alter any of them."""
    pa = _arrow()
    try:
        array = pa.array(values, field.type)
        stored = array.to_pylist()
    except (ValueError, TypeError, ArithmeticError, NotImplementedError):
        return None
    if array.null_count and not field.nullable:
        return None
    if stored == values and not field.type.num_fields and bool not in set(map(type, values)):
        return array  # the usual case, without a call for each value
    return array if all(_same(pa, *pair, field.type) for pair in zip(values, stored, strict=True)) else None


def _same(pa: Any, given: Any, stored: Any, kind: Any) -> bool:
    if given is None or stored is None:
        return given is stored
    if pa.types.is_struct(kind):
        return (
            type(given) is dict
            and given.keys() <= stored.keys()
            and all(_same(pa, given.get(field.name), stored[field.name], field.type) for field in kind)
        )
    if pa.types.is_map(kind):
        return type(given) is dict and all(
            _same(pa, given[key], each, kind.item_type) for key, each in stored
        )
    if type(stored) is list:
        return type(given) is list and all(
            _same(pa, *pair, kind.value_type) for pair in zip(given, stored, strict=True)
        )
    if type(given) is float and type(stored) is float:  # rounded, if the user's schema asks for 32 bits
        return math.isinf(given) == math.isinf(stored)
    return bool(given == stored) and (type(given) is bool) == (type(stored) is bool)


def _arrow() -> Any:
    return driver("pyarrow", "files")
