"""Keeps SQLite connections from crossing a fork.

SQLite remembers, per process and file, which locks it holds. A child inherits that memory but not the
locks, so its own connection to the file would wait for ever, or write without a lock and corrupt it.

A use and a fork each announce themselves, then look for the other. There is no lock to be inherited, left
held or made before gevent's patches, and uses never wait for one another.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from forebay.errors import StorageError
from forebay.model.per_process import PerProcess, on_fork
from forebay.process import uwsgi

FORK_PATIENCE = 10.0
_POLL = 0.001


class Holder(Protocol):
    def close(self) -> None:
        """Close the connections that are not in use. More may be opened later."""


class _State:
    def __init__(self) -> None:
        self.uses: dict[object, tuple[int, str | None]] = {}
        """The thread and the file of each use in progress."""
        self.forking: set[int] = set()
        self.holders: set[weakref.ref[Holder]] = set()


_states = PerProcess[_State]()


@contextmanager
def no_fork(path: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Hold off forks, for up to `FORK_PATIENCE` seconds, while SQLite is in use. It may be nested.

    Close the connection before leaving, unless `close_before_fork` has agreed to.

    Raises:
        StorageError: This process was forked in the middle of a use of `path` all the same.
    """
    process, thread, token = _states.get(_State), threading.get_ident(), object()
    file = None if path is None else os.fspath(path)
    if file is not None:
        _refuse_if_inherited(file)
    cannot_wait = thread in process.forking or any(user == thread for user, _ in process.uses.copy().values())
    try:
        process.uses[token] = thread, None
        while process.forking and not cannot_wait:
            del process.uses[token]
            time.sleep(_POLL)
            process.uses[token] = thread, None
        process.uses[token] = thread, file  # named last, since a fork during the wait above does no harm
        yield
    finally:
        process.uses.pop(token, None)


def close_before_fork(holder: Holder) -> bool:
    """Have `holder` closed before each fork. If False, forks come unannounced: keep nothing open."""
    if uwsgi.is_host():
        return False
    holders = _states.get(_State).holders
    if weakref.ref(holder) not in holders:
        holders.add(weakref.ref(holder, holders.discard))
    return True


def _refuse_if_inherited(file: str) -> None:
    for ancestor in _states.inherited():
        if any(used == file for _, used in ancestor.uses.values()):
            raise StorageError(
                f"this process was forked while its parent was using {file}, so SQLite cannot lock that "
                "file here; restart the process"
            )


def _before_fork() -> None:
    process = _states.get(_State)
    process.forking.add(threading.get_ident())
    deadline = time.monotonic() + FORK_PATIENCE
    _await_other_uses(process, deadline)
    with no_fork():
        for reference in process.holders.copy():
            if (holder := reference()) is not None:
                holder.close()
    _await_other_uses(process, deadline)  # another thread that is forking may still be closing one


def _await_other_uses(process: _State, deadline: float) -> None:
    thread = threading.get_ident()
    while any(user != thread for user, _ in process.uses.copy().values()) and time.monotonic() < deadline:
        time.sleep(_POLL)


def _after_fork_in_parent() -> None:
    _states.get(_State).forking.discard(threading.get_ident())


on_fork(before=_before_fork, in_parent=_after_fork_in_parent)
