"""Finds the log records that a sink causes on threads other than the batcher's.

Shipping such a record would cause another, without end. But an application's record must never be taken for
one, since it would not be shipped. So only two kinds of thread count as the sink's: one that runs the sink's
own code, and one that was started by a client library that the sink uses.

Code is grouped into *units*: an installed package, or a single module of the application.
"""

from __future__ import annotations

import inspect
import logging
import sys
import threading
from collections.abc import Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any


class RecursionFilter:
    """Owns what is known of one sink's code and client libraries. It needs no lock."""

    def __init__(self, sink: object) -> None:
        self._sink = sink
        self._functions = list(_functions(sink))
        self._own_code = {id(code) for function in self._functions for code in _nested(function.__code__)}
        self._owner = getattr(sink, "__self__", sink)
        if inspect.isfunction(sink):  # others may call it too, or share its code through a decorator
            self._own_code.discard(id(self._functions[0].__code__))
        self._application_units = {"__main__", *(_unit(function.__globals__) for function in self._functions)}
        """These may be the application, so their threads are not taken for a client's."""
        self._client_units: set[str] = set()

    def note_sink_record(self, record: logging.LogRecord) -> None:
        """Note which library logged `record` from within a sink call."""
        if frame := _logging_frame(record, _stack()):
            self._client_units.add(_unit(frame.f_globals))

    def is_from_sink_thread(self, record: logging.LogRecord) -> bool:
        """Whether the calling thread, which logged `record`, works for the sink."""
        if threading.get_ident() == threading.main_thread().ident:
            return False
        stack = _stack()
        if any(id(frame.f_code) in self._own_code and self._runs_on_sink_object(frame) for frame in stack):
            return True
        # A callback of the application's may run on a client's thread, and the client on the application's.
        logged_by = _logging_frame(record, stack)
        entry = next((each for each in reversed(stack) if each.f_globals is not vars(threading)), None)
        if (
            logged_by is None
            or entry is None
            or (unit := _unit(entry.f_globals)) != _unit(logged_by.f_globals)
        ):
            return False
        if entry.f_locals.get("self") is self._owner:
            return True  # the sink is a client, or one of its methods
        return unit not in self._application_units and (
            unit in self._client_units or unit in self._referenced_units()
        )

    def _runs_on_sink_object(self, frame: FrameType) -> bool:
        """False for another object of the sink's class, which runs the same code."""
        return inspect.isfunction(self._sink) or frame.f_locals.get("self", self._owner) is self._owner

    def _referenced_units(self) -> set[str]:
        """The units of the objects that the sink refers to. They can change, as when it connects."""
        objects = [
            *_held_by(self._sink),
            *(each for function in self._functions for each in _named_in(function)),
        ]
        return {_unit(vars(module)) for value in objects if (module := _module_of(value))}


def _module_of(value: Any) -> ModuleType | None:
    kind = type(value)  # not isinstance, which would evaluate a lazy proxy
    if kind is ModuleType:
        return sys.modules.get(value.__name__)
    return sys.modules.get((value if issubclass(kind, type | FunctionType) else kind).__module__)


def _stack() -> list[FrameType]:
    stack = [sys._getframe(1)]
    while (caller := stack[-1].f_back) is not None:
        stack.append(caller)
    return stack[1:]  # with the frame that keeps it, the list would be a cycle


def _logging_frame(record: logging.LogRecord, stack: list[FrameType]) -> FrameType | None:
    return next((frame for frame in stack if frame.f_code.co_filename == record.pathname), None)


def _unit(module: dict[str, Any]) -> str:
    """A whole package if it is installed. Otherwise one module, since the package may be the application."""
    name = str(module.get("__name__"))
    return name.partition(".")[0] if "-packages/" in str(module.get("__file__")) else name


def _functions(sink: object) -> Iterator[FunctionType]:
    if isinstance(sink, partial):
        yield from _functions(sink.func)
    elif inspect.isfunction(function := inspect.unwrap(getattr(sink, "__func__", sink))):  # type: ignore[arg-type]
        yield function
    else:
        for kind in type(sink).__mro__:
            yield from filter(inspect.isfunction, vars(kind).values())


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _held_by(sink: object) -> list[object]:
    if isinstance(sink, partial):
        return [*sink.args, *sink.keywords.values(), *_held_by(sink.func)]
    return list(getattr(getattr(sink, "__self__", sink), "__dict__", {}).values())


def _named_in(function: FunctionType) -> Iterator[object]:
    for code in _nested(function.__code__):
        yield from map(function.__globals__.get, code.co_names)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue  # it has no value yet
