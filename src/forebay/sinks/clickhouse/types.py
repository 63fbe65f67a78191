"""Choosing how values are checked for each of ClickHouse's column types.

Neither the server nor the driver checks a value: left to them, 300 in a UInt8 is 44. So each column has a
`Fit` function, which gives the value in a form that the driver writes unchanged, or else raises.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Set
from datetime import tzinfo
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import jiter

from forebay.errors import Refusal
from forebay.rows import as_mapping, plain, to_json
from forebay.sinks.clickhouse import scalars, times
from forebay.sinks.connections import driver

Fit: TypeAlias = Callable[[Any], Any]
"""Gives the value to send, or raises one of `MISFITS`, whose message may quote the value."""

MISFITS = (ValueError, TypeError, ArithmeticError, LookupError, Refusal)

# The driver would send every value of a Dynamic column as text. The server converts this type without loss.
_DYNAMIC = re.compile(r"\bDynamic(\([^()]*\))?(?=[,)]|$)")
_DYNAMIC_AS = (
    "Variant(String, Bool, Int64, Int256, Float64, JSON, "
    "Array(Nullable(String)), Array(Nullable(Bool)), Array(Nullable(Int64)), Array(Nullable(Float64)))"
)
_PLAIN_FITS: dict[str, Fit] = {
    "String": scalars.string,
    "Bool": scalars.boolean,
    "UUID": scalars.uuid,
    "IPv4": scalars.ipv4,
    "IPv6": scalars.ipv6,
}
_KINDS = {
    "integer": r"U?Int\d+",
    "decimal": r"Decimal\d*",
    "float": r"B?Float\d+",
    "boolean": "Bool",
    "date": r"Date\d*",
    "timestamp": r"DateTime\d*",
    "json": "JSON|Array|Map|Tuple|Nested",
    "text": r"String|FixedString|Enum\d+|UUID|IPv\d",
}


class Column(NamedTuple):
    declared: str
    """Its type, as the server spells it."""
    fit: Fit
    sent_as: Any = None
    """The driver's object for the type that values are sent in."""
    converted: bool = False
    """The server must convert what is sent to the declared type."""

    def kind(self) -> tuple[str, bool]:
        """What sort of value it holds, in words that all sinks share, and whether it is nullable."""
        inner = self.sent_as
        if inner is None:
            return "other", False
        inner = inner.element_type if inner.base_type == "SimpleAggregateFunction" else inner
        kinds = (kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, inner.base_type))
        return next(kinds, "other"), _is_nullable(inner)


@lru_cache(maxsize=1024)
def column_for(declared: str, server_zone: tzinfo) -> Column:
    parse = driver("clickhouse_connect.datatypes.registry", "clickhouse").get_from_name
    try:
        sent_as = parse(declared)
        if converted := sent_as.insert_name != sent_as.name:
            sent_as = parse(_DYNAMIC.sub(_DYNAMIC_AS, declared))
    except driver("clickhouse_connect.driver.exceptions", "clickhouse").Error:
        return Column(declared, _unknown_to_driver)
    return Column(declared, _fit(sent_as, server_zone), sent_as, converted)


def insert_context() -> Any:
    """What the driver's `write_column` needs. It holds no settings, since fitted values need none."""
    return driver("clickhouse_connect.driver.insert", "clickhouse").InsertContext("", [], [])


def _is_nullable(column: Any) -> bool:
    return bool(column.nullable or column.base_type == "Variant")


def _fit(column: Any, zone: tzinfo) -> Fit:
    if column.base_type == "SimpleAggregateFunction":
        return _fit(column.element_type, zone)
    fit, nullable = _fit_present(column, zone), _is_nullable(column)

    def fit_value(value: Any) -> Any:
        if isinstance(value, Enum):
            value = plain(value)
        if value is not None:
            return fit(value)
        if not nullable:
            raise ValueError("not nullable")
        return None

    return fit_value


