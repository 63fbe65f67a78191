"""Reading another library's error, whose properties and `__str__` may raise."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


def attribute(holder: object, name: str) -> Any:
    """An attribute of `holder`, or None."""
    try:
        return getattr(holder, name, None)
    except Exception:
        return None


def entry(holder: object, *keys: str) -> Any:
    """A value in nested mappings, or None."""
    for key in keys:
        holder = holder.get(key) if isinstance(holder, Mapping) else None
    return holder


def class_names(error: object) -> list[str]:
    """The names of the error's class and its bases. Libraries that share no class often share these."""
    return [base.__name__ for base in type(error).__mro__]


def message(error: BaseException) -> str:
    """`str(error)`, or nothing if that raises."""
    try:
        return str(error)
    except Exception:
        return ""


def wrapped(error: BaseException) -> Iterator[BaseException]:
    """The errors that `error` says it was caused by."""
    named = (attribute(error, name) for name in ("orig", "__cause__", "reason", "original_error"))
    arguments = attribute(error, "args")
    for candidate in (*named, *(arguments[:10] if isinstance(arguments, tuple) else ())):
        if isinstance(candidate, BaseException):
            yield candidate
