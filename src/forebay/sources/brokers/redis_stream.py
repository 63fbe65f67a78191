"""Reading a Redis stream as a member of a consumer group, on redis-py."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from uuid import uuid4

from forebay.errors import Unavailable
from forebay.model.parcel import Unreadable
from forebay.sinks.connections import driver
from forebay.sinks.redis_stream import RedisStream, failure_for, open_client
from forebay.sources.brokers import redis_scripts as scripts
from forebay.sources.brokers.source import (
    FETCH_BYTES,
    LEASE,
    TIMEOUT,
    Drain,
    Fetched,
    Interval,
    Payload,
    Reader,
    Source,
    stream_name,
)

# An id is two 64-bit numbers. A position holds their low bits, and the stream's name all the others, which
# are 0 in any id that Redis makes before the year 2248.
_TIME_BITS, _COUNT_BITS = 43, 20
_TIME_MASK, _COUNT_MASK = 2**_TIME_BITS - 1, 2**_COUNT_BITS - 1

_IDS_PER_CALL = 1000
_LONG_IDLE = 86_400_000
_TRIMMED = Unreadable(
    b"",
    "the entry was trimmed or deleted before it was acknowledged, and may never have been written; "
    "keep entries for longer",
)


class RedisSource(Source):
    """The entries of `stream`, shared among the workers of `group`. Both are made if they do not exist.

    An entry with one field, `data`, holds the message. Any other is read as a JSON object of its fields.

    Args:
        url: As for the `RedisStream` sink.
    """

    def __init__(self, url: str, stream: str, group: str, *, lease: float = LEASE) -> None:
        super().__init__(RedisStream(url, stream).name, group, lease)
        if "decode_responses=" in url:
            raise ValueError("a message is read as bytes; take decode_responses out of the URL")
        self._url, self._stream = url, stream

    def reader(self, drain: Drain) -> Reader:
        return _Reader(self)


class _Reader(Reader):
    """Owns one connection and one consumer of the group. A message's handle is its entry's id."""

    def __init__(self, source: RedisSource) -> None:
        super().__init__()
        self._source = source
        self._errors = driver("redis.exceptions", "redis")
        self._client: Any = None
        self._me = scripts.WORKER_PREFIX + uuid4().hex
        self._mark = ""
        self._cursor = b"-"
        self._claiming, self._renewing = Interval(min(source.lease / 3, 1)), Interval(source.lease / 3)

    def fetch(self, count: int, wait: float) -> list[Fetched]:
        with self._connected():
            if self._claiming.due():
                idle = int(self._source.lease * 1000)
                oldest, cursor, entries = self._run(scripts.CLAIM, count, FETCH_BYTES, idle, self._cursor)
                self._cursor = cursor or b"-"
                if not cursor:
                    self._claiming.done()
                if entries:
                    return self._hold(oldest, entries)
            oldest, last, entries = self._read(count)
            # A script cannot block, so a plain read, which takes nothing from the group, does the waiting.
            if not entries and self._client.xread({self._source._stream: last}, 1, int(wait * 1000)):
                oldest, last, entries = self._read(count)
            return self._hold(oldest, entries) if entries else []

    def maintain(self) -> None:
        with self._connected():
            self._acknowledge()
            if self._renewing.due():
                self._set_idle(0)
                self._renewing.done()

    def leave(self) -> None:
        if self._client is not None or self.due:
            with self._connected():
                self._acknowledge()
                self._set_idle(_LONG_IDLE)
                self._run(scripts.LEAVE)

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            client.close()

    def _read(self, count: int) -> list[Any]:
        *reply, lost = self._run(scripts.READ, count, FETCH_BYTES)
        if lost:
            self._source.count_lost(lost)
        return list(reply)

    def _acknowledge(self) -> None:
        if self.due:
            self._run(scripts.ACKNOWLEDGE, b" ".join(self.due))
            self.due.clear()

    def _set_idle(self, milliseconds: int) -> None:
        ids = self.handles()
        for start in range(0, len(ids), _IDS_PER_CALL):
            self._run(scripts.SET_IDLE, b" ".join(ids[start : start + _IDS_PER_CALL]), milliseconds)

    def _hold(self, oldest: bytes, entries: list[Any]) -> list[Fetched]:
        by_high_bits = defaultdict[tuple[int, int], list[tuple[int, bytes, Payload]]](list)
        for entry_id, payload in zip(entries[::2], entries[1::2], strict=True):
            before, _, after = entry_id.partition(b"-")
            time, count = int(before), int(after)
            position = (time & _TIME_MASK) << _COUNT_BITS | count & _COUNT_MASK
            message = position, entry_id, _TRIMMED if payload is None else payload
            by_high_bits[time >> _TIME_BITS, count >> _COUNT_BITS].append(message)

        # Ids only rise, so all before the oldest pending one have been acknowledged.
        floor_time = int(oldest.partition(b"-")[0])
        found = []
        for high_bits, messages in by_high_bits.items():
            same_high_bits = floor_time >> _TIME_BITS == high_bits[0]
            floor = (floor_time & _TIME_MASK) << _COUNT_BITS if same_high_bits else 0
            source = self._source
            stream = stream_name("redis", self._mark, source._stream, source.group, *high_bits)
            origin = partial(_origin, source.name, *high_bits)
            found.append(self.hold(Fetched(stream, floor, origin), messages))
        return found

    def _run(self, script: str, *arguments: object, mark: str = "") -> Any:
        source = self._source
        return self._client.eval(
            script, 1, source._stream, source.group, self._me, mark or self._mark, *arguments
        )

    @contextmanager
    def _connected(self) -> Iterator[None]:
        source = self._source
        try:
            if self._client is None:
                self._client = open_client(source._url, TIMEOUT, decode_responses=False)
                mark = self._run(scripts.JOIN, mark=scripts.MARK_PREFIX + uuid4().hex).decode()
                if mark != self._mark:
                    self.forget_handles()
                    self._mark, self._cursor = mark, b"-"
            yield
        except self._errors.RedisError as error:
            self.close()
            if any(sign in str(error) for sign in ("NOGROUP", "no such key", "UNBLOCKED")):
                raise Unavailable(f"{source.name} or its group has been deleted") from None
            raise failure_for(error, source.name, source._url) from None


def _origin(name: str, high_time: int, high_count: int, position: int) -> str:
    time = high_time << _TIME_BITS | position >> _COUNT_BITS
    return f"{name}:{time}-{high_count << _COUNT_BITS | position & _COUNT_MASK}"