def _fit_present(column: Any, zone: tzinfo) -> Fit:
    kind = column.base_type
    if sized := re.fullmatch(r"(U?)Int(\d+)", kind):
        count = 2 ** int(sized[2])
        return partial(scalars.integer, range(count) if sized[1] else range(-count // 2, count // 2))
    if kind.startswith("Decimal"):
        return partial(scalars.decimal, column.prec, column.scale)
    match kind:
        case "FixedString":
            return partial(scalars.fixed_string, column.byte_size)
        case "Enum8" | "Enum16":
            return partial(scalars.enum, dict(zip(column.type_def.keys, column.type_def.values, strict=True)))
        case "Float32" | "Float64" | "BFloat16":
            return partial(scalars.floating, kind)
        case "Date" | "Date32":
            return partial(times.days, times.DAYS[kind])
        case "DateTime" | "DateTime64":
            scale = getattr(column, "scale", 0)
            return partial(times.ticks_since_epoch, times.SECONDS[kind], scale, column.tzinfo or zone)
        case "Time" | "Time64":
            return partial(times.ticks_since_midnight, getattr(column, "scale", 0))
        case "Array":
            return partial(_array, _fit(column.element_type, zone))
        case "Nested":
            names, fits = column.element_names, [_fit(each, zone) for each in column.element_types]
            return partial(_array, lambda row: dict(zip(names, _tuple(names, fits, row), strict=True)))
        case "Map":
            return partial(_map, _fit(column.key_type, zone), _fit(column.value_type, zone))
        case "Tuple":
            return partial(_tuple, column.element_names, [_fit(each, zone) for each in column.element_types])
        case "Variant":
            return partial(_variant, [(member, _fit(member, zone)) for member in column.element_types])
        case "JSON":
            fits = [_fit(typed, zone) for typed in column.typed_types]
            return partial(_json, dict(zip(column.typed_paths, fits, strict=True)))
    return _PLAIN_FITS.get(kind) or partial(_checked_by_driver, column)


def _unknown_to_driver(value: Any) -> None:
    raise TypeError("the type is newer than the driver")


def _checked_by_driver(column: Any, value: Any) -> Any:
    """For the remaining types, such as `Point`. A trial keeps one bad value from failing its whole block."""
    try:
        column.write_column([value], bytearray(), insert_context())
    except Exception:
        raise ValueError("the driver cannot write it") from None
    return value


def _array(fit: Fit, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | Set):
        raise TypeError("not a list")
    return [fit(element) for element in value]


def _map(fit_key: Fit, fit_value: Fit, value: Any) -> dict[Any, Any]:
    fields = as_mapping(value)
    fitted = {fit_key(key): fit_value(inner) for key, inner in fields.items()}
    if len(fitted) < len(fields):
        raise ValueError("two keys are the same in this type")
    return fitted


def _tuple(names: tuple[str, ...], fits: list[Fit], value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or (names and hasattr(value, "_fields")):
        fields = as_mapping(value)
        if not names or fields.keys() != set(names):
            raise ValueError("other keys than the tuple's")
        value = [fields[name] for name in names]
    return tuple(fit(element) for fit, element in zip(fits, value, strict=True))


def _variant(members: list[tuple[Any, Fit]], value: Any) -> Any:
    """The smallest member of the value's own type that holds it; else text; else any member that does."""

    def preference(pair: tuple[Any, Fit]) -> tuple[bool, bool, int]:
        return not _is_own_type(pair[0], value), pair[0].base_type != "String", pair[0].byte_size

    typed = driver("clickhouse_connect.datatypes.dynamic", "clickhouse").typed_variant
    for member, fit in sorted(members, key=preference):
        try:
            return typed(fit(value), member.name)
        except MISFITS:
            continue
    raise ValueError("no member holds it")


def _is_own_type(column: Any, value: Any) -> bool:
    if column.base_type == "Array" and isinstance(value, list | tuple):
        return all(each is None or _is_own_type(column.element_type, each) for each in value)
    return type(value) is column.python_type


def _json(typed_paths: Mapping[str, Fit], value: Any) -> str:
    """The server parses this text itself, so what it would alter is refused here."""
    text = to_json(as_mapping(value))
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
    """Outside its typed paths, JSON has only 64-bit integers and floats."""
    if isinstance(value, list):
        if any(isinstance(each, Decimal) for each in value):  # then all its numbers become floats
            value = [Decimal(each) if type(each) is int else each for each in value]
        for each in value:
            _check_json_numbers(each, True)
    elif isinstance(value, dict) and in_array:  # `_paths` visits any other
        for each in value.values():
            _check_json_numbers(each, True)
    elif isinstance(value, int):
        scalars.integer(range(-(2**63), 2**64), value)
    elif isinstance(value, Decimal) and Decimal(repr(float(value))) != value:
        raise ValueError("too many digits")
