"""An encoder for each of ClickHouse's column types, and the types that hold other types.

Neither the server nor the driver checks a value: left to them, 300 in a UInt8 is 44. So every value is fitted
here, and given to the driver in a form that it writes unchanged.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import tzinfo
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jiter

from forebay.errors import Refusal
from forebay.rows import as_mapping, to_json
from forebay.rows.scalars import STANDARD_SCALARS
from forebay.sinks.clickhouse import scalars
from forebay.sinks.clickhouse.scalars import Encoder
from forebay.sinks.connections import driver
from forebay.values import ColumnType, Misfit, TableColumn, fit_value, simplified

# The driver would send every value of a Dynamic column as text. The server converts this type without loss.
_DYNAMIC = re.compile(r"\bDynamic(\([^()]*\))?(?=[,)]|$)")
_DYNAMIC_AS = (
    "Variant(String, Bool, Int64, Int256, Float64, JSON, "
    "Array(Nullable(String)), Array(Nullable(Bool)), Array(Nullable(Int64)), Array(Nullable(Float64)))"
)
_NESTED = ColumnType("json", reads_json=True)
# Outside its typed paths, a JSON column has only 64-bit integers and floats.
_JSON_INTEGER = ColumnType("integer", limits=(-(2**63), 2**64 - 1))
_JSON_FRACTION = ColumnType("decimal", doubles=True)


class ColumnEncoding(NamedTuple):
    declared: str
    """Its type, as the server spells it."""
    encode: Encoder
    described: TableColumn = TableColumn(ColumnType("other"), nullable=False)
    sent_as: Any = None
    """The driver's object for the type that values are sent in."""
    converted: bool = False
    """The server must convert what is sent to the declared type."""


@lru_cache(maxsize=1024)
def column_for(declared: str, server_zone: tzinfo) -> ColumnEncoding:
    parse = driver("clickhouse_connect.datatypes.registry", "clickhouse").get_from_name
    try:
        sent_as = parse(declared)
        if converted := sent_as.insert_name != sent_as.name:
            sent_as = parse(_DYNAMIC.sub(_DYNAMIC_AS, declared))
    except driver("clickhouse_connect.driver.exceptions", "clickhouse").Error:
        return ColumnEncoding(declared, _unknown_to_driver)
    held = _held_type(sent_as)
    described = TableColumn(scalars.describe(held, server_zone) or _NESTED, _is_nullable(held))
    return ColumnEncoding(declared, _encoder(sent_as, server_zone), described, sent_as, converted)


def insert_context() -> Any:
    """What the driver's `write_column` needs. It holds no settings, since fitted values need none."""
    return driver("clickhouse_connect.driver.insert", "clickhouse").InsertContext("", [], [])


def _is_nullable(column: Any) -> bool:
    return bool(column.nullable or column.base_type == "Variant")


def _held_type(column: Any) -> Any:
    return column.element_type if column.base_type == "SimpleAggregateFunction" else column


def _encoder(column: Any, zone: tzinfo) -> Encoder:
    column = _held_type(column)
    described, nullable = scalars.describe(column, zone), _is_nullable(column)
    encode = scalars.encoder(column, described) if described else _collection_encoder(column, zone)

    def encode_or_null(value: Any) -> Any:
        # An enum's value or pandas' NA may be None. A record stays whole, for the names of its fields.
        if type(value) not in STANDARD_SCALARS and (described or isinstance(value, Enum)):
            value = simplified(value)
        if value is not None:
            return encode(value)
        if not nullable:
            raise Misfit("None", "put a value, or make the column Nullable")
        return None

    return encode_or_null


