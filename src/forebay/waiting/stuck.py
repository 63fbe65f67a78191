"""When to give up on something that is stuck, for code that runs outside a batcher's engine."""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from forebay.errors import Broken, SinkError, Unavailable
from forebay.redaction import public_text

T = TypeVar("T")

FIRST_OUTAGE_SECONDS = 15.0
"""A server that has never answered is more likely mistyped than down."""
BROKEN_SECONDS = 30.0
"""A server that has answered may only seem broken, as while it elects a leader or a stream is made anew."""

_SHORTEST_BACKOFF, _LONGEST_BACKOFF = 0.1, 2.0
_REMINDER_SECONDS = 30

log = logging.getLogger("forebay")


class Stall:
    """Times how long a measure of progress, such as a count of settled items, has stood still."""

    def __init__(self) -> None:
        self._progress: object = None
        self._since = 0.0

    def seconds(self, progress: object, now: float) -> float:
        """The time since `progress` was first given its present value. None means that nothing is awaited."""
        if progress is None or progress != self._progress:
            self._progress, self._since = progress, now
        return now - self._since


class Outage:
    """Decides whether to wait out a server's fault, and how long to back off.

    Args:
        first_limit: How long to wait for a server that has never answered, in place of the default.
    """

    def __init__(self, first_limit: float | None = None) -> None:
        self._unavailable_limit = FIRST_OUTAGE_SECONDS if first_limit is None else first_limit
        self._broken_limit = 0.0
        self._stall = Stall()
        self._delay = self._resume_at = self._log_at = 0.0

    def call(self, function: Callable[[], T], stop: threading.Event) -> T:
        """Call `function` until it returns. At a limit, or once `stop` is set, its last error is raised."""
        while True:
            try:
                result = function()
            except Unavailable as error:
                if not self.should_retry(error) or stop.wait(self.backoff_left()):
                    raise
            else:
                self.end()
                return result

    def backoff_left(self) -> float:
        return max(self._resume_at - time.monotonic(), 0)

    def should_retry(self, error: SinkError) -> bool:
        now, broken = time.monotonic(), isinstance(error, Broken)
        left = (self._broken_limit if broken else self._unavailable_limit) - self._stall.seconds(broken, now)
        if left <= 0:
            return False
        if now >= self._log_at:
            self._log_at = now + _REMINDER_SECONDS
            log.warning("%s; trying again", public_text(error))
        self._delay = min(max(2 * self._delay, _SHORTEST_BACKOFF), _LONGEST_BACKOFF)
        self._resume_at = now + min(self._delay * random.uniform(0.5, 1), left)
        return True

    def end(self) -> None:
        """The server has answered, so from now on an outage of any length is waited out."""
        self._unavailable_limit, self._broken_limit = math.inf, BROKEN_SECONDS
        self._stall, self._delay = Stall(), 0
