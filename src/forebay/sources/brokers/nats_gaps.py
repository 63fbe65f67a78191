"""Counting the messages that a JetStream stream deleted before its consumer delivered them.

The server does not say. But it numbers both a stream's messages and a consumer's deliveries. For a consumer
that reads every subject, the first number can gain on the second only by skipping deleted messages. A
redelivery advances only the second, so the count may be too low.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable

_lock = threading.Lock()


class Gaps:
    """Owns the latest pair of numbers seen by a source's workers, so that they count each gap once."""

    def __init__(self) -> None:
        self._created = ""
        self._delivery = self._sequence = 0

    def start(self, created: str, delivery: int, sequence: int) -> None:
        """Begin from where the consumer made at `created` stands, unless it is already being followed."""
        with _lock:
            if created != self._created:
                self._created, self._delivery, self._sequence = created, delivery, sequence

    def skipped(self, deliveries: Iterable[tuple[int, int]]) -> int:
        """How many messages are missing before these pairs of a delivery's number and a stream sequence."""
        count = 0
        with _lock:
            for delivery, sequence in deliveries:
                if sequence > self._sequence:
                    count += max(sequence - self._sequence - (delivery - self._delivery), 0)
                    self._delivery, self._sequence = delivery, sequence
        return count
