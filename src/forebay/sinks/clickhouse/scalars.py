"""Numbers, text and other single values as ClickHouse's columns hold them. These are `Fit` functions.

What a value means is left to the SQL sinks' rule, so that a row means the same here. These add only the
limits of ClickHouse's own types.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Mapping
from decimal import ROUND_HALF_UP, Context, Decimal
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any
from uuid import UUID

from forebay.values import NUMERAL, ColumnType, Kind, fit_value

_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)


def _meaning(kind: Kind, value: Any) -> Any:
    return fit_value(value, ColumnType(kind))


def _exact(value: Any) -> Decimal:
    number = value if type(value) in (int, float, Decimal) else _meaning("decimal", value)
    return Decimal(repr(number) if type(number) is float else number)


def integer(allowed: range, value: Any) -> int:
    number = value if type(value) is int else _exact(value)
    if not allowed.start <= number < allowed.stop or int(number) != number:
        raise ValueError("not a whole number in range")
    return int(number)


def floating(kind: str, value: Any) -> float:
    """A fraction is rounded to the column's precision. A whole number must keep its digits."""
    if type(value) is float and kind == "Float64":
        return value
    exact = _exact(value)
    stored = float(exact)
    if kind != "Float64":
        packed = struct.pack(">f", stored)
        (stored,) = struct.unpack(">f", packed if kind == "Float32" else packed[:2] + bytes(2))
    if exact.is_finite() and (math.isinf(stored) or (exact and not stored)):
        raise ValueError("out of range")
    if type(value) is not float and exact.as_tuple().exponent == 0 and stored != exact:
        raise ValueError("too many digits")
    return stored


def decimal(precision: int, scale: int, value: Any) -> Decimal:
    """Rounded to the column's scale, with halves away from zero, as in the SQL sinks."""
    context = Context(prec=precision, rounding=ROUND_HALF_UP)
    number = _exact(value).quantize(Decimal(1).scaleb(-scale), context=context)
    if not number.is_finite():
        raise ValueError("not a number")
    return number


def boolean(value: Any) -> bool:
    return value if type(value) is bool else bool(_meaning("boolean", value))


def string(value: Any) -> bytes:
    """Bytes as they are, and anything else as the text that a SQL sink would store."""
    data: bytes = value.encode() if type(value) is str else _meaning("bytes", value)
    return data


def fixed_string(size: int, value: Any) -> bytes:
    if len(data := string(value)) > size:
        raise ValueError("too long")
    return data.ljust(size, b"\0")


def enum(numbers: Mapping[str, int], value: Any) -> int:
    """A label, or the number that the column gives one. Where labels are numbers, only the label counts."""
    if isinstance(value, str) or any(map(NUMERAL.fullmatch, numbers)):
        return numbers[string(value).decode()]
    if type(value) is not int or value not in numbers.values():
        raise ValueError("not a member")
    return value


def uuid(value: Any) -> UUID:
    if isinstance(value, UUID):
        return value
    if not _UUID.fullmatch(value):
        raise ValueError("not a UUID")
    return UUID(value)


def ipv4(value: Any) -> IPv4Address:
    return IPv4Address(string(value).decode())


def ipv6(value: Any) -> IPv4Address | IPv6Address:
    address = ip_address(string(value).decode())
    if getattr(address, "scope_id", None):
        raise ValueError("the zone would be dropped")
    return address
