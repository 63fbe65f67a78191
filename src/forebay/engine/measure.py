"""An item's key and size. Finding them runs users' code, so it never happens under the lock."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from forebay.model.options import Options


def measure(options: Options, item: Any) -> tuple[Hashable, int]:
    """With `partition_by` and several workers, the key is one of `concurrency` lanes, chosen by hash."""
    key = None
    if options.key is not None:
        hash(key := options.key(item))
    elif options.concurrency > 1 and options.partition_by is not None:
        key = hash(options.partition_by(item)) % options.concurrency
    if options.size is None:
        return key, 0
    size = options.size(item)
    if not 0 <= size < math.inf:
        raise ValueError(f"size gave {size!r} for an item; it must give a number of bytes, 0 or more")
    return key, size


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
