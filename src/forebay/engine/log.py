"""What a batcher logs: each event once, at a limited rate, and never an item."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress

from forebay.engine.core.failure import Failure

logger = logging.getLogger("forebay")

REMINDER_SECONDS = 60
COUNT_SECONDS = 10


class RateLimitedLog:
    """Owns the record of what was last logged. Call it without the lock: a handler may be slow, or put."""

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self._name = name
        self._clock = clock
        self._failing: dict[str, tuple[float, float, bool]] = {}
        self._counts: dict[str, tuple[float, int]] = {}

    def write(self, level: int, message: str, *args: object, topic: str | None = None) -> None:
        """The record carries `topic` as `forebay_topic`, so that a filter need not match the wording."""
        with suppress(Exception):  # a faulty handler must not stop a worker
            logger.log(level, "%s: " + message, self._name, *args, extra={"forebay_topic": topic})

    def failing(self, what: str, failure: Failure, pending: int) -> None:
        now, broken = self._clock(), failure.kind == "broken"
        # The text of an error that may be an item's fault may well quote the item.
        why = failure.text if failure.kind in ("unavailable", "broken") else failure.site
        level = logging.ERROR if broken else logging.WARNING
        began, logged, was_broken = self._failing.get(what, (now, -math.inf, False))
        if logged == -math.inf or (broken and not was_broken):
            self._failing[what] = (began, now, broken)
            state = "broken" if broken else "failing"
            message = "%s is %s (%s); keeping %d items and retrying"
            self.write(level, message, what, state, why, pending, topic=state)
        elif now - logged >= REMINDER_SECONDS:
            self._failing[what] = (began, now, was_broken)
            self.write(
                level, "%s is still failing after %.0f s (%s); %d items wait", what, now - began, why, pending
            )

    def recovered(self, what: str) -> None:
        if since := self._failing.pop(what, None):
            self.write(logging.WARNING, "%s recovered after %.1f s", what, self._clock() - since[0])

    def dead(self, total: int, where: str, *, last: bool = False) -> None:
        if count := self._unlogged("dead", total, last):
            self.write(
                logging.ERROR, "dead letters: %d new, %d in all; %s", count, total, where, topic="dead"
            )

    def dropped(self, total: int, *, last: bool = False) -> None:
        if count := self._unlogged("dropped", total, last):
            self.write(logging.WARNING, "items dropped for want of room: %d new, %d in all", count, total)

    def _unlogged(self, what: str, total: int, last: bool) -> int:
        now = self._clock()
        logged_at, logged = self._counts.get(what, (-math.inf, 0))
        if total <= logged or not (last or now - logged_at >= COUNT_SECONDS):
            return 0
        self._counts[what] = (now, total)
        return total - logged
