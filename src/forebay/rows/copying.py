"""Copying a row as it is put, so that the caller may change or reuse its own."""

from __future__ import annotations

import copy
import gc
from collections.abc import Mapping, Sequence
from typing import Any

from forebay.rows.records import attribute_names, field_reader, not_a_row
from forebay.rows.scalars import STANDARD_SCALARS

_UNCHANGING = set(STANDARD_SCALARS)
"""Exact types that a copy may share. NumPy's and pandas' scalars are added as they are first seen."""
_MOST_VALUES_COPIED = 100_000
_DEEPEST = 700
"""Stops an item that holds itself short of the recursion limit, where any destructor that ran would fail."""


def snapshot(row: Any) -> Any:
    """A deep copy of `row`. A record keeps its class, and any mapping becomes a dict.

    Raises:
        TypeError: No item of its type can be a row.
    """
    if type(row) is dict:
        # This runs in every put. For a flat dict, a plain loop is faster than `map` or `all`.
        copied = row.copy()
        for value in copied.values():
            if type(value) not in _UNCHANGING:
                return _copy_or_share(copied)
        return copied
    kind: type = type(row)
    if field_reader(kind) is None:
        raise TypeError(not_a_row(row))
    return _copy_or_share(row)


def flat_copies(rows: Sequence[Any]) -> list[Any] | None:
    """A copy of each row, if all are dicts of scalars. It runs no user's code, and never raises.

    Other rows give None. Their copies may be large, so each should be made only when there is room for it.
    """
    if set(map(type, rows)) != {dict} or (count := sum(map(len, rows))) > _MOST_VALUES_COPIED:
        return None
    copies = list(map(dict.copy, rows))
    # This lists the values in a third of the time that `dict.values` takes. It adds keys that are not text.
    values = gc.get_referents(*copies)
    return copies if len(values) == count and _UNCHANGING.issuperset(map(type, values)) else None


def deep_copy(item: Any) -> Any:
    """A deep copy of any item. It never raises: what cannot be copied is shared, for the write to refuse."""
    return snapshot(item) if type(item) is dict else _copy_or_share(item)


def _copy_or_share(item: Any) -> Any:
    try:
        return _copy(item, 0)
    except Exception:
        return item


def _copy(value: Any, depth: int) -> Any:
    kind: type = type(value)
    if kind in _UNCHANGING:
        return value
    if (depth := depth + 1) > _DEEPEST:
        raise RecursionError
    if kind is dict or kind is list:
        copied = value.copy()
        for place, inner in copied.items() if kind is dict else enumerate(copied):
            if type(inner) not in _UNCHANGING:
                copied[place] = _copy(inner, depth)
        return copied
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return tuple.__new__(kind, _copy(list(value), depth))
    if isinstance(value, Mapping):
        return _copy(dict(value), depth)
    if (names := attribute_names(kind)) is not None:
        copied = copy.copy(value)
        for name in names:
            if type(inner := getattr(value, name)) not in _UNCHANGING:
                object.__setattr__(copied, name, _copy(inner, depth))  # it may be frozen
        return copied
    if kind is memoryview:
        return bytes(value)
    if _is_library_scalar(kind):
        _UNCHANGING.add(kind)
        return value
    if _is_flat_model(value):
        return copy.copy(value)
    try:
        return copy.deepcopy(value)
    except Exception:
        return value


def _is_library_scalar(kind: type) -> bool:
    if kind.__module__.startswith("pandas"):
        return kind.__name__ in ("Timestamp", "Timedelta", "NaTType", "NAType")
    bases = {base.__name__ for base in kind.__mro__ if base.__module__ == "numpy"}
    return "generic" in bases and "void" not in bases  # a `void` is a view of the array that it came from


def _is_flat_model(value: Any) -> bool:
    """Whether a shallow copy of a msgspec struct or a pydantic model will do. It is several times faster."""
    if hasattr(value, "__struct_fields__"):
        return _UNCHANGING.issuperset(type(getattr(value, name)) for name in value.__struct_fields__)
    if hasattr(value, "__pydantic_extra__") and not (value.__pydantic_extra__ or value.__pydantic_private__):
        return _UNCHANGING.issuperset(map(type, vars(value).values()))
    return False
