"""Limits on retrying, and on how fast the sink is called."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from urllib.parse import unquote

from forebay.model.checks import check_count, check_seconds
from forebay.model.url import MAY_HOLD_A_SECRET, URL

_SHARED_REMEDY = "give a file's path, or a Redis URL with a key, as in redis://host:6379/0/KEY"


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
        attempts: Failed attempts after which the batch becomes dead letters. Splitting counts as none.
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
    """The most that a batcher sends the sink in any `per` seconds, retries included.

    Attributes:
        calls: Sink calls.
        items: Items in those calls.
        size: Their total size, in the units of the batcher's `size` function, such as tokens or bytes.
        shared: A file's path, or a URL such as `redis://host:6379/0/KEY`. All batchers that name it, in any
            process, share the one allowance.
    """

    calls: int | None = None
    items: int | None = None
    size: int | None = None
    per: float = 1
    shared: str | os.PathLike[str] | None = field(default=None, repr=False)  # a URL may hold a password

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
        if self.shared is not None:
            object.__setattr__(self, "shared", _checked_place(self.shared))

    @property
    def limits(self) -> tuple[float, float, float]:
        """On calls, items and size."""
        return self.calls or math.inf, self.items or math.inf, self.size or math.inf

    @property
    def is_in_redis(self) -> bool:
        return "://" in str(self.shared)


class RateRequest(NamedTuple):
    """Asks a shared rate for one call, with the first `least` items of a batch or more, up to `most`."""

    least: int
    most: int
    totals: Sequence[float]
    """The size of the first item, of the first two, and so on. Empty if the rate has no `size`."""
    margin: float
    """How many seconds longer than `per` the call counts, since it reaches the sink some time later."""

    def size_of(self, items: int) -> float:
        return self.totals[items - 1] if self.totals else 0


class RateReply(NamedTuple):
    items: int
    """How many the call may carry. With 0 there may be no call, and `wait` is the seconds until there may."""
    wait: float = 0


def split_redis_url(text: str) -> tuple[str, str]:
    """The URL of the server and its database, and the key."""
    url = URL(text)
    database, _, key = url.path.removeprefix("/").partition("/")
    if not database.isdecimal():
        database, key = "0", url.path.removeprefix("/")
    if url.scheme not in ("redis", "rediss") or not url.hosts or not key:
        raise ValueError(f"rate shared is a URL, but not of a Redis key; {_SHARED_REMEDY}")
    return f"{url.scheme}://{url.netloc}/{database}{url.query and '?'}{url.query}", unquote(key)


def _checked_place(shared: object) -> str:
    """No message repeats the text, since it may be a mistyped URL with a password."""
    text = os.fspath(shared) if isinstance(shared, os.PathLike) else shared
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError(f"rate shared is no path or URL; {_SHARED_REMEDY}")
    if "://" in text:
        split_redis_url(text)
        return text
    if text.lower().startswith(("redis:", "rediss:")) or MAY_HOLD_A_SECRET.search(text):
        raise ValueError(f"rate shared looks like a mistyped URL; {_SHARED_REMEDY}")
    return os.path.abspath(os.path.expanduser(text))  # so a later chdir cannot change the path
