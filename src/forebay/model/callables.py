"""What can be known of a sink or callback without calling it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial

from forebay.model.options import Options


def is_async(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_callables(sink: object, options: Options) -> None:
    """Refuse a sink or callback that could never work, since the items would be blamed."""
    if not callable(sink):
        raise ValueError(f"sink is a {type(sink).__name__}; give a function that takes a list of items")
    for call in (sink, type(sink).__call__):
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise ValueError("sink is a generator, so calling it would write nothing; remove the yield")
    for name in ("size", "key", "partition_by", "classify", "dead_letters", "snapshot"):
        if (function := getattr(options, name)) is not None:
            _check_takes_one_argument(name, function)
    _check_takes_one_argument("sink", sink)
    if options.call_timeout is not None and not is_async(sink):
        raise ValueError(
            "call_timeout needs an async sink, as a plain one cannot be cancelled; set its client's timeout"
        )


def takes_one_argument(function: object) -> bool:
    return callable(function) and _why_not_one_argument(function) is None


def _check_takes_one_argument(name: str, function: Callable[..., object]) -> None:
    if (why := _why_not_one_argument(function)) is not None:
        raise ValueError(f"{name} cannot be called with one argument ({why}); give a function that can")


def _why_not_one_argument(function: Callable[..., object]) -> str | None:
    try:
        # A decorator may supply arguments that the function it wraps asks for.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None  # many built-in functions have none
    try:
        signature.bind(None)
    except TypeError as error:
        return str(error)
    return None
