"""A failed call, as the core sees it. `engine.classify` makes one from an exception."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["unavailable", "broken", "too_large", "bad_item", "guess", "unknown"]


@dataclass(frozen=True, slots=True)
class Failure:
    """A "guess" is a likely bad item, which enough evidence against turns into "unknown"."""

    kind: Kind
    error: BaseException
    text: str
    site: str = ""
    """The error's class and where it was raised. Unlike `text`, it never quotes an item."""
    retry_after: float = 0
    maybe_written: bool = False
