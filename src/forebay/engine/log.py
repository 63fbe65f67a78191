"""What a batcher logs: each event once, at a limited rate, and never an item."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from forebay.engine.core.figures import Hold
from forebay.engine.core.sending.failure import Failure

logger = logging.getLogger("forebay")

REMINDER_SECONDS = 60
COUNT_SECONDS = 10
HOLD_SECONDS = 1
SINK = "the sink"


def describe_hold(hold: Hold) -> str:
    """Which items are held, why, and until when. It names items by origin or identity, and quotes none."""
    names = [
        batch.name_of_first() if len(batch) == 1 else f"a batch of {len(batch)} from {batch.name_of_first()}"
        for batch in hold.oldest
    ]
    more = hold.items - sum(map(len, hold.oldest))
    which = f"{hold.items} {'item' if hold.items == 1 else 'items'} ({', '.join(names)}"
    which += f" and {more} more)" if more else ")"
    if hold.failure.is_refusal:
        why, until = "every item is refused", "until the destination takes an item"
    else:
        why, until = "either they or the sink may be at fault", "until later items show which"
        if hold.seconds_until_probes > 0:
            until += f"; to keep order, none is sent for another {hold.seconds_until_probes:.0f} s"
    limit = "there is no time limit"
    if hold.seconds_left < math.inf:
        limit = f"the time limit is in {max(hold.seconds_left, 0):.0f} s"
    return f"{which}, since {why} ({hold.failure.summary}), {until}; {limit}"


@dataclass(slots=True)
class _Failing:
    began: float
    logged_at: float
    states: set[str]
    may_be_an_item: bool = False
    """The last error that was logged was unrecognised, so the sink may never have been at fault."""


class RateLimitedLog:
    """Owns the record of what was last logged. Call it without the lock: a handler may be slow, or put."""

    def __init__(self, name: str, clock: Callable[[], float]) -> None:
        self._name = name
        self._clock = clock
        self._failing: dict[str, _Failing] = {}
        self._recovered_at: dict[str, float] = {}
        self._hold_due_at = math.inf
        self._counts: dict[str, tuple[float, int]] = {}

    def write(self, level: int, message: str, *args: object, topic: str | None = None) -> None:
        """The record carries `topic` as `forebay_topic`, so that a filter need not match the wording."""
        with suppress(Exception):  # a faulty handler must not stop a worker
            logger.log(level, "%s: " + message, self._name, *args, extra={"forebay_topic": topic})

    def failing(self, what: str, failure: Failure, pending: int) -> None:
        state = "broken" if failure.kind == "broken" else "failing"
        level = logging.ERROR if state == "broken" else logging.WARNING
        if (seconds := self._due(what, state)) is None:
            return
        may_be_an_item = what == SINK and failure.kind == "unrecognised"
        if failing := self._failing.get(what):  # another worker may just have logged a recovery
            failing.may_be_an_item = may_be_an_item
        subject = "a write" if may_be_an_item else what
        if seconds:
            message = "%s is still failing after %.0f s (%s); %d items wait"
            self.write(level, message, subject, seconds, failure.summary, pending)
        elif may_be_an_item:
            message = "a write failed (%s); retrying, to find out whether the sink or an item is at fault"
            self.write(level, message, failure.summary, topic=state)
        else:
            # A sink is opened before a spool is replayed, so a count of 0 would deny the items on disk.
            kept = f"keeping {pending} item{'s' if pending > 1 else ''} and " if pending else ""
            self.write(level, "%s is %s (%s); %sretrying", what, state, failure.summary, kept, topic=state)

    def holding(self, find: Callable[[], Hold | None]) -> None:
        """Say what is held, once the hold has outlasted a quick verdict, and then once a minute."""
        now = self._clock()
        if self._hold_due_at == math.inf:
            self._hold_due_at = now + HOLD_SECONDS
        elif now >= self._hold_due_at and (hold := find()) is not None:
            self._hold_due_at = now + REMINDER_SECONDS
            self.write(logging.WARNING, "holding %s", describe_hold(hold), topic="holding")

    def holding_nothing(self) -> None:
        self._hold_due_at = math.inf

    def refusing(self, failure: Failure, pending: int) -> None:
        if self._due(SINK, "refusing") is not None:
            message = "%s refuses every item (%s); holding %d items until the destination is mended"
            self.write(logging.ERROR, message, SINK, failure.summary, pending, topic="broken")

    def stalled(self, seconds: float, pending: int) -> None:
        if self._due(SINK, "stalled") is not None:
            message = "%s has stalled: a call has run for %.0f s; %d items wait"
            self.write(logging.ERROR, message, SINK, seconds, pending, topic="stalled")

    def recovered(self, what: str) -> None:
        if failing := self._failing.pop(what, None):
            self._recovered_at[what] = now = self._clock()
            event = "writes resumed" if failing.may_be_an_item else f"{what} recovered"
            self.write(logging.WARNING, "%s after %.1f s", event, now - failing.began)

    def out_of_order(self, total: int, *, last: bool = False) -> None:
        if total and (count := self._unlogged("out of order", total, last)):
            message = "items written out of order as an outage ended: %d new, %d in all"
            self.write(logging.WARNING, message, count, total)

    def dead(self, total: int, where: str, *, last: bool = False) -> None:
        if count := self._unlogged("dead", total, last):
            self.write(
                logging.ERROR, "dead letters: %d new, %d in all; %s", count, total, where, topic="dead"
            )

    def dropped(self, total: int, *, last: bool = False) -> None:
        if count := self._unlogged("dropped", total, last):
            self.write(logging.WARNING, "items dropped for want of room: %d new, %d in all", count, total)

    def _due(self, what: str, state: str) -> float | None:
        """0 if this is news, the seconds since it began if a reminder is due, and otherwise None."""
        now, failing = self._clock(), self._failing.get(what)
        if failing is None:
            if state == "failing" and now < self._recovered_at.get(what, -math.inf) + COUNT_SECONDS:
                return None  # a flaky sink, or a bad item in every batch, would flood the log
            failing = self._failing[what] = _Failing(now, now, set())
        elif state == "failing" or state in failing.states:
            if now - failing.logged_at < REMINDER_SECONDS:
                return None
            failing.logged_at = now
            return now - failing.began
        failing.states.add(state)
        failing.logged_at = now
        return 0

    def _unlogged(self, what: str, total: int, last: bool) -> int:
        now = self._clock()
        logged_at, logged = self._counts.get(what, (-math.inf, 0))
        if total <= logged or not (last or now - logged_at >= COUNT_SECONDS):
            return 0
        self._counts[what] = (now, total)
        return total - logged
