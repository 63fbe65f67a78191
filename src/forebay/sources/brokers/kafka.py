"""Reading a Kafka topic as a member of a consumer group, on confluent-kafka."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from forebay.errors import Broken, SinkError, Unavailable
from forebay.sinks.connections import driver
from forebay.sinks.kafka.errors import KINDS, ErrorReader
from forebay.sinks.kafka.settings import settings_in
from forebay.sources.brokers.kafka_partitions import Partition, Partitions
from forebay.sources.brokers.source import (
    FETCH_BYTES,
    LEASE,
    TIMEOUT,
    Drain,
    Envelope,
    Fetched,
    Interval,
    Payload,
    Reader,
    Source,
)

_DEFAULTS = {
    "auto.offset.reset": "earliest",  # the library's default would skip all that came before the group
    "queued.max.messages.kbytes": FETCH_BYTES // 1024,
    "fetch.max.bytes": FETCH_BYTES,
    "fetch.queue.backoff.ms": 10,  # with so short a queue, the default second would leave it empty
    "fetch.wait.max.ms": 100,
}
_QUIET = {"enable.metrics.push": False, "log_level": 0}
_RESERVED = {"group.id", "enable.auto.commit", "auto.commit.enable", "enable.partition.eof", "error_cb"}
_BROKEN = {"GROUP_AUTHORIZATION_FAILED", "INVALID_SESSION_TIMEOUT", "INCONSISTENT_GROUP_PROTOCOL"}
_BROKEN |= {"_AUTO_OFFSET_RESET", "_BAD_COMPRESSION", "_NOT_IMPLEMENTED", "_BAD_MSG"}
_REBALANCE_SECONDS = 5.0

log = logging.getLogger("forebay")


class KafkaSource(Source):
    """The records of `topic`, whose partitions are shared among the workers of `group`.

    Args:
        servers: As for the `Kafka` sink.
        lease: The group's session timeout. Brokers usually allow no less than 6 seconds.
        config: More librdkafka settings.
    """

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        group: str,
        *,
        lease: float = LEASE,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        driver("confluent_kafka", "kafka")
        if not isinstance(topic, str) or not topic or topic.startswith("^"):
            raise ValueError("topic must be the name of one Kafka topic")
        self._topic, self._settings = topic, _QUIET | settings_in(servers, config)
        if reserved := _RESERVED & self._settings.keys():
            raise ValueError(f"config may not set {min(reserved)}, which the source manages; leave it out")
        super().__init__(f"kafka://{self._settings['bootstrap.servers']}/{topic}", group, lease)
        self._errors = ErrorReader(self.name, servers, self._settings)

    def reader(self, drain: Drain) -> Reader:
        return _Reader(self, drain)


class _Reader(Reader):
    """Owns one consumer of the library, and the records that it has returned but `fetch` has not."""

    def __init__(self, source: KafkaSource, drain: Drain) -> None:
        super().__init__()
        self._source, self._drain = source, drain
        self._kafka = driver("confluent_kafka", "kafka")
        self._consumer: Any = None
        self._client_errors: dict[str, Any] = {}
        self._lasting_error: Any = None
        """An error that needs mending. The library repeats it rarely, so it stands until data arrives."""
        self._arrived: list[Any] = []
        self._partitions: Partitions
        self._maybe_paused = self._leaving = False
        self._committing, self._polling = Interval(1), Interval(source.lease / 10)

    def fetch(self, count: int, wait: float) -> list[Fetched]:
        with self._connected():
            if self._arrived:
                self._poll_paused()
            else:
                self._poll(count, wait)
            if self._lasting_error is not None and not self._arrived:
                raise self._kafka.KafkaException(self._lasting_error)
            by_partition = defaultdict[int, list[Any]](list)
            for record in self._arrived:
                by_partition[record.partition()].append(record)
            # Nothing is held until all are admitted, so after an error they can be tried again.
            admitted = {}
            for number, records in by_partition.items():
                if ours := self._partitions.admit(number, records):
                    admitted[number] = ours
                else:
                    self._discard(number)
            self._arrived.clear()
            return [each for number, ours in admitted.items() for each in self._hold(number, *ours)]

    def maintain(self) -> None:
        with self._connected():
            self.due.clear()  # an offset acknowledges all before it, so only `held` counts
            if self._committing.due():
                self._partitions.commit(self.held)
                self._committing.done()
            if self._polling.due():
                self._poll_paused()

    def leave(self) -> None:
        if self._consumer is None:
            return
        # Workers are often stopped together, and each one that leaves starts a rebalance.
        deadline = time.monotonic() + _REBALANCE_SECONDS
        with self._connected():
            while not self._partitions.commit(self.held):
                if time.monotonic() > deadline:
                    raise Unavailable(f"{self._source.name}: the group is rebalancing, and takes no commit")
                time.sleep(0.1)
                self._poll_paused()

    def close(self) -> None:
        self._leaving = True
        self._arrived.clear()
        if self._consumer is not None:
            with suppress(self._kafka.KafkaException):
                self._consumer.close()
            self._partitions.close()
        self._consumer = None

    def _poll(self, count: int, wait: float) -> None:
        consumer = self._consumer
        if self._maybe_paused:
            consumer.resume(consumer.assignment())
            self._maybe_paused = False
        # Given a timeout, `consume` would wait for them all, and the library's queue would not bound it.
        if not (records := consumer.consume(count, 0)):
            records = consumer.consume(1, wait)
        self._receive(records)

    def _poll_paused(self) -> None:
        """Poll without reading: a member that does not poll is put out of the group."""
        self._consumer.pause(self._consumer.assignment())
        self._maybe_paused = True
        self._receive(self._consumer.consume(1, 0))

    def _receive(self, records: list[Any]) -> None:
        self._polling.done()
        errors = [error for record in records if (error := record.error())]
        self._arrived += [record for record in records if not record.error()] if errors else records
        if len(records) > len(errors):
            self._lasting_error = None
        reported, self._client_errors = self._client_errors, {}
        errors += (
            error for name, error in reported.items() if name == "_ALL_BROKERS_DOWN" or _is_broken(error)
        )
        if errors:
            self._lasting_error = next(filter(_is_broken, errors), self._lasting_error)
            raise self._kafka.KafkaException(max(errors, key=_is_broken))

    def _hold(self, number: int, partition: Partition, records: list[Any]) -> Iterator[Fetched]:
        if lost := self._partitions.deleted_unread(number, partition, records):
            self._source.count_lost(lost, f"[{number}]")
        partition.next = records[-1].offset() + 1
        # After an unclean election an offset can be given to another record, but never in the same epoch.
        by_epoch = defaultdict[int | None, list[tuple[int, None, Payload]]](list)
        for record in records:
            by_epoch[record.leader_epoch()].append((record.offset(), None, record.value()))
        origin = partial("{}[{}]:{}".format, self._source.name, number)
        for epoch, messages in by_epoch.items():
            envelopes = (
                (each.offset(), Envelope(each.key(), dict(each.headers() or ()))) for each in records
            )
            fetched = Fetched(f"{partition.prefix}{epoch or 0}", partition.committed, origin, envelopes)
            yield self.hold(fetched, messages)

    def _discard(self, number: int) -> None:
        self._arrived[:] = [record for record in self._arrived if record.partition() != number]

    def _on_assign(self, _: object, partitions: list[Any]) -> None:
        self._partitions.owned |= dict.fromkeys(each.partition for each in partitions)
        self._lasting_error = None
        self._maybe_paused = True  # one that was paused when it was revoked comes back so

    def _on_revoke(self, consumer: object, partitions: list[Any]) -> None:
        if not self._leaving:
            self._drain(min(_REBALANCE_SECONDS, self._source.lease / 3))
            try:
                self._partitions.commit(self.held)
            except self._kafka.KafkaException as error:
                log.warning("%s; some records will be delivered again", self._failure(error.args[0]))
        self._on_lost(consumer, partitions)

    def _on_lost(self, _: object, partitions: list[Any]) -> None:
        """Another member may have them by now, and a commit of ours could pass for its own."""
        for each in partitions:
            self._partitions.owned.pop(each.partition, None)
            self._discard(each.partition)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            if self._consumer is None:
                self._connect()
            yield
        except self._kafka.KafkaException as error:
            if error.args[0].fatal() or error.args[0].name() == "_FATAL":
                self.close()
            raise self._failure(error.args[0]) from None

    def _connect(self) -> None:
        source, settings = self._source, dict(_DEFAULTS)
        if source._settings.get("group.protocol") != "consumer":  # under which the broker sets these
            settings["partition.assignment.strategy"] = "cooperative-sticky"  # only what must move stops
            settings["session.timeout.ms"] = int(source.lease * 1000)
            settings["heartbeat.interval.ms"] = int(min(source.lease * 100, 3000))
        ours = {"group.id": source.group, "enable.auto.commit": False, "error_cb": self._on_client_error}
        self._consumer = self._kafka.Consumer(settings | source._settings | ours)
        self._partitions = Partitions(self._consumer, source._settings, source._topic, source.group)
        try:
            if error := self._consumer.list_topics(source._topic, TIMEOUT).topics[source._topic].error:
                raise self._kafka.KafkaException(error)
        except self._kafka.KafkaException:
            try:
                self._receive(self._consumer.consume(1, 0))  # a client error may give the cause
            finally:
                self.close()
            raise
        self._leaving = False
        self._polling.done()
        self._consumer.subscribe([source._topic], self._on_assign, self._on_revoke, self._on_lost)

    def _on_client_error(self, error: Any) -> None:
        self._client_errors[error.name()] = error

    def _failure(self, error: Any) -> SinkError:
        return self._source._errors.failure(error, Broken if _is_broken(error) else Unavailable)


def _is_broken(error: Any) -> bool:
    return KINDS.get(error.name()) is Broken or error.name() in _BROKEN
