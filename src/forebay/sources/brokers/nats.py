"""Reading NATS JetStream through a durable pull consumer, on nats-py."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from forebay.errors import Broken, SinkError, Unavailable
from forebay.sinks.connections import driver
from forebay.sinks.nats.endpoint import NATSEndpoint
from forebay.sources.brokers.jetstream import NAME, Consumer, JetStream
from forebay.sources.brokers.nats_gaps import Gaps
from forebay.sources.brokers.source import (
    FETCH_BYTES,
    LEASE,
    TIMEOUT,
    Drain,
    Envelope,
    Fetched,
    Interval,
    Reader,
    Source,
)

R = TypeVar("R")

_SUBJECT = re.compile(r"(?:(?:[^\s.*>]+|\*)\.)*(?:[^\s.*>]+|\*|>)")

# A stream that loses its tail, in a power cut or a restore, gives the same sequence numbers to new messages.
# So a position is the second in which the message was stored, followed by the low bits of its sequence.
_SEQUENCE_BITS = 30
_SEQUENCE_MASK = 2**_SEQUENCE_BITS - 1
_CLOCK_SKEW = 300
"""Seconds by which the floor trails, since a new leader's clock may be behind the last one's."""

_ENVELOPE = 8192
"""More than a message's subject and reply add to its payload."""


