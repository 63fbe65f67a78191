"""The loop that runs a source into a batcher: put, acknowledge, fetch, and wait out the broker's faults.

No step waits for long, so leases are extended and a stop is noticed even while the batcher is full. A message
is acknowledged only after the batcher has reported it settled.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

from forebay.errors import Broken, SinkError, Unavailable
from forebay.model.deadlines import DEADLINES
from forebay.redaction import public_text
from forebay.sources.brokers.prefetch import TICK, Prefetch
from forebay.sources.brokers.source import Interval, Source
from forebay.waiting.stuck import Outage, Stall

FETCH_COUNT = 2000

_IDLE_WAIT = 0.25
_TRICKLE, _TRICKLE_WAIT = 50, 0.01

log = logging.getLogger("forebay")


class ConsumerLoop:
    """Owns one reader, from joining the group to leaving it. It runs on a single thread."""

    def __init__(self, source: Source, prefetch: Prefetch, stopping: Callable[[], bool]) -> None:
        self._source, self._prefetch, self._stopping = source, prefetch, stopping
        self._reader = source.reader(self._drain)
        self._outage = Outage()
        self._logging = Interval(30)

    def run(self) -> None:
        try:
            while not (self._stopping() or self._prefetch.batcher_closed or self._batcher_closed()):
                self._with_retry(self._step)
            self._prefetch.set_no_more_can_come(True)
            self._drain(math.inf, lambda: self._with_retry(self._reader.maintain))
        finally:
            self._prefetch.set_no_more_can_come(False)
            self._leave()

    def _step(self) -> None:
        prefetch, reader = self._prefetch, self._reader
        prefetch.put()
        prefetch.collect(reader.settle)
        reader.maintain()
        prefetch.set_no_more_can_come(reader.at_limit)
        if reader.at_limit and self._logging.due() and prefetch.needs_probe():
            self._logging.done()
            message = (
                "%s: failing messages fill the consumer's limit, so none can follow; raise max_ack_pending"
            )
            log.warning(message, self._source.name)
        if not (room := prefetch.room()):
            prefetch.wait()
            return
        before = prefetch.count
        for fetched in reader.fetch(min(room, FETCH_COUNT), TICK if before else _IDLE_WAIT):
            self._source.count_tombstones(prefetch.add(fetched))
        if 0 < prefetch.count - before < min(room, _TRICKLE):
            prefetch.put()
            time.sleep(_TRICKLE_WAIT)  # otherwise a slow stream would cost one request for each message

    def _with_retry(self, step: Callable[[], None]) -> None:
        if self._outage.backoff_left():
            self._prefetch.put()
            time.sleep(TICK)
            return
        try:
            step()
        except (Unavailable, Broken) as error:
            if not self._outage.should_retry(error):
                raise
        else:
            self._outage.end()

    def _drain(self, seconds: float, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Wait for what is held to settle. Like `close`, give up once nothing has settled for a while."""
        prefetch, began, stall = self._prefetch, time.monotonic(), Stall()
        while True:
            prefetch.put()
            health = prefetch.batcher.stats().health  # read first: a closed batcher has reported all it wrote
            prefetch.collect(self._reader.settle)
            now = time.monotonic()
            stuck = stall.seconds(prefetch.count, now) > DEADLINES.without_progress(failing=health != "ok")
            if not prefetch.count or health == "closed" or now - began > seconds or stuck:
                return
            meanwhile()
            prefetch.wait()

    def _leave(self) -> None:
        try:
            self._prefetch.collect(self._reader.settle)
            self._reader.leave()
        except SinkError as error:
            log.warning("%s; what is unacknowledged will be delivered again", public_text(error))
        finally:
            self._reader.close()

    def _batcher_closed(self) -> bool:
        return bool(self._prefetch.batcher.stats().health == "closed")
