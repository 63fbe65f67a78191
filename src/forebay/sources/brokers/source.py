"""What every broker must provide: a `Source` that says where to read, and a `Reader` that does it."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from forebay.model.parcel import Unreadable

Payload: TypeAlias = bytes | Unreadable | None
"""None is a tombstone: a Kafka record with no value, which says that its key was deleted."""
Drain: TypeAlias = Callable[[float], None]
"""Waits at most so many seconds for all that is held to settle."""

LEASE = 30.0
FETCH_BYTES = 4 * 2**20
TIMEOUT = 5.0
"""The longest wait for a broker's answer. Every request can safely be made again."""

log = logging.getLogger("forebay")
_counting = threading.Lock()


class Source(ABC):
    """A group's place in a broker. It holds no connection, so any number of workers can share one.

    Attributes:
        name: Its URL, without credentials.
        lease: Seconds after which a silent worker's messages go to another.
        tombstones: How many Kafka records with no value its workers in this process have skipped.
        lost: How many messages they found that the broker had deleted before the group read them.
    """

    def __init__(self, name: str, group: str, lease: float) -> None:
        if not isinstance(group, str) or not group or not group.isprintable():
            raise ValueError(f"group is {group!r}; give the name that the workers share")
        if isinstance(lease, bool) or not isinstance(lease, int | float) or not 1 <= lease <= 3600:
            raise ValueError(f"lease is {lease!r}; give a number of seconds from 1 to 3600")
        self.name, self.group, self.lease = name, group, lease
        self.tombstones = self.lost = 0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} as {self.group}>"

    @abstractmethod
    def reader(self, drain: Drain) -> Reader:
        """A new member of the group, which connects when it is first used."""

    def count_tombstones(self, count: int) -> None:
        if count and not self.tombstones:
            log.warning("%s: skipping tombstones; to see them, give decode a `key` parameter", self.name)
        with _counting:
            self.tombstones += count

    def count_lost(self, count: int, where: str = "") -> None:
        with _counting:
            self.lost += count
        message = "%s%s: %d messages were deleted before the group %s read them; keep messages for longer"
        log.error(message, self.name, where, count, self.group)


class Envelope(NamedTuple):
    """What a message carries besides its payload."""

    key: bytes | None
    headers: dict[str, bytes | None]


@dataclass(frozen=True, slots=True)
class Fetched:
    """Messages of one stream, with what a `Parcel` needs to know of them."""

    stream: str
    floor: int
    origin: Callable[[int], str]
    envelopes: Iterable[tuple[int, Envelope]] = field(default=(), repr=False)
    """By position. It is lazy, since few decoders want it."""
    positions: list[int] = field(default_factory=list)
    payloads: list[Payload] = field(default_factory=list, repr=False)


class Reader(ABC):
    """One member of a group, used by one thread.

    Its methods raise `Unavailable` or `Broken`, and reconnect when they are called again.

    Attributes:
        held: The broker's handle for each message that is fetched and not settled, by stream and position.
        due: The handles of messages that are settled and not yet acknowledged.
        at_limit: The broker will deliver nothing more until a message is acknowledged.
    """

    def __init__(self) -> None:
        self.held: dict[str, dict[int, Any]] = {}
        self.due: list[Any] = []
        self.at_limit = False

    @abstractmethod
    def fetch(self, count: int, wait: float) -> list[Fetched]:
        """Up to `count` messages and about `FETCH_BYTES`, waiting at most `wait` seconds for the first."""

    @abstractmethod
    def maintain(self) -> None:
        """Acknowledge what is due, extend leases and stay in the group. Called several times a second."""

    @abstractmethod
    def leave(self) -> None:
        """Acknowledge what is due, and return what is held to the broker."""

    @abstractmethod
    def close(self) -> None: ...

    def hold(self, into: Fetched, messages: Iterable[tuple[int, Any, Payload]]) -> Fetched:
        """Add each position, handle and payload. A message that is already held is not added again."""
        held = self.held.setdefault(into.stream, {})
        for position, handle, payload in messages:
            if position not in held:
                into.positions.append(position)
                into.payloads.append(payload)
            held[position] = handle
        return into

    def settle(self, stream: str, positions: Sequence[int]) -> None:
        if (held := self.held.get(stream)) is not None:
            self.due += [held.pop(position) for position in positions if position in held]
            if not held:
                del self.held[stream]

    def handles(self) -> list[Any]:
        return [handle for held in self.held.values() for handle in held.values()]

    def forget_handles(self) -> None:
        """Forget all handles, since in a stream that has been replaced they would mean other messages."""
        self.held.clear()
        self.due.clear()


class Interval:
    """Says when a periodic task is due. It is due at first."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._last = -math.inf

    def due(self) -> bool:
        return time.monotonic() - self._last >= self.seconds

    def done(self) -> None:
        self._last = time.monotonic()

    def soon(self) -> None:
        self._last = -math.inf


def stream_name(broker: str, *facts: object) -> str:
    """A short ASCII name that differs whenever any of `facts` does."""
    return f"{broker}-{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]}"
