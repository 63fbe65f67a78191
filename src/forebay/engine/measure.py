"""An item's key and size. Finding them runs users' code, so it never happens under the lock."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, SupportsIndex

from forebay.engine.core.pending.fast_path import Slots
from forebay.model.options import Options


def _key_function(options: Options) -> Callable[[Any], Hashable] | None:
    """With `partition_by` and several workers, the key is one of `concurrency` lanes, chosen by hash."""
    partition_by, lanes = options.partition_by, options.concurrency
    if options.key is not None or partition_by is None or lanes == 1:
        return options.key
    return lambda item: hash(partition_by(item)) % lanes


def measure(options: Options, item: Any) -> tuple[Hashable, int]:
    key = None
    if (key_of := _key_function(options)) is not None:
        hash(key := key_of(item))
    if options.size is None:
        return key, 0
    size = options.size(item)
    if not 0 <= size < math.inf:
        raise ValueError(f"size gave {size!r} for an item; it must give a number of bytes, 0 or more")
    return key, size


def measuring_slots(options: Options) -> Callable[[list[Any], float], Slots]:
    """`measure` as producers call it while a `MeasuredWindow` is open. Every call saved here counts."""
    key_of, size_of = _key_function(options), options.size

    class MeasuringSlots:
        __slots__ = ("_largest", "_slots")

        def __init__(self, slots: list[Any], largest: float) -> None:
            self._slots, self._largest = slots, largest

        def __setitem__(self, ticket: SupportsIndex, item: Any) -> None:
            key, size = None, 0
            if key_of is not None:
                hash(key := key_of(item))
            if size_of is not None and not 0 <= (size := size_of(item)) <= self._largest:
                raise IndexError  # `measure` and admission say what, if anything, is wrong with the item
            self._slots[ticket] = item, key, size

    return MeasuringSlots


def partition_values(options: Options, items: Sequence[Any]) -> list[Hashable]:
    """Items for which `partition_by` fails share the value None, so they keep their order."""

    def value_of(item: Any) -> Hashable:
        assert options.partition_by is not None
        try:
            hash(value := options.partition_by(item))
        except Exception:
            return None
        return value

    return list(map(value_of, items))
