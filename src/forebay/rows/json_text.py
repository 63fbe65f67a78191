"""Writing values as JSON, the same way for every sink. What JSON would alter is refused."""

from __future__ import annotations

import base64
import json
import sys
from collections import deque
from collections.abc import Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

import jiter

from forebay.errors import Refusal
from forebay.rows.records import as_mapping, attribute_names, field_reader
from forebay.rows.scalars import STANDARD_SCALARS, native

LONE_SURROGATE = "some text holds a lone surrogate, which UTF-8 cannot carry; remove it or put bytes"

_DEEPEST = 200
_BASES: list[tuple[type, Any]] = [(str, str.__str__), (int, int.__int__), (float, float.__float__)]
_TEXT_LIKE = (Decimal, UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


class JSONText:
    """A JSON value as a CSV cell spells it. A JSON column gets that spelling, in which `null` is not NULL."""

    __module__ = "forebay.rows"  # the name that a spool or a dead letter stores
    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type[JSONText], tuple[str]]:
        return JSONText, (self._text,)


def plain(value: Any) -> Any:
    """One step from a value that JSON lacks towards one that it has. The step may give None.

    Times become ISO 8601 text, durations seconds, bytes base64, a Decimal text with all its digits, and a
    record a dict. NumPy's and pandas' values become `native`.

    Raises:
        Refusal: There is no such step.
    """
    if (converted := native(value)) is not value:
        return converted
    if isinstance(value, JSONText):
        return json.loads(str(value), parse_float=Decimal)
    if isinstance(value, Enum):
        return value.value
    for base, exactly in _BASES:
        if isinstance(value, base):
            return exactly(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, _TEXT_LIKE) or _is_pydantic_url(value):
        return str(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, tuple | Set | deque):  # within a row, a named tuple is an array like any other
        return list(value)
    kind: type = type(value)
    if field_reader(kind) is not None:
        return as_mapping(value)
    message = f"a value of type {kind.__name__} cannot be stored; convert it before the put"
    raise Refusal(message, code="value")


def _is_pydantic_url(value: object) -> bool:
    return type(value).__module__.startswith("pydantic") and hasattr(value, "unicode_string")


def to_json(value: Any) -> str:
    """`value` as compact JSON, in which a Decimal is a number with all its digits.

    Raises:
        Refusal: It holds NaN, a lone surrogate, an unknown type, over 200 levels (as a cycle does), or
            keys such as 1 and "1" that JSON would merge.
    """
    try:
        data = _encode(value)
    except RecursionError:
        raise _refusal("a value holds itself or is nested over 200 levels deep; flatten it") from None
    except UnicodeEncodeError:
        raise _refusal(LONE_SURROGATE) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise _refusal("a value, such as NaN or an infinity, cannot be written as JSON", error) from None
    try:
        jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        if "duplicate key" in str(error):
            raise _refusal('two keys are the same in JSON, as 1 and "1" are; rename one') from None
        raise _refusal("a value could not be read back from JSON", error) from None
    return data.decode()


def each_to_json(values: list[Any]) -> list[str]:
    """`to_json` of each, at less cost: they are all read back at once."""
    try:
        encoded = list(map(_encode, values))
        jiter.from_json(b"[%b]" % b",".join(encoded), catch_duplicate_keys=True, cache_mode="keys")
    except (TypeError, ValueError, RuntimeError):
        return list(map(to_json, values))  # which names the cause
    return list(map(bytes.decode, encoded))


def _encode(value: Any) -> bytes:
    if "pandas" in sys.modules:
        value = _expanded(value, _DEEPEST)
    return jiter.to_json(value, allow_inf_nan=False, fallback=_expanded_plain)


def _expanded_plain(value: Any) -> Any:
    return _expanded(plain(value), _DEEPEST) if "pandas" in sys.modules else plain(value)


def _expanded(value: Any, levels: int) -> Any:
    """Converts pandas' times in all that jiter looks into by itself. It would take them for datetimes."""
    kind: type = type(value)
    if kind in STANDARD_SCALARS:
        return value
    if levels < 0:
        raise RecursionError
    if attribute_names(kind) is not None:
        value = as_mapping(value)
    if isinstance(value, dict):
        if STANDARD_SCALARS.issuperset(map(type, value.values())):
            return value
        return {key: _expanded(inner, levels - 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(inner, levels - 1) for inner in value]
    return native(value)


def _refusal(message: str, cause: object = "") -> Refusal:
    return Refusal(message, code="value", detail=str(cause))
