"""The count behind `Rate(shared=)`: what all the processes that name it have sent lately.

A process asks just before each call, and the count is read, charged and written in one step. `count.take` is
the rule. `in_file` runs it under a file lock, and `in_redis` repeats it as a script that the server runs.
"""

from __future__ import annotations

from typing import Protocol

from forebay.model.limits import Rate, RateReply, RateRequest
from forebay.storage.rate.in_file import FileCount
from forebay.storage.rate.in_redis import RedisCount


class SharedCount(Protocol):
    """One batcher's way to the count. Making one does no I/O."""

    def take(self, request: RateRequest) -> RateReply:
        """It blocks for a few seconds at most, and raises `Unavailable` or `Broken` if it gets no answer."""

    def close(self) -> None: ...


def shared_count(rate: Rate | None) -> SharedCount | None:
    if rate is None or rate.shared is None:
        return None
    return RedisCount(rate) if rate.is_in_redis else FileCount(rate)
