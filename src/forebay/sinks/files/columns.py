"""Rows as an Arrow table, without those that do not fit its schema.

pyarrow cannot be left to decide what fits. It drops a key that the schema lacks, reads an integer as a time,
takes a naive time for UTC, and aborts the process on some values of the wrong shape. So each value is fitted
first, and pyarrow is trusted only to refuse what is out of range. Only a float column rounds.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, TypeAlias
from uuid import UUID

from forebay.errors import Refusal
from forebay.rows import JSONText, as_mapping
from forebay.sinks.connections import driver
from forebay.values import (
    ColumnType,
    Kind,
    Misfit,
    fit,
    fit_value,
    naming_column,
    nanoseconds,
    parse_date,
    simplified,
)

Row: TypeAlias = dict[str, Any]
Encoder: TypeAlias = Callable[[Any], Any]
"""Gives a value in a form that pyarrow takes unaltered, or raises `Refusal`."""

DEEPEST = 20
DECLARED = b"forebay"
"""In a field's metadata, the key for the kind that `types=` declared."""

_MICROSECONDS = {"s": 10**6, "ms": 1000, "us": 1, "ns": 1}
_IN_UTC = ColumnType("timestamp")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALARS = frozenset(
    {type(None), bool, int, float, Decimal, str, bytes, date, datetime, time, timedelta, JSONText}
)
# By the start of the name that Arrow gives a type, less any "large_" or "fixed_size_".
_KINDS: dict[str, Kind] = {
    "bool": "boolean",
    "int": "integer",
    "uint": "integer",
    "float": "float",
    "double": "float",
    "decimal": "decimal",
    "string": "text",
    "binary": "bytes",
    "date": "date",
    "time": "time",
    "timestamp": "timestamptz",  # which keeps a time as it is given, with or without an offset
    "duration": "interval",
}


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
    if isinstance(value, dict):
        if not all(isinstance(key, str) and (key.isascii() or not _SURROGATE.search(key)) for key in value):
            raise Refusal("a key is not valid text, so it cannot name a Parquet column", code="value")
        fields = {}
        for key, inner in value.items():
            try:
                fields[key] = inner if type(inner) in _SCALARS else _normal(inner, depth + 1)
            except Refusal as error:
                raise error if depth else naming_column(error, key) from None
        return fields
    if isinstance(value, list):
        return [_normal(inner, depth + 1) for inner in value]
    return _normal(str(value) if kind is UUID else simplified(value), depth + 1)


def describe(field: Any) -> ColumnType | None:
    """What the field holds, or None if its type is not one for single values."""
    if (field.metadata or {}).get(DECLARED) == b"json":
        return ColumnType("json")
    name = str(_held_type(field)).removeprefix("large_").removeprefix("fixed_size_")
    kind = _KINDS.get(re.split("[^a-z_]", name)[0])
    return ColumnType(kind, bits=32 if name == "float" else 64) if kind else None


def is_printed_float(number: Decimal) -> bool:
    """Whether `number` is a float in its shortest spelling, or in the 17 digits that C programs print."""
    if not number.is_finite():
        return not number.is_snan()
    nearest = float(number)
    return number in (Decimal(repr(nearest)), Decimal(f"{nearest:.17g}"))


def to_table(rows: Sequence[Row], schema: Any, remedy: str) -> tuple[Any, list[Refusal | None]]:
    """The table of those rows that fit `schema`, and for each row None or the reason that it does not.

    Args:
        remedy: For a row that has a value for a key with no column.
    """
    pa = arrow()
    refusals: list[Refusal | None] = [None] * len(rows)
    names = set(schema.names)
    for place, row in enumerate(rows):
        if not names.issuperset(row) and (
            keys := [k for k in row.keys() - names if row[k] not in (None, {})]
        ):
            # The key may be data, so it is not logged.
            message = f"a row has a key that the Parquet schema lacks; {remedy}"
            refusals[place] = Refusal(message, code="column", detail=", ".join(sorted(keys)))
    arrays = []
    for field in schema:
        values, misfits = _encoded([row.get(field.name) for row in rows], field)
        out_of_range: list[int] = []
        arrays.append(pa.chunked_array(_convert(values, field.type, 0, out_of_range), field.type))
        misfits |= dict.fromkeys(out_of_range, Misfit(f"a value that its type, {field.type}, would alter"))
        for place, misfit in misfits.items():
            refusals[place] = refusals[place] or naming_column(misfit, field.name)
    kept = pa.array([each is None for each in refusals], pa.bool_())
    return pa.Table.from_arrays([array.filter(kept) for array in arrays], schema=schema), refusals


