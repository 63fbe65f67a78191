"""Estimates how much memory items take, for the default bound in bytes.

Measuring an item takes several times as long as a put, so items that come fast are not all measured. One is
measured now and then, and the rest count as its like. A *review* corrects that, by measuring the pending
batches: those that have waited long, or all of them once the process has grown or the batcher seems full.
So a sink that keeps up costs next to no measuring. Making large items takes time, so a producer that slows
down is stopped at its window's next checkpoint, and reviews.
"""

from __future__ import annotations

import gc
import math
import resource
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from random import Random
from time import perf_counter
from types import FunctionType, MethodType, ModuleType
from typing import Any, SupportsIndex

from forebay.engine.core.pending.fast_path import CHECK_EVERY, LARGEST, TICKETS
from forebay.engine.core.pending_batch import PendingBatch
from forebay.engine.locked_core import LockedCore

FAST = 0.0005
LARGE = 16 * 2**10
"""After an item this large, the next is measured however soon it comes, since most may be small."""
SHARE_OF_TIME = 0.005
MUCH = 32 * 2**20
"""With this much held, checkpoints are closer together. This much growth of the process starts a review."""
BEHIND = 0.1
"""A batch that has waited this long is reviewed, since an earlier peak of the process can hide growth."""
REVIEW_EVERY = 0.025
REST_PER_BATCH = 0.0002
"""With thousands of keys, listing the batches is most of a review's cost, so reviews are further apart."""
LONGEST_REVIEW = 0.005
"""One put does no more than this. The next carries on."""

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
    """If the next check comes after this, there has been time to make large items."""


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
    """Owns what has been measured, and when. All producers share one. Call it without the lock."""

    def __init__(self, core: LockedCore) -> None:
        self._core = core
        self._last = self._measure_at = self._look_at = self._rest_until = 0.0
        self._measured: dict[tuple[int, int], tuple[int, int, float]] = {}
        """By each pending batch's serial and id: the last number measured, how many were, and their bytes."""
        self._reviewed_peak = _peak_memory()
        self._pace = pace = _Pace()
        self._sparse, self._dense = _tickets(CHECK_EVERY, pace), _tickets(CHECK_EVERY // 3, pace)
        self._in_use = self._sparse
        core.admission.windows.use_checkpoints(self._in_use)

    def estimate(self, item: Any) -> float:
        """For an item that has missed the window."""
        core, pace, now = self._core, self._pace, perf_counter()
        if now >= min(pace.fast_until, self._measure_at) or self._last >= LARGE:
            self._last = memory_of(item)
            self._measure_at = now + (perf_counter() - now) / SHARE_OF_TIME
            self.review()
            now = perf_counter()
        if (tickets := self._dense if core.state.held_bytes > MUCH else self._sparse) is not self._in_use:
            self._in_use = tickets
            core.run_soon(core.admission.windows.use_checkpoints, tickets)
        pace.fast_until = now + FAST
        return self._last

    def estimate_of_many(self, items: Sequence[Any]) -> float:
        """The average of a few."""
        self.review()
        sample = items[:: len(items) // 8 + 1]
        return sum(map(memory_of, sample)) / (len(sample) or 1)

    def review(self) -> None:
        """Measure the batches that are worth it, if a review is due."""
        core, state, now = self._core, self._core.state, perf_counter()
        if now < self._look_at or core.lock.held_here():
            return
        self._look_at, peak = now + FAST, _peak_memory()
        grown = peak > self._reviewed_peak + MUCH
        seems_full = state.window is not None and state.held_bytes > core.options.most_bytes - MUCH
        if not (grown or now >= self._rest_until + (0 if seems_full else REVIEW_EVERY)):
            return
        batches = core.run(
            core.admission.batches_before, math.inf if grown or seems_full else core.clock() - BEHIND
        )
        self._rest_until = now + len(state.accumulator.batches) * REST_PER_BATCH
        if not self._measure(batches):
            self._rest_until = -math.inf
        elif grown:
            self._reviewed_peak = peak

    def _measure(self, batches: list[tuple[PendingBatch, Sequence[int]]]) -> bool:
        """Measure what is new in them, and tell the core. False if there was no time for it all."""
        measured, changed, spent = {}, dict[PendingBatch, tuple[int, float]](), 0.0
        for batch, numbers in batches:
            last, count, size = self._measured.get(key := (batch.serial, id(batch)), (-1, 0, 0))
            at = bisect_right(numbers, last)
            # Items that left a batch took an average share. Measuring anew after each would never end.
            if count - at > len(numbers) / 2:
                last, count, size, at = -1, 0, 0, 0
            for item in batch.items[at : len(numbers)] if spent < LONGEST_REVIEW else ():
                began = perf_counter()
                last, count, size, at = numbers[at], count + 1, size + memory_of(item), at + 1
                changed[batch] = at, size / count
                if (spent := spent + perf_counter() - began) >= LONGEST_REVIEW:
                    break
            measured[key] = last, count, size
        if changed:
            self._core.run(self._core.admission.correct_estimates, changed)
        self._measured = measured
        return spent < LONGEST_REVIEW


def _tickets(check_every: int, pace: _Pace) -> list[SupportsIndex]:
    tickets = TICKETS[:]
    for index in range(check_every, LARGEST, check_every):
        tickets[-1 - index] = _Checkpoint(index, pace)
    return tickets


def _peak_memory() -> int:
    """Of the process, in bytes. Unlike reading /proc, this does not give up the GIL."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_of_decoded(item: Any, length: int) -> int:
    """An item can take several times the `length` of its encoding. That matters only if it is long."""
    return length if length < 2048 else max(length, int(memory_of(item)))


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
    except Exception:  # another thread is changing the item, or a `__sizeof__` is broken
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
        return own, (), 0  # the type's `__sizeof__` counts its contents
    return own, gc.get_referents(value), _DEPTH_OF_OBJECT
