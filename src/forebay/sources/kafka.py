"""Reading a Kafka topic as a member of a consumer group, on confluent-kafka."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from forebay.errors import Broken, SinkError, Unavailable
from forebay.sinks._connections import driver
from forebay.sinks.kafka import KINDS, settings_in
from forebay.sources._kafka_identity import Namer
from forebay.sources._source import (
    FETCH_BYTES,
    LEASE,
    TIMEOUT,
    Drain,
    Every,
    Fetched,
    Reader,
    Source,
    stream_name,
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
_NOT_OURS_NOW = {"REBALANCE_IN_PROGRESS", "UNKNOWN_MEMBER_ID", "ILLEGAL_GENERATION", "_ASSIGNMENT_LOST"}
_BROKEN = {"GROUP_AUTHORIZATION_FAILED", "INVALID_SESSION_TIMEOUT", "INCONSISTENT_GROUP_PROTOCOL"}
_BROKEN |= {"_AUTO_OFFSET_RESET", "_BAD_COMPRESSION", "_NOT_IMPLEMENTED", "_BAD_MSG"}
_HANDOVER_SECONDS = 5.0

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
        self._topic, self._settings = topic, _QUIET | settings_in(servers) | dict(config or {})
        if reserved := _RESERVED & self._settings.keys():
            raise ValueError(f"config may not set {min(reserved)}, which the source manages; leave it out")
        super().__init__(f"kafka://{self._settings['bootstrap.servers']}/{topic}", group, lease)

    def reader(self, drain: Drain) -> Reader:
        return _Reader(self, drain)


@dataclass(slots=True)
class _Partition:
    """One that is ours, from the first record read since it was assigned."""

    life: str
    prefix: str
    """Begins the names of its streams, of which there is one for each leader epoch."""
    committed: int
    next: int


class _Reader(Reader):
    def __init__(self, source: KafkaSource, drain: Drain) -> None:
        super().__init__()
        self._source, self._drain = source, drain
        self._kafka = driver("confluent_kafka", "kafka")
        self._consumer: Any = None
        self._alarms: dict[str, Any] = {}
        self._arrived: list[Any] = []
        self._assigned: dict[int, _Partition | None] = {}
        self._maybe_paused = self._leaving = False
        self._committing, self._polling = Every(1), Every(0.5)

    def fetch(self, count: int, wait: float) -> list[Fetched]:
        with self._connected():
            if self._arrived:
                self._stay()
            else:
                self._poll(count, wait)
            by_partition = defaultdict[int, list[Any]](list)
            for record in self._arrived:
                by_partition[record.partition()].append(record)
            ours = {number: by_partition[number] for number in by_partition if number in self._assigned}
            self._identify(ours)
            self._arrived.clear()
            return [each for number, records in ours.items() for each in self._hold(number, records)]

    def tend(self) -> None:
        with self._connected():
            self.due.clear()  # an offset acknowledges all before it, so only `held` counts
            if self._committing.due():
                self._commit()
                self._committing.done()
            if self._polling.due():
                self._stay()

    def leave(self) -> None:
        self._leaving = True
        if self._consumer is not None:
            with self._connected():
                self._commit()

    def close(self) -> None:
        self._leaving = True
        self._assigned.clear()
        self._arrived.clear()
        if self._consumer is not None:
            with suppress(self._kafka.KafkaException):
                self._consumer.close()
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

    def _stay(self) -> None:
        """Poll without reading: a member that does not poll is put out of the group."""
        self._consumer.pause(self._consumer.assignment())
        self._maybe_paused = True
        self._receive(self._consumer.consume(1, 0))

    def _receive(self, records: list[Any]) -> None:
        self._polling.done()
        errors = [error for record in records if (error := record.error())]
        self._arrived += [record for record in records if not record.error()] if errors else records
        alarms, self._alarms = self._alarms, {}
        errors += (
            alarm for name, alarm in alarms.items() if name == "_ALL_BROKERS_DOWN" or _is_broken(alarm)
        )
        if errors:
            raise self._kafka.KafkaException(max(errors, key=_is_broken))

    def _identify(self, arrived: Mapping[int, list[Any]]) -> None:
        """Name the partitions that are newly ours, or whose offsets have gone back."""
        firsts = {}
        for number, records in arrived.items():
            partition, offsets = self._assigned[number], [record.offset() for record in records]
            if offsets != sorted(offsets):  # the reader was sent back, and all from there on will come again
                del records[: max(i for i in range(1, len(offsets)) if offsets[i] < offsets[i - 1])]
                partition = None
            if partition is None or records[0].offset() < partition.next:
                firsts[number], self._assigned[number] = records[0], None
        if not firsts:
            return
        source = self._source
        asked = [self._kafka.TopicPartition(source._topic, number) for number in firsts]
        committed = {each.partition: each for each in self._checked(self._consumer.committed(asked, TIMEOUT))}
        lives = Namer(self._consumer, source._settings, source._topic).names(firsts, committed)
        self._store(
            (n, firsts[n].offset(), life) for n, life in lives.items() if life != committed[n].metadata
        )
        for number, life in lives.items():
            prefix = f"{stream_name('kafka', life, source._topic, source.group)}-{number}-"
            self._assigned[number] = _Partition(
                life, prefix, firsts[number].offset(), firsts[number].offset()
            )

    def _hold(self, number: int, records: list[Any]) -> Iterator[Fetched]:
        partition = self._assigned[number]
        assert partition is not None
        partition.next = records[-1].offset() + 1
        # After an unclean election an offset can be given to another record, but never in the same epoch.
        by_epoch = defaultdict[int | None, list[tuple[int, None, bytes]]](list)
        for record in records:
            by_epoch[record.leader_epoch()].append((record.offset(), None, record.value() or b""))
        origin = partial("{}[{}]:{}".format, self._source.name, number)
        for epoch, messages in by_epoch.items():
            yield self.hold(Fetched(f"{partition.prefix}{epoch or 0}", partition.committed, origin), messages)

    def _commit(self) -> None:
        """Commit each partition as far as its first unsettled record, whenever that was fetched."""
        advances = []
        for number, partition in self._assigned.items():
            if partition is not None:
                unsettled = (held for name, held in self.held.items() if name.startswith(partition.prefix))
                offset = min([partition.next, *(min(held) for held in unsettled if held)])
                if offset > partition.committed:
                    advances.append((number, offset, partition))
        try:
            self._store((number, offset, partition.life) for number, offset, partition in advances)
        except self._kafka.KafkaException as error:
            if error.args[0].name() not in _NOT_OURS_NOW:
                raise
        else:
            for _, offset, partition in advances:
                partition.committed = offset

    def _store(self, offsets: Iterable[tuple[int, int, str]]) -> None:
        if places := [self._kafka.TopicPartition(self._source._topic, *each) for each in offsets]:
            self._checked(self._consumer.commit(offsets=places, asynchronous=False))

    def _checked(self, partitions: list[Any]) -> list[Any]:
        for partition in partitions:
            if partition.error:
                raise self._kafka.KafkaException(partition.error)
        return partitions

    def _on_assign(self, _: object, partitions: list[Any]) -> None:
        self._assigned |= dict.fromkeys(each.partition for each in partitions)
        self._maybe_paused = True  # one that was paused when it was revoked comes back so

    def _on_revoke(self, consumer: object, partitions: list[Any]) -> None:
        if not self._leaving:
            self._drain(min(_HANDOVER_SECONDS, self._source.lease / 3))
            try:
                self._commit()
            except self._kafka.KafkaException as error:
                log.warning("%s; some records will be delivered again", self._failure(error.args[0]))
        self._on_lost(consumer, partitions)

    def _on_lost(self, _: object, partitions: list[Any]) -> None:
        """Another member may have them by now, and a commit of ours could pass for its own."""
        for each in partitions:
            self._assigned.pop(each.partition, None)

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
        ours = {"group.id": source.group, "enable.auto.commit": False, "error_cb": self._on_alarm}
        self._consumer = self._kafka.Consumer(settings | source._settings | ours)
        try:
            if error := self._consumer.list_topics(source._topic, TIMEOUT).topics[source._topic].error:
                raise self._kafka.KafkaException(error)
        except self._kafka.KafkaException:
            try:
                self._receive(self._consumer.consume(1, 0))  # an alarm may say why, as of a wrong password
            finally:
                self.close()
            raise
        self._leaving = False
        self._polling.done()
        self._consumer.subscribe([source._topic], self._on_assign, self._on_revoke, self._on_lost)

    def _on_alarm(self, error: Any) -> None:
        self._alarms[error.name()] = error

    def _failure(self, error: Any) -> SinkError:
        kind = Broken if _is_broken(error) else Unavailable
        return kind(f"{self._source.name}: {error.str()} ({error.name()})")


def _is_broken(error: Any) -> bool:
    return KINDS.get(error.name()) is Broken or error.name() in _BROKEN
