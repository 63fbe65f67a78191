"""Stores a dead letter's item once, in a form that can be both retried and shown.

A retry needs the item itself, so it is pickled. Listing and exporting need its fields, and must work where
its class cannot be imported and without running the code that a pickle can name. So the first pickle in a
letter names only the standard classes below, and is read by an unpickler that refuses all others.

For most items, that one pickle is the item. Any other item follows a pickle of its fields. The two share one
memo, so the second refers to the text and bytes in the first instead of repeating them.

Finding the fields can take many times as long as pickling, as with an array or a data frame. When a process
is about to end and time is short, the name of the item's class stands in for them.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from io import BytesIO
from operator import is_
from typing import Any
from uuid import UUID

from forebay.errors import BadItem
from forebay.storage.codec import PICKLE_PROTOCOL

_CLASSES = (date, datetime, time, timedelta, timezone, Decimal, UUID)
_CLASSES_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in _CLASSES}
_SCALARS = frozenset({str, int, float, bool, type(None), bytes, bytearray, date, timedelta, Decimal, UUID})


class _StandardUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _CLASSES_BY_NAME:
            raise pickle.UnpicklingError("the first pickle of a letter may name only standard classes")
        return _CLASSES_BY_NAME[module, name]


class _NotingPickler(pickle.Pickler):
    """Python asks it only about values that are not of the built-in types."""

    all_standard = True

    def reducer_override(self, value: Any) -> Any:
        self.all_standard &= (value if type(value) is type else type(value)) in _CLASSES
        return NotImplemented


def dump_in_a_hurry(item: Any) -> tuple[bytes, bool]:
    """As `dump`, at the cost of pickling alone."""
    pickler = _NotingPickler(buffer := BytesIO(), PICKLE_PROTOCOL)
    pickler.dump(item)
    if pickler.all_standard:
        return buffer.getvalue(), False
    # Pickles that are read together share a memo, to which this first one adds nothing.
    first = pickle.Pickler(start := BytesIO(), PICKLE_PROTOCOL)
    first.fast = True
    first.dump(class_only(item))
    return start.getvalue() + buffer.getvalue(), True


def class_only(item: object) -> str:
    return f"<{type(item).__name__}, saved without its fields for lack of time>"


def dump(item: Any) -> tuple[bytes, bool]:
    """The pickles of `item`, and whether its fields hold a `repr` in place of some value."""
    fields, has_repr = standard_fields(item)
    if fields is item:
        return pickle.dumps(item, PICKLE_PROTOCOL), False
    pickler = pickle.Pickler(buffer := BytesIO(), PICKLE_PROTOCOL)
    pickler.dump(fields)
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
        return _standard(item, unreadable, is_row=True), bool(unreadable)
    except Exception:  # The item holds itself, or a key cannot be hashed once it is converted.
        return safe_repr(item), True


def safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)


def _standard(value: Any, unreadable: list[object], is_row: bool = False) -> Any:
    """Gives `value` itself if all of it is standard already."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is datetime or kind is time:
        if value.tzinfo is None or type(value.tzinfo) is timezone:
            return value
        offset = value.utcoffset()
        return value.replace(tzinfo=None if offset is None else timezone(offset))
    if kind is dict:
        converted = value
        for key, inner in value.items():
            if type(inner) not in _SCALARS and (standard := _standard(inner, unreadable)) is not inner:
                converted = value.copy() if converted is value else converted
                converted[key] = standard
        if _SCALARS.issuperset(map(type, value)):
            return converted
        return {_standard(key, unreadable): inner for key, inner in converted.items()}
    if kind is list or kind is tuple:
        if _SCALARS.issuperset(map(type, value)):
            return value
        inners = [_standard(inner, unreadable) for inner in value]
        return value if all(map(is_, inners, value)) else kind(inners)
    return _standard(_converted(value, unreadable, is_row), unreadable)


def _converted(value: Any, unreadable: list[object], is_row: bool) -> Any:
    """One step towards a standard type. A named tuple has fields as a row, and is a list inside one."""
    fields_of, plain = _converters()
    for convert in (fields_of, plain) if is_row else (plain, fields_of):
        try:
            return convert(value)
        except BadItem:
            continue
    if isinstance(value, list):
        return list(value)
    unreadable.append(value)
    return safe_repr(value)


@cache
def _converters() -> tuple[Callable[[Any], Any], ...]:
    from forebay.rows import fields_of, plain  # here, so that `import forebay` loads no extension

    return fields_of, plain
