"""Reads and sets the handler that a signal has in C, beneath Python's. Zero is the default action.

The `signal` module cannot do this: it does not see a handler that was set in C, and only the main thread may
set one through it. Where `ctypes` is missing, every handler reads as zero and none can be set.
"""

from __future__ import annotations

from functools import cache
from typing import Any

DEFAULT = 0


def available() -> bool:
    return _functions() is not None


def get(number: int) -> int:
    return (functions[0](number) or DEFAULT) if (functions := _functions()) else DEFAULT


def set(number: int, address: int) -> None:
    if functions := _functions():
        functions[1](number, address)


@cache
def _functions() -> tuple[Any, Any] | None:
    try:
        from ctypes import PYFUNCTYPE, c_int, c_void_p, pythonapi

        getter = PYFUNCTYPE(c_void_p, c_int)(("PyOS_getsig", pythonapi))
        return getter, PYFUNCTYPE(c_void_p, c_int, c_void_p)(("PyOS_setsig", pythonapi))
    except (ImportError, AttributeError):
        return None  # this Python has no ctypes, or is linked statically
