"""The loop that runs a source into a batcher: put, acknowledge, fetch, and wait out the broker's faults."""

from __future__ import annotations

import logging
import math
import random
import time
from collections.abc import Callable

from forebay.errors import Broken, SinkError, Unavailable
from forebay.sources.brokers.prefetch import TICK, Hand
from forebay.sources.brokers.source import Every, Source

FETCH_COUNT = 2000
FIRST_OUTAGE_SECONDS = 15.0
"""A broker that has never answered is more likely mistyped than down."""
BROKEN_SECONDS = 30.0
"""One that has answered may only seem broken, as while it elects a leader or a stream is made anew."""
FAILING_DRAIN_SECONDS = 5.0
SILENT_DRAIN_SECONDS = 30.0

_IDLE_WAIT = 0.25
_TRICKLE, _TRICKLE_WAIT = 50, 0.01
_LONGEST_BACKOFF = 2.0

log = logging.getLogger("forebay")


class Pump:
    def __init__(self, source: Source, hand: Hand, stopping: Callable[[], bool]) -> None:
        self._source, self._hand, self._stopping = source, hand, stopping
        self._reader = source.reader(self._drain)
        self._outage = Outage()

    def run(self) -> None:
        try:
            while not (self._stopping() or self._hand.refused or self._batcher_closed()):
                self._guarded(self._turn)
            self._drain(math.inf, lambda: self._guarded(self._reader.tend))
        finally:
            self._leave()

    def _turn(self) -> None:
        hand, reader = self._hand, self._reader
        hand.put()
        hand.collect(reader.settle)
        reader.tend()
        if not (room := hand.room()):
            hand.wait()
            return
        before = hand.count
        for fetched in reader.fetch(min(room, FETCH_COUNT), TICK if before else _IDLE_WAIT):
            hand.take(fetched)
        if 0 < hand.count - before < min(room, _TRICKLE):
            hand.put()
            time.sleep(_TRICKLE_WAIT)  # or a trickle would cost the broker a request for every message

    def _guarded(self, step: Callable[[], None]) -> None:
        if self._outage.resting():
            self._hand.put()
            time.sleep(TICK)
            return
        try:
            step()
        except (Unavailable, Broken) as error:
            if not self._outage.bearable(error):
                raise
        else:
            self._outage.over()

    def _drain(self, seconds: float, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Wait for what is held to settle, with the patience of a batcher's `close`."""
        hand, began = self._hand, time.monotonic()
        progressed, least = began, hand.count
        while True:
            hand.put()
            health = hand.batcher.stats().health  # read first: a closed batcher has reported all it wrote
            hand.collect(self._reader.settle)
            now = time.monotonic()
            if hand.count < least:
                progressed, least = now, hand.count
            patience = SILENT_DRAIN_SECONDS if health == "ok" else FAILING_DRAIN_SECONDS
            if not hand.count or health == "closed" or now - began > seconds or now - progressed > patience:
                return
            meanwhile()
            hand.wait()

    def _leave(self) -> None:
        try:
            self._hand.collect(self._reader.settle)
            self._reader.leave()
        except SinkError as error:
            log.warning("%s; what is unacknowledged will be delivered again", error)
        finally:
            self._reader.close()

    def _batcher_closed(self) -> bool:
        return bool(self._hand.batcher.stats().health == "closed")


class Outage:
    """Decides whether to wait out a broker's fault, and for how long to leave it alone."""

    def __init__(self) -> None:
        self._answered = False
        self._since: dict[bool, float] = {}
        """When it first failed, by whether it seemed broken."""
        self._delay = self._resume_at = 0.0
        self._telling = Every(30)

    def resting(self) -> bool:
        return time.monotonic() < self._resume_at

    def bearable(self, error: SinkError) -> bool:
        now, broken = time.monotonic(), isinstance(error, Broken)
        if not broken:
            self._since.pop(True, None)
        if self._answered:
            limit = BROKEN_SECONDS if broken else math.inf
        else:
            limit = 0 if broken else FIRST_OUTAGE_SECONDS
        if now - self._since.setdefault(broken, now) >= limit:
            return False
        if self._telling.due():
            self._telling.done()
            log.warning("%s; trying again", error)
        self._delay = min(max(2 * self._delay, TICK), _LONGEST_BACKOFF)
        self._resume_at = now + self._delay * random.uniform(0.5, 1)
        return True

    def over(self) -> None:
        self._answered, self._delay = True, 0
        self._since.clear()
