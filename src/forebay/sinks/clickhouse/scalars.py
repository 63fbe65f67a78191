"""ClickHouse's types for single values: what each holds, and the form of its values for the driver."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, TypeAlias

from forebay.values import NUMERAL, ColumnType, Misfit, fit_value, integers, nanoseconds

Encoder: TypeAlias = Callable[[Any], Any]
"""Gives a value in a form that the driver writes unchanged, or raises `Refusal`."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TEXT, _BYTES = ColumnType("text"), ColumnType("bytes")
_LONGEST_TIME = timedelta(hours=1000) - timedelta.resolution
_LAST_NANOSECOND_TIME = _EPOCH + timedelta(microseconds=2**63 // 1000 - 1)

# Outside these limits, some versions store the count of days or ticks but show another date.
_FIRST, _END = datetime(1900, 1, 1, tzinfo=UTC), datetime(2300, 1, 1, tzinfo=UTC)
_TYPES = {
    "Bool": ColumnType("boolean"),
    "UUID": ColumnType("uuid"),
    "Float64": ColumnType("float"),
    "Float32": ColumnType("float", bits=32),
    "BFloat16": ColumnType("float", bits=16),
    "Date": ColumnType("date", limits=(_EPOCH.date(), _EPOCH.date() + timedelta(2**16 - 1))),
    "Date32": ColumnType("date", limits=(_FIRST.date(), _END.date() - timedelta(1))),
    **dict.fromkeys(["Time", "Time64"], ColumnType("time", limits=(-_LONGEST_TIME, _LONGEST_TIME))),
    **dict.fromkeys(["String", "FixedString", "Enum8", "Enum16", "IPv4", "IPv6"], _TEXT),
}


def describe(column: Any, server_zone: tzinfo) -> ColumnType | None:
    """What the driver's type `column` holds, or None if it is not a type for single values."""
    name = column.base_type
    if sized := re.fullmatch(r"(U?)Int(\d+)", name):
        return ColumnType("integer", limits=integers(int(sized[2]), signed=not sized[1]))
    if name.startswith("Decimal"):
        return ColumnType("decimal", precision=column.prec, scale=column.scale, finite=True)
    if name.startswith("DateTime"):
        first, end = (_EPOCH, _EPOCH + timedelta(seconds=2**32)) if name == "DateTime" else (_FIRST, _END)
        last = _LAST_NANOSECOND_TIME if _scale(column) == 9 else end - timedelta.resolution
        return ColumnType("timestamptz", limits=(first, last), zone=column.tzinfo or server_zone, epoch=True)
    return _TYPES.get(name)


def encoder(column: Any, described: ColumnType) -> Encoder:
    match column.base_type:
        case "String":
            return lambda value: fit_value(value, _BYTES)
        case "FixedString":
            return partial(_fixed_string, ColumnType("bytes", size=column.byte_size))
        case "Enum8" | "Enum16":
            numbers = dict(zip(column.type_def.keys, column.type_def.values, strict=True))
            return partial(_enum, ColumnType("text", choices=tuple(numbers)), numbers)
        case "IPv4":
            return partial(_address, IPv4Address)
        case "IPv6":
            return partial(_address, ip_address)
        case "Date" | "Date32":
            return lambda value: date.toordinal(fit_value(value, described)) - _EPOCH.toordinal()
        case "DateTime" | "DateTime64":
            return partial(_ticks_since_epoch, described, _scale(column))
        case "Time" | "Time64":
            return partial(_ticks_since_midnight, described, _scale(column))
    return lambda value: fit_value(value, described)


def _scale(column: Any) -> int:
    """The digits of a second that a type for times keeps. Any further digits are dropped."""
    return getattr(column, "scale", 0)


def _fixed_string(described: ColumnType, value: Any) -> Any:
    return fit_value(value, described).ljust(described.size, b"\0")


def _enum(described: ColumnType, numbers: Mapping[str, int], value: Any) -> int:
    """A label, or the number that the column gives one. Where labels are numbers, only the label counts."""
    if type(value) is int and value in numbers.values() and not any(map(NUMERAL.fullmatch, numbers)):
        return value
    return numbers[fit_value(value, described)]


def _address(parse: Callable[[str], IPv4Address | IPv6Address], value: Any) -> IPv4Address | IPv6Address:
    try:
        address = parse(fit_value(value, _TEXT))
    except ValueError:
        raise Misfit("text that is not an IP address of its version") from None
    if getattr(address, "scope_id", None):
        raise Misfit("an IP address with a zone", "remove the zone")
    return address


def _ticks_since_epoch(described: ColumnType, scale: int, value: Any) -> int:
    moment = fit_value(value, described)
    if moment.utcoffset() is None:
        moment = moment.replace(tzinfo=described.zone)
    ticks: int = ((moment - _EPOCH) // timedelta.resolution * 1000 + nanoseconds(value)) // 10 ** (9 - scale)
    return ticks


def _ticks_since_midnight(described: ColumnType, scale: int, value: Any) -> int:
    length = fit_value(value, described)
    if not isinstance(length, timedelta):
        length = datetime.combine(date.min, length) - datetime.min
    ticks: int = (abs(length) // timedelta.resolution * 1000 + nanoseconds(value)) // 10 ** (9 - scale)
    return -ticks if length < timedelta(0) else ticks
