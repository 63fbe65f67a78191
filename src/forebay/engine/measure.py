"""An item's key and size. Finding them runs users' code, so it never happens under the lock."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from forebay.model.options import Options


def measure(options: Options, item: Any) -> tuple[Hashable, int]:
    key = None
    if options.key is not None:
        hash(key := options.key(item))
    if options.size is None:
        return key, 0
    size = options.size(item)
    if not 0 <= size < math.inf:
        raise ValueError(f"size gave {size!r} for an item; it must give a number of bytes, 0 or more")
    return key, size
