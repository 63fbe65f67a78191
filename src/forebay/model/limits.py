"""Limits on retrying, and on how fast the sink is called."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from forebay.model.checks import check_count, check_seconds


class _Default(float):
    """A number that the user did not choose."""


@dataclass(frozen=True, slots=True)
class Retry:
    """Jittered exponential backoff, counted from a batch's first failure. None lifts a limit.

    Attributes:
        initial: The first delay, in seconds. Each one after is up to twice as long.
        max_delay: The longest delay.
        give_up_after: Seconds of failure after which the batch becomes dead letters. Unless it is given,
            there is no limit for items that are safe in `dir` or at their source.
        attempts: Failed attempts after which it does. Splitting spends none.
    """

    initial: float = 0.1
    max_delay: float | None = 30
    give_up_after: float | None = _Default(900)
    attempts: int | None = None

    def __post_init__(self) -> None:
        check_seconds("retry initial", self.initial)
        for name in ("max_delay", "give_up_after"):
            if getattr(self, name) is not None:
                check_seconds(f"retry {name}", getattr(self, name))
        if self.attempts is not None:
            check_count("retry attempts", self.attempts)

    def for_stored_items(self) -> Retry:
        """The limits for items that are safe elsewhere, in a spool or at their source."""
        return replace(self, give_up_after=None) if isinstance(self.give_up_after, _Default) else self


@dataclass(frozen=True, slots=True, kw_only=True)
class Rate:
    """The most that one process sends the sink in any `per` seconds, retries included.

    Attributes:
        calls: Sink calls.
        items: Items in those calls.
        size: Their total size, in the units of the batcher's `size` function, such as tokens or bytes.
    """

    calls: int | None = None
    items: int | None = None
    size: int | None = None
    per: float = 1

    def __post_init__(self) -> None:
        limits = {name: getattr(self, name) for name in ("calls", "items", "size")}
        if set(limits.values()) == {None}:
            raise ValueError("rate has no limit; give calls=, items= or size=")
        for name, limit in limits.items():
            if limit is not None:
                check_count(f"rate {name}", limit)
        check_seconds("rate per", self.per)
        if not 0 < self.per < math.inf:
            raise ValueError(f"rate per is {self.per!r}; give a number of seconds above 0")