def _collection_encoder(column: Any, zone: tzinfo) -> Encoder:
    def encoders(types: list[Any]) -> list[Encoder]:
        return [_encoder(each, zone) for each in types]

    match column.base_type:
        case "Array":
            return partial(_array, _encoder(column.element_type, zone))
        case "Nested":
            names, each = column.element_names, encoders(column.element_types)
            return partial(_array, lambda row: dict(zip(names, _tuple(names, each, row), strict=True)))
        case "Map":
            return partial(_map, _encoder(column.key_type, zone), _encoder(column.value_type, zone))
        case "Tuple":
            return partial(_tuple, column.element_names, encoders(column.element_types))
        case "Variant":
            members = column.element_types
            return partial(_variant, list(zip(members, encoders(members), strict=True)))
        case "JSON":
            return partial(_json, dict(zip(column.typed_paths, encoders(column.typed_types), strict=True)))
    return partial(_checked_by_driver, column)


def _unknown_to_driver(value: Any) -> None:
    raise Misfit("any value, since the driver does not know its type", "upgrade clickhouse-connect")


def _checked_by_driver(column: Any, value: Any) -> Any:
    """For the remaining types, such as `Point`. A trial keeps one bad value from failing its whole block."""
    try:
        column.write_column([value], bytearray(), insert_context())
    except Exception:
        raise Misfit(f"this {type(value).__name__}") from None
    return value


def _fields(value: Any) -> Mapping[Any, Any]:
    try:
        return as_mapping(value)
    except (TypeError, Refusal):
        raise Misfit(f"a value of type {type(value).__name__}", "put a mapping") from None


def _array(encode: Encoder, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | Set):
        raise Misfit(f"a value of type {type(value).__name__}", "put a list")
    return [encode(element) for element in value]


def _map(encode_key: Encoder, encode_value: Encoder, value: Any) -> dict[Any, Any]:
    fields = _fields(value)
    encoded = {encode_key(key): encode_value(inner) for key, inner in fields.items()}
    if len(encoded) < len(fields):
        raise Misfit("two keys that are the same in its type", "rename one")
    return encoded


def _tuple(names: tuple[str, ...], encoders: list[Encoder], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or (names and hasattr(value, "_fields")):
        fields = _fields(value)
        if not names or fields.keys() != set(names):
            raise Misfit("other keys than its tuple's")
        value = [fields[name] for name in names]
    if len(value) != len(encoders):
        raise Misfit(f"{len(value)} values in a tuple of {len(encoders)}")
    return tuple(encode(element) for encode, element in zip(encoders, value, strict=True))


def _variant(members: list[tuple[Any, Encoder]], value: Any) -> Any:
    """The smallest member of the value's own type that holds it; else text; else any member that does."""

    def preference(pair: tuple[Any, Encoder]) -> tuple[bool, bool, int]:
        return not _is_own_type(pair[0], value), pair[0].base_type != "String", pair[0].byte_size

    typed = driver("clickhouse_connect.datatypes.dynamic", "clickhouse").typed_variant
    for member, encode in sorted(members, key=preference):
        with suppress(Refusal):
            return typed(encode(value), member.name)
    raise Misfit(f"this {type(value).__name__} in any of its types")


def _is_own_type(column: Any, value: Any) -> bool:
    if column.base_type == "Array" and isinstance(value, list | tuple):
        return all(each is None or _is_own_type(column.element_type, each) for each in value)
    return type(value) is column.python_type


def _json(typed_paths: Mapping[str, Encoder], value: Any) -> str:
    """The server parses this text itself, so what it would alter is refused here."""
    text = to_json(_fields(value))
    for path, leaf in _paths(jiter.from_json(text.encode(), float_mode="decimal"), ""):
        if leaf is not None:
            typed_paths.get(path, _check_json_numbers)(leaf)
    return text


def _paths(fields: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        yield prefix + key, value
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{key}.")


def _check_json_numbers(value: Any, in_array: bool = False) -> None:
    if isinstance(value, list):
        if any(isinstance(each, Decimal) for each in value):  # then all its numbers become floats
            value = [Decimal(each) if type(each) is int else each for each in value]
        for each in value:
            _check_json_numbers(each, True)
    elif isinstance(value, dict) and in_array:  # `_paths` visits the dicts that are not in an array
        for each in value.values():
            _check_json_numbers(each, True)
    elif isinstance(value, int | Decimal):
        fit_value(value, _JSON_INTEGER if isinstance(value, int) else _JSON_FRACTION)
