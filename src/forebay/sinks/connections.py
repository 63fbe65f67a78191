"""What a sink needs to reach its destination: its driver, and a pool of connections."""

from __future__ import annotations

import atexit
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any, Generic, TypeVar

from forebay.model.per_process import PerProcess, this_process

C = TypeVar("C")


def driver(module: str, extra: str) -> Any:
    """Import a driver, or raise an `ImportError` that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"cannot import {module} ({error}); install forebay's {extra} extra: "
            f'pip install ".[{extra}]" in a clone'
        ) from error


# Every open connection, by its `id`. This reference keeps a forked child from collecting its
# parent's connections: a driver's destructor would end the session on the socket that the two share.
_open = PerProcess[dict[int, object]]()


@atexit.register
def _leak_inherited_connections() -> None:
    """Keep the parent's connections from being destroyed when a forked child exits."""
    if inherited := [connections for connections in _open.inherited() if connections]:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class Connections(Generic[C]):
    """A pool that owns a sink's connections, and opens them as needed. It is safe from any thread.

    Each connection is lent to one caller at a time. A forked child opens connections of its own.

    Args:
        connect: Opens one.
        disconnect: Closes one. What it raises is ignored.
        reusable: Whether one may be lent again after its borrower raised. By default it is closed.
    """

    def __init__(
        self,
        connect: Callable[[], C],
        disconnect: Callable[[C], object] = methodcaller("close"),
        reusable: Callable[[C, BaseException], bool] | None = None,
    ) -> None:
        self._connect = connect
        self._disconnect = disconnect
        self._reusable = reusable
        # Only single list and dict operations touch these lists, so there is no lock for a fork to inherit.
        self._idle: PerProcess[list[C]] = PerProcess()
        weakref.finalize(self, _close_idle, self._idle, disconnect).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connections, (self._connect, self._disconnect, self._reusable)

    @contextmanager
    def borrow(self) -> Iterator[C]:
        process, idle = this_process(), self._idle.get(list)
        connection = _take(idle)
        if connection is None:
            connection = self._connect()
            _open.get(dict)[id(connection)] = connection
        keep = False
        try:
            yield connection
            keep = True
        except BaseException as error:
            keep = self._reusable is not None and self._reusable(connection, error)
            raise
        finally:
            if keep:
                idle.append(connection)
            elif process.is_current():
                _close(connection, self._disconnect)

    def close(self) -> None:
        """Close this process's connections that are not lent out. A later `borrow` opens another."""
        _close_idle(self._idle, self._disconnect)


def _take(idle: list[C]) -> C | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _close_idle(idle: PerProcess[list[C]], disconnect: Callable[[C], object]) -> None:
    while (connection := _take(idle.get(list))) is not None:
        _close(connection, disconnect)


def _close(connection: C, disconnect: Callable[[C], object]) -> None:
    with suppress(Exception):
        disconnect(connection)
    _open.get(dict).pop(id(connection), None)