def _encoded(values: list[Any], field: Any) -> tuple[list[Any], dict[int, Refusal]]:
    """A column's values for pyarrow, with None for each that does not fit, and the reasons for those."""
    described = describe(field)
    if field.nullable and described and described.kind in ("boolean", "integer", "text", "bytes"):
        with suppress(Refusal):
            return fit(values, described, field.name), {}
    if field.nullable and _needs_no_fitting(values, field.type):
        return values, {}
    encode, encoded, misfits = _encoder(field), [], {}
    for place, value in enumerate(values):
        try:
            encoded.append(encode(value))
        except Refusal as error:
            encoded.append(None)
            misfits[place] = error
    return encoded, misfits


def _needs_no_fitting(values: list[Any], arrow_type: Any) -> bool:
    """A short cut for floats, dates and times in the types that a new column gets."""
    pa, types = arrow(), set(map(type, values)) - {type(None)}
    if types == {datetime} and arrow_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        return {value.tzinfo for value in values if value} == {arrow_type.tz and UTC}
    return (types, arrow_type) in [({float}, pa.float64()), ({date}, pa.date32())]


def _convert(values: list[Any], kind: Any, offset: int, misfits: list[int]) -> list[Any]:
    """`values` as a series of arrays. Those that pyarrow refuses are found by halving, and join `misfits`."""
    pa = arrow()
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


def _held_type(field: Any) -> Any:
    return field.type.value_type if arrow().types.is_dictionary(field.type) else field.type


def _encoder(field: Any) -> Encoder:
    described, nullable = describe(field), field.nullable
    encode = _scalar_encoder(described, _held_type(field)) if described else _collection_encoder(field.type)

    def encode_or_null(value: Any) -> Any:
        if value is None and not nullable:
            raise Misfit("None", "put a value")
        return None if value is None else encode(value)

    return encode_or_null


def _scalar_encoder(described: ColumnType, arrow_type: Any) -> Encoder:
    match described.kind:
        case "decimal":
            return lambda value: Decimal(str(fit_value(value, described)))
        case "float" if described.bits == 64:
            return partial(_double, described)
        case "date":
            return partial(_date, described)
        case "time" | "timestamptz" | "interval":
            has_zone = getattr(arrow_type, "tz", None) is not None
            return partial(_time, described, _MICROSECONDS[arrow_type.unit], has_zone)
    return lambda value: fit_value(value, described)


def _double(described: ColumnType, value: Any) -> Any:
    if type(value) is Decimal and not is_printed_float(value):
        raise Misfit("every digit of this number", "round it, or use a decimal column")
    return value if type(value) is float else fit_value(value, described)


def _date(described: ColumnType, value: Any) -> Any:
    day = fit_value(value, described)
    if type(parse_date(value) if type(value) is str else value) is datetime:
        raise Misfit("a time of day", "put a date, or use a timestamp column")
    return day


def _time(described: ColumnType, step: int, has_zone: bool, value: Any) -> Any:
    """A timestamp, a time of day or a duration, which must be a whole number of `step` microseconds."""
    fitted = fit_value(value, described)
    micros = fitted.microseconds if type(fitted) is timedelta else fitted.microsecond
    if micros % step or nanoseconds(value):
        raise Misfit("so many digits of a second", "round the time")
    if type(fitted) is datetime and (fitted.utcoffset() is not None) != has_zone:
        raise Misfit(f"a time {'without' if has_zone else 'with'} an offset")
    return fit_value(fitted, _IN_UTC).replace(tzinfo=UTC) if has_zone else fitted


def _collection_encoder(arrow_type: Any) -> Encoder:
    types = arrow().types
    if types.is_struct(arrow_type):
        return partial(_struct, {field.name: _encoder(field) for field in arrow_type})
    if types.is_map(arrow_type):
        return partial(_map, _encoder(arrow_type.key_field), _encoder(arrow_type.item_field))
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        element = _encoder(arrow_type.value_field)
        return lambda value: list(map(element, _require_type(list, value)))
    return _require_empty


def _require_type(shape: type, value: Any) -> Any:
    if type(value) is not shape:
        raise Misfit(f"a value of type {type(value).__name__} in place of a {shape.__name__}")
    return value


def _struct(encoders: dict[str, Encoder], value: Any) -> Row:
    if not _require_type(dict, value).keys() <= encoders.keys():
        raise Misfit("a key that its struct lacks", "remove the key, or use JSON Lines")
    return {name: encode(value.get(name)) for name, encode in encoders.items()}


def _map(encode_key: Encoder, encode_item: Encoder, value: Any) -> dict[Any, Any]:
    encoded = {encode_key(key): encode_item(item) for key, item in _require_type(dict, value).items()}
    if len(encoded) < len(value):
        raise Misfit("two keys that are the same in its type", "rename one")
    return encoded


def _require_empty(value: Any) -> None:
    """For the null type, which stands for empty mappings too, and for a type that is not known here."""
    if value != {}:
        raise Misfit(f"a value of type {type(value).__name__}")


def arrow() -> Any:
    return driver("pyarrow", "files")
