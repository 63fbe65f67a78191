"""What a batcher logs: each event once, at a limited rate, and never an item."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress

from forebay.engine.failure import Failure

logger = logging.getLogger("forebay")

REMINDER_SECONDS = 60
TALLY_SECONDS = 10


class Story:
    """Call it without the state's lock: a log handler may be slow, or may put."""

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self._name = name
        self._clock = clock
        self._troubles: dict[str, tuple[float, float, bool]] = {}
        self._tallies: dict[str, tuple[float, int]] = {}

    def say(self, level: int, message: str, *args: object, topic: str | None = None) -> None:
        """The record carries `topic` as `forebay_topic`, so that a filter need not match the wording."""
        with suppress(Exception):  # a faulty handler must not stop a worker
            logger.log(level, "%s: " + message, self._name, *args, extra={"forebay_topic": topic})

    def failing(self, what: str, failure: Failure, pending: int) -> None:
        now, broken = self._clock(), failure.kind == "broken"
        # The text of an error that may be an item's fault may well quote the item.
        why = failure.text if failure.kind in ("unavailable", "broken") else failure.site
        level = logging.ERROR if broken else logging.WARNING
        began, told, was_broken = self._troubles.get(what, (now, -math.inf, False))
        if told == -math.inf or (broken and not was_broken):
            self._troubles[what] = (began, now, broken)
            state = "broken" if broken else "failing"
            message = "%s is %s (%s); keeping %d items and retrying"
            self.say(level, message, what, state, why, pending, topic=state)
        elif now - told >= REMINDER_SECONDS:
            self._troubles[what] = (began, now, was_broken)
            self.say(
                level, "%s is still failing after %.0f s (%s); %d items wait", what, now - began, why, pending
            )

    def working(self, what: str) -> None:
        if trouble := self._troubles.pop(what, None):
            self.say(logging.WARNING, "%s recovered after %.1f s", what, self._clock() - trouble[0])

    def dead(self, total: int, where: str, *, last: bool = False) -> None:
        if count := self._untold("dead", total, last):
            self.say(logging.ERROR, "dead letters: %d new, %d in all; %s", count, total, where, topic="dead")

    def dropped(self, total: int, *, last: bool = False) -> None:
        if count := self._untold("dropped", total, last):
            self.say(logging.WARNING, "items dropped for want of room: %d new, %d in all", count, total)

    def _untold(self, what: str, total: int, last: bool) -> int:
        now = self._clock()
        told_at, told = self._tallies.get(what, (-math.inf, 0))
        if total <= told or not (last or now - told_at >= TALLY_SECONDS):
            return 0
        self._tallies[what] = (now, total)
        return total - told
