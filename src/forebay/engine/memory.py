"""Estimates how much memory items take, for the default bound in bytes.

Measuring an item takes several times as long as a put, so items that come fast are not all measured. That is
safe because making a large item takes time: 48 items that came within half a millisecond cannot have added
more than a few megabytes. One of them is measured now and then, and the rest count as its like. As soon as a
run of items is slower than that, each of them is measured.
"""

from __future__ import annotations

import gc
import math
import sys
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from random import Random
from time import perf_counter
from types import FunctionType, MethodType, ModuleType
from typing import Any

from forebay.engine.core.fast_path import CHECK_EVERY, LARGEST, TICKETS
from forebay.engine.locked_core import LockedCore

FAST = 0.0005
LARGE = 16 * 2**10
"""Items that were counted as this large are measured however fast they came, since most may be small."""
SHARE_OF_TIME = 0.005
BEHIND = 0.02
"""While no item has waited this long, the sink frees memory about as fast as it fills."""

_OBJECT = 48
_SMALL = frozenset({int, float, bool, type(None)})
_SHARED = (type, ModuleType, FunctionType, MethodType)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SAMPLE = 256
_DEEPEST = 16
_DEPTH_OF_OBJECT = 4
"""Objects are followed less far than containers, since they soon lead to what all items share."""
_random = Random()


@dataclass(slots=True)
class _Pace:
    """What a meter shares with its checkpoints."""

    fast_until: float = 0
    """If the next check comes before this, the items since the last came too fast to be large."""


@dataclass(slots=True)
class _Checkpoint:
    """A window's ticket that leads to its slot only while items come fast."""

    index: int
    pace: _Pace

    def __index__(self) -> int:
        pace, now = self.pace, perf_counter()
        if now >= pace.fast_until:
            raise IndexError
        pace.fast_until = now + FAST
        return self.index


class MemoryMeter:
    """Owns the last estimate and its time. All producers share one. Call it without the lock."""

    def __init__(self, core: LockedCore) -> None:
        self._core = core
        self._last = self._measure_at = 0.0
        self._pace = pace = _Pace()
        tickets = TICKETS[:]
        for index in range(CHECK_EVERY, LARGEST, CHECK_EVERY):
            tickets[-1 - index] = _Checkpoint(index, pace)
        core.admission.windows.use_checkpoints(tickets)

    def estimate(self, item: Any) -> float:
        """For an item that has missed the window. It also corrects the count for those just before it."""
        state, pace, now = self._core.state, self._pace, perf_counter()
        if state.window is not None or state.unmeasured is not None:
            trusted = now < pace.fast_until and self._last < LARGE
            if trusted and now < self._measure_at:
                pace.fast_until = now + FAST
                return self._last
            if not trusted and not self._core.lock.held_here():
                self._measure_last_run()
        began = perf_counter()
        self._last, ended = memory_of(item), perf_counter()
        pace.fast_until = ended + FAST
        self._measure_at = began + (ended - began) / SHARE_OF_TIME
        return self._last

    def _measure_last_run(self) -> None:
        core = self._core
        older_than = core.clock() - BEHIND if self._last < LARGE else math.inf
        if (found := core.run(core.admission.take_unmeasured, older_than)) is not None:
            excess = sum(map(memory_of, found.items)) - found.estimate * len(found.items)
            if excess:
                core.run(core.admission.add_estimate, excess)


def estimate_of_many(items: Sequence[Any]) -> float:
    """The average of a few."""
    sample = items[:: len(items) // 8 + 1]
    return sum(map(memory_of, sample)) / (len(sample) or 1)


def memory_of(item: Any) -> float:
    """Roughly the bytes that `item` keeps alive. It looks at a bounded number of values, and never raises.

    It goes down one level at a time, and counts a container only once. Of too many values or containers it
    takes a sample, and each of those then has the `weight` of all that it stands for.
    """
    total: float = 0
    seen: set[int] = set()
    level: list[tuple[Collection[Any], float, int]] = [((item,), 1, _DEEPEST)]
    try:
        while level:
            below, share = [], 1
            if len(level) > _SAMPLE:
                level, share = _sample(level)
            for values, weight, depth in level:
                if len(values) > _SAMPLE:
                    values, step = _sample(values)
                    weight *= step
                size, weight = len(values) * _OBJECT, weight * share
                for value in values:
                    kind = type(value)
                    if kind is str:
                        size += len(value) if value.isascii() else sys.getsizeof(value)
                    elif kind is bytes:
                        size += len(value)
                    elif kind not in _SMALL and depth > 0 and id(value) not in seen:
                        own, inside, steps = _look_inside(value)
                        size += own
                        if inside:
                            seen.add(id(value))
                            below.append((inside, weight, depth - steps))
                total += size * weight
            level = below
    except Exception:  # another thread is changing it, or a `__sizeof__` is broken
        total += _OBJECT
    return total


def _sample(values: Collection[Any]) -> tuple[list[Any], int]:
    """One in every few, and that number. It starts at random, so no place in an item is always missed."""
    step = len(values) // _SAMPLE + 1
    start = int(_random.random() * step)
    if isinstance(values, list | tuple):
        return list(values[start::step]), step
    return list(islice(values, start, None, step)), step


def _look_inside(value: Any) -> tuple[int, Collection[Any], int]:
    """Its own bytes, the values that it holds, and how much deeper those count as being."""
    kind = type(value)  # `isinstance` would evaluate a lazy proxy, such as Django's `request.user`
    if issubclass(kind, dict):
        return len(value) * _OBJECT, value.values(), 1
    if issubclass(kind, _COLLECTIONS):
        return 0, value, 1
    if issubclass(kind, _SHARED):
        return 0, (), 0
    # An array, a tensor or a view may keep its data where `getsizeof` does not see it.
    own = sys.getsizeof(value, 0)
    if hasattr(kind, "nbytes"):
        with suppress(Exception):
            return max(own, int(value.nbytes)), (), 0
    if getattr(kind, "__sizeof__") is not object.__sizeof__:  # noqa: B009 - for the type checker
        return own, (), 0  # it counts its own contents
    return own, gc.get_referents(value), _DEPTH_OF_OBJECT
