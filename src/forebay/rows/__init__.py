"""Rows: copying them as they are put, reading them as mappings, and writing nested values as JSON."""

from __future__ import annotations

import base64
import copy
import dataclasses
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from uuid import UUID

import jiter

from forebay.errors import BadItem

LONE_SURROGATE = "some text holds a lone surrogate, which UTF-8 cannot carry; remove it or put bytes"

_IMMUTABLE = frozenset(
    {str, int, float, bool, type(None), bytes, datetime, date, time, timedelta, Decimal, UUID}
)
_BASES: list[tuple[type, Any]] = [(str, str.__str__), (int, int.__int__), (float, float.__float__)]
_TEXT_LIKE = (Decimal, UUID, PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


def snapshot(row: Any) -> Any:
    """A deep copy of `row`. It never raises: what cannot be copied is left for the write to refuse."""
    try:
        if type(row) is not dict:
            return _copy(row)
        # This runs in every put, so a flat dict is spared the call.
        twin = row.copy()
        for value in twin.values():
            if type(value) not in _IMMUTABLE:
                return _copy(twin)
        return twin
    except Exception:
        return row.copy() if type(row) is dict else row


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict or kind is list:
        twin = value.copy()
        for place, inner in twin.items() if kind is dict else enumerate(twin):
            if type(inner) not in _IMMUTABLE:
                twin[place] = _copy(inner)
        return twin
    if kind is tuple:
        return tuple(_copy(list(value)))
    if isinstance(value, Mapping):
        return _copy(dict(value))
    if _is_record(value):
        twin = copy.copy(value)
        for name, inner in _fields(value).items():
            if type(inner) not in _IMMUTABLE:
                object.__setattr__(twin, name, _copy(inner))  # it may be frozen
        return twin
    if kind is memoryview:
        return bytes(value)
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _is_record(value: object) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields(record: Any) -> dict[str, Any]:
    kind: type = type(record)
    return {name: getattr(record, name) for name in _field_names(kind)}


@lru_cache(maxsize=256)
def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def as_mapping(row: Any) -> dict[Any, Any]:
    """The keys and values of a row, which the caller must not change.

    Raises:
        BadItem: It is neither a mapping nor a dataclass instance.
    """
    if type(row) is dict:
        return row
    try:
        if isinstance(row, Mapping):
            return dict(row)
        if _is_record(row):
            return _fields(row)
    except Exception as error:
        raise BadItem(f"reading a {type(row).__name__} row raised {type(error).__name__}") from error
    raise BadItem(f"a row is of type {type(row).__name__}; put a mapping or a dataclass instance")


def plain(value: Any) -> Any:
    """One step from a value that JSON lacks towards one that it has.

    Times become ISO 8601 text, durations seconds, bytes base64, and a Decimal text with all its digits.

    Raises:
        BadItem: There is no such step.
    """
    if isinstance(value, Enum):
        return value.value
    for base, exactly in _BASES:
        if isinstance(value, base):
            return exactly(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, _TEXT_LIKE):
        return str(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping) or _is_record(value):
        return as_mapping(value)
    if isinstance(value, Set | deque):
        return list(value)
    if type(value).__module__ == "numpy" and getattr(value, "dtype", None) is not None:
        converted = value.tolist()
        # A long double stays as it is, and a time in nanoseconds would turn into a bare integer.
        if type(converted) is not type(value) and value.dtype.kind in "biufU":
            return converted
    raise BadItem(f"a value of type {type(value).__name__} cannot be stored; convert it before the put")


def each_to_json(values: list[Any]) -> list[str]:
    """`to_json` of each, at less cost: they are all read back at once."""
    try:
        encoded = [jiter.to_json(value, allow_inf_nan=False, fallback=plain) for value in values]
        jiter.from_json(b"[%b]" % b",".join(encoded), catch_duplicate_keys=True, cache_mode="keys")
    except (TypeError, ValueError, RuntimeError):
        return list(map(to_json, values))  # which names the cause
    return list(map(bytes.decode, encoded))


def to_json(value: Any) -> str:
    """`value` as compact JSON, in which a Decimal is a number with all its digits.

    Raises:
        BadItem: It holds NaN, a lone surrogate, an unknown type, over 200 levels (as a cycle does), or
            keys such as 1 and "1" that JSON would merge.
    """
    try:
        data = jiter.to_json(value, allow_inf_nan=False, fallback=plain)
    except RecursionError:
        raise BadItem("a value holds itself or is nested over 200 levels deep; flatten it") from None
    except UnicodeEncodeError:
        raise BadItem(LONE_SURROGATE) from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadItem(f"a value cannot be stored as JSON: {error}") from None
    try:
        jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        if "duplicate key" in str(error):
            raise BadItem(
                'two keys of a mapping are the same in JSON, as 1 and "1" are; rename one'
            ) from None
        raise BadItem(f"a value could not be read back from JSON: {error}") from None
    return data.decode()