class NATSSource(Source):
    """The messages of `subject`, shared among the workers of the durable consumer `group`.

    The consumer is made if it does not exist. One that does keeps its own `ack_wait` as the lease.

    Args:
        url: As for the `NATS` sink.
        subject: It may have wildcards. If no stream takes it, it is the name of a stream to read whole.
        options: More arguments for `nats.connect`, such as `tls` or `user_credentials`.
    """

    def __init__(
        self,
        url: str,
        subject: str,
        group: str,
        *,
        lease: float = LEASE,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._endpoint = NATSEndpoint(url, subject, options)
        if not isinstance(subject, str) or not _SUBJECT.fullmatch(subject):
            raise ValueError(f"subject must be words or wildcards joined by dots, not {subject!r}")
        super().__init__(self._endpoint.name, group, lease)
        if not NAME.fullmatch(group):
            raise ValueError(f"group is {group!r}; NATS allows no space, slash, dot, * or > in it")
        self._subject = subject
        self._gaps = Gaps()

    def reader(self, drain: Drain) -> Reader:
        return _Reader(self)


class _Reader(Reader):
    """Its event loop runs only during a call. A message's handle is the subject that acknowledges it."""

    def __init__(self, source: NATSSource) -> None:
        super().__init__()
        self._source = source
        self._errors = driver("nats.errors", "nats")
        self._runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self._connection: JetStream | None = None
        self._consumer = Consumer("", "", {}, "")
        self._checking, self._renewing = Interval(1), Interval(source.lease / 3)
        self._inbox, self._pulls = "", 0
        self._arrived: list[Any] = []
        self._wanted = 0
        self._pull_status: Mapping[str, str] | None = None
        """How the server ended the latest pull."""
        self._floor = 0
        self._next_floor: tuple[int, int] | None = None
        """A sequence number, and the floor that holds once the group has acknowledged all up to it."""

    def fetch(self, count: int, wait: float) -> list[Fetched]:
        return self._run(partial(self._fetch, count, wait))

    def maintain(self) -> None:
        self._run(self._maintain)

    def leave(self) -> None:
        if self._connection is not None or self.due:
            self._run(self._leave)

    def close(self) -> None:
        with self._runner:
            self._runner.run(self._disconnect())

    async def _fetch(self, count: int, wait: float, connection: JetStream) -> list[Fetched]:
        if not self._arrived:  # messages may have arrived after their pull timed out
            await self._pull(count, wait, connection)
        arrived, self._arrived = self._arrived, []
        if not arrived:
            return []
        messages, deliveries = [], []
        for message in arrived:
            sequence, delivery, second = _stamp(message.reply)
            deliveries.append((delivery, sequence))
            messages.append(
                (second << _SEQUENCE_BITS | sequence & _SEQUENCE_MASK, message.reply, message.data)
            )
        if self._consumer.delivered and (lost := self._source._gaps.skipped(deliveries)):
            self._source.count_lost(lost)
        if self._next_floor is None:
            # The local time caps the floor. Otherwise a server whose clock has jumped ahead would raise the
            # floor above later messages.
            self._next_floor = sequence, min(second, int(time.time())) - _CLOCK_SKEW << _SEQUENCE_BITS
        origin = partial(_origin, self._source.name, {position: reply for position, reply, _ in messages})
        envelopes = (
            (
                position,
                Envelope(None, {name: text.encode() for name, text in (message.headers or {}).items()}),
            )
            for (position, _, _), message in zip(messages, arrived, strict=True)
        )
        return [self.hold(Fetched(self._consumer.identity, self._floor, origin, envelopes), messages)]

    async def _pull(self, count: int, wait: float, connection: JetStream) -> None:
        config, client = self._consumer.config, connection.client
        most_bytes = max(FETCH_BYTES, client.max_payload + _ENVELOPE)
        request = {
            "batch": min(count, config.get("max_batch") or count),
            "max_bytes": min(most_bytes, config.get("max_bytes") or most_bytes),
            "expires": int(min(wait * 1e9, config.get("max_expires") or wait * 1e9)),
            "no_wait": True,  # with `expires`, this waits for the first message alone
        }
        self._pulls += 1
        self._wanted, self._pull_status = request["batch"], None
        connection.wakeup.clear()
        topic = f"$JS.API.CONSUMER.MSG.NEXT.{self._consumer.stream}.{self._source.group}"
        await client.publish(topic, json.dumps(request).encode(), f"{self._inbox}.{self._pulls}")
        try:
            async with asyncio.timeout(wait + min(TIMEOUT, self._renewing.seconds)):
                await connection.wakeup.wait()
        except TimeoutError:
            self._checking.soon()  # a stream's leader that has died sends no error
        if self._pull_status and not self._arrived:
            self._check_empty_pull(
                self._pull_status.get("Status", ""), self._pull_status.get("Description", "")
            )

    def _check_empty_pull(self, status: str, text: str) -> None:
        """Why a pull brought nothing."""
        if "MaxBytes" in text:
            raise Broken(f"{self._source.name}: a message is over the consumer's max_bytes; raise that")
        if status not in ("404", "408"):
            raise Unavailable(f"{self._source.name}: the consumer gave no messages", code=status, detail=text)

    async def _on_message(self, message: Any) -> None:
        if message.reply:
            self._arrived.append(message)
        elif message.subject == f"{self._inbox}.{self._pulls}":
            self._pull_status = message.headers
        if self._connection and (self._pull_status or len(self._arrived) >= self._wanted):
            self._connection.wakeup.set()

    async def _maintain(self, connection: JetStream) -> None:
        if self._checking.due():
            await self._check(connection)
            self._checking.done()
        if self.due:
            await _reply_to_all(connection, self.due, b"")
            self.due.clear()
        if self._renewing.due():
            await _reply_to_all(connection, self.handles(), b"+WPI")
            self._renewing.done()

    async def _check(self, connection: JetStream) -> None:
        info = await connection.consumer_info(self._consumer.stream, self._source.group)
        if info.get("created") != self._consumer.created:
            raise Unavailable(f"the consumer {self._source.group} of {self._source.name} has been deleted")
        self.at_limit = 0 < info["config"].get("max_ack_pending", 0) <= info["num_ack_pending"]
        if self._next_floor and info["ack_floor"]["stream_seq"] >= self._next_floor[0]:
            self._floor, self._next_floor = max(self._next_floor[1], 0), None

    async def _leave(self, connection: JetStream) -> None:
        await _reply_to_all(connection, self.due, b"")
        await _reply_to_all(
            connection, self.handles() + [message.reply for message in self._arrived], b"-NAK"
        )

    def _run(self, step: Callable[[JetStream], Awaitable[R]]) -> R:
        return self._runner.run(self._connected(step))

    async def _connected(self, step: Callable[[JetStream], Awaitable[R]]) -> R:
        fresh = self._connection is None
        connection = self._connection = self._connection or JetStream(self._source._endpoint)
        try:
            if fresh:
                await self._connect(connection)
            if connection.error is not None:
                raise connection.failure(connection.error)
            return await step(connection)
        except (SinkError, self._errors.Error, OSError) as error:
            failure = error if isinstance(error, SinkError) else connection.failure(error)
            await self._disconnect()
            raise failure from None

    async def _connect(self, connection: JetStream) -> None:
        source = self._source
        await connection.open()
        consumer = await connection.join(source._subject, source.group, source.lease)
        if consumer.identity != self._consumer.identity:
            self.forget_handles()
            self._arrived.clear()
        self._consumer, self._floor, self._next_floor = consumer, 0, None
        if consumer.delivered:
            source._gaps.start(consumer.created, *consumer.delivered)
        shortest_wait = min([consumer.config["ack_wait"], *(consumer.config.get("backoff") or ())])
        self._renewing = Interval(shortest_wait / 1e9 / 3)
        self._inbox = connection.client.new_inbox()
        # Each pull limits how many messages arrive. The driver's own limits would drop messages.
        await connection.client.subscribe(
            f"{self._inbox}.*", cb=self._on_message, pending_msgs_limit=0, pending_bytes_limit=0
        )

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()


async def _reply_to_all(connection: JetStream, replies: Sequence[str], word: bytes) -> None:
    for reply in replies:
        await connection.client.publish(reply, word)
    if replies:
        await connection.client.flush(TIMEOUT)
    if connection.error is not None:
        raise connection.failure(connection.error)


def _stamp(reply: str) -> tuple[int, int, int]:
    """A message's sequence in its stream, its delivery's number, and the second in which it was stored."""
    words = reply.split(".")
    at = 5 if len(words) == 9 else 7  # the longer form also has a domain and an account
    return int(words[at]), int(words[at + 1]), int(words[at + 2]) // 1_000_000_000


def _origin(name: str, replies: Mapping[int, str], position: int) -> str:
    return f"{name}:{_stamp(replies[position])[0]}"
