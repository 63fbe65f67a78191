"""State that belongs to one process, and that a forked child must not use.

A process is known by its pid, because not every fork runs Python's hooks: some servers fork in C. Nothing
here takes a lock, so a child can inherit none, and a signal handler may call any of it.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from os import getpid
from typing import Generic, TypeVar

V = TypeVar("V")


class Process:
    """Stands for one process. Keep `this_process()`, to learn later whether the code is now in a child."""

    __slots__ = ("pid",)

    def __init__(self, pid: int) -> None:
        self.pid = pid

    def is_current(self) -> bool:
        return _by_pid.get(getpid()) is self


_by_pid: dict[int, Process] = {}


def this_process() -> Process:
    pid = getpid()
    return _by_pid.get(pid) or _by_pid.setdefault(pid, Process(pid))


class PerProcess(Generic[V]):
    """One value for each process.

    A child keeps its ancestors' values alive, since their destructors could close a parent's connection or
    delete its files.
    """

    def __init__(self) -> None:
        self._values: dict[Process, V] = {}

    def get(self, make: Callable[[], V]) -> V:
        """This process's value, made on first use. Racing threads may each `make`, but all get one value."""
        process = this_process()
        value = self._values.get(process)
        return self._values.setdefault(process, make()) if value is None else value

    def peek(self) -> V | None:
        """This process's value, if it has been made."""
        return self._values.get(this_process())

    def inherited(self) -> list[V]:
        return [value for process, value in self._values.copy().items() if not process.is_current()]


class ToldOfForks(Generic[V]):
    """A weak set. In the child of a fork that runs hooks, `in_child` is called with each member."""

    def __init__(self, in_child: Callable[[V], object]) -> None:
        self._members: set[weakref.ref[V]] = set()
        self._in_child = in_child
        on_fork(in_child=self._tell_members)

    def add(self, member: V) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def __iter__(self) -> Iterator[V]:
        return (member for reference in self._members.copy() if (member := reference()) is not None)

    def _tell_members(self) -> None:
        for member in self:
            self._in_child(member)


def on_fork(
    *,
    before: Callable[[], object] | None = None,
    in_parent: Callable[[], object] | None = None,
    in_child: Callable[[], object] | None = None,
) -> None:
    """Add hooks for good. Those that run `before` a fork run newest first, and the others oldest first."""
    hooks = {"before": before, "after_in_parent": in_parent, "after_in_child": in_child}
    os.register_at_fork(**{moment: hook for moment, hook in hooks.items() if hook is not None})


def _forget_ancestors() -> None:
    """The child may be given the pid of an ancestor that has ended, and must not be taken for it."""
    for pid in _by_pid.copy().keys() - {getpid()}:
        _by_pid.pop(pid, None)


on_fork(before=_forget_ancestors)
