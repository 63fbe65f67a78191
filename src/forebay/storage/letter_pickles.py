"""Stores a dead letter's item once, in a form that can be both retried and shown.

A retry needs the item itself, so it is pickled. Listing and exporting need its fields, and must work where
its class cannot be imported and without running the code that a pickle can name. So the first pickle in a
letter names only the standard classes below, and is read by an unpickler that refuses all others.

For most items, that one pickle is the item. Any other item follows a pickle of its fields. The two share one
memo, so the second refers to the text and bytes in the first instead of repeating them.
"""

from __future__ import annotations

import pickle
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from io import BytesIO
from typing import Any
from uuid import UUID

from forebay.errors import BadItem
from forebay.storage.codec import PICKLE_PROTOCOL

_CLASSES = frozenset({date, datetime, time, timedelta, timezone, Decimal, UUID})
_CLASSES_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in _CLASSES}
_SCALARS = frozenset({str, int, float, bool, type(None), bytes, bytearray, date, timedelta, Decimal, UUID})
_BUILT_IN = _SCALARS | {dict, list, tuple}


class _NotStandard(Exception):
    """The value has a class that `load_fields` would refuse."""


class _Pickler(pickle.Pickler):
    standard_only = True

    def reducer_override(self, value: Any) -> Any:
        """Called for each value but text, bytes, numbers and the built-in containers."""
        kind = type(value)
        if self.standard_only and (value if kind is type else kind) not in _CLASSES:
            raise _NotStandard
        return NotImplemented


class _StandardUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _CLASSES_BY_NAME:
            raise pickle.UnpicklingError("the first pickle of a letter may name only standard classes")
        return _CLASSES_BY_NAME[module, name]


def dump(item: Any) -> tuple[bytes, bool]:
    """The pickles of `item`, and whether its fields hold a `repr` in place of some value."""
    if type(item) in _BUILT_IN:
        try:
            _Pickler(buffer := BytesIO(), PICKLE_PROTOCOL).dump(item)
            return buffer.getvalue(), False
        except _NotStandard:
            pass
    fields, has_repr = standard_fields(item)
    pickler = _Pickler(buffer := BytesIO(), PICKLE_PROTOCOL)
    pickler.dump(fields)
    pickler.standard_only = False
    pickler.dump(item)
    return buffer.getvalue(), has_repr


def load_fields(data: bytes) -> Any:
    """The item's fields. This imports nothing and runs none of the item's code."""
    return _StandardUnpickler(BytesIO(data)).load()


def load_item(data: bytes) -> Any:
    """The item itself. This can run code, so `data` must come from a private file."""
    unpickler = pickle.Unpickler(buffer := BytesIO(data))
    first = unpickler.load()
    return unpickler.load() if buffer.tell() < len(data) else first


def standard_fields(item: Any) -> tuple[Any, bool]:
    """`item` in standard types as the sinks would read it, and whether a `repr` stands in for some value."""
    unreadable: list[object] = []
    try:
        return _standard(item, unreadable), bool(unreadable)
    except Exception:  # It holds itself, or a key cannot be hashed once it is converted.
        return safe_repr(item), True


def safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _standard(value: Any, unreadable: list[object]) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        return {
            key if type(key) is str else _standard(key, unreadable): (
                inner if type(inner) in _SCALARS else _standard(inner, unreadable)
            )
            for key, inner in value.items()
        }
    if kind is list or kind is tuple:
        return kind([_standard(inner, unreadable) for inner in value])
    if kind is datetime or kind is time:
        offset = value.utcoffset()
        return value.replace(tzinfo=None if offset is None else timezone(offset))
    return _standard(_converted(value, unreadable), unreadable)


def _converted(value: Any, unreadable: list[object]) -> Any:
    """One step towards a standard type."""
    import forebay.rows as rows  # here, so that `import forebay` loads no extension

    for convert in (rows.fields_of, rows.plain):
        with suppress(BadItem):
            return convert(value)
    if isinstance(value, list | tuple):
        return list(value)
    unreadable.append(value)
    return safe_repr(value)
