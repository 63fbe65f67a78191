"""The Kafka partitions that one member owns, and how far each is committed.

A topic that is deleted and made again must never be taken for the one before it. So each incarnation of a
topic has a name, which is kept in the metadata of the group's committed offset for every later owner.
The metadata also names the cluster, because MirrorMaker copies it to another along with a translated offset.
"""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from forebay.sinks.connections import driver
from forebay.sources.brokers.source import TIMEOUT, Interval, stream_name

_BY_TOPIC_ID, _BY_FIRST_RECORD = "forebay-topic", "forebay-record"
_NOT_OURS_NOW = {"REBALANCE_IN_PROGRESS", "UNKNOWN_MEMBER_ID", "ILLEGAL_GENERATION", "_ASSIGNMENT_LOST"}
_TOPIC_ID_SECONDS = 0.25
"""How often to ask for the id: less than it takes to delete a topic, make it again and fill it."""

log = logging.getLogger("forebay")


@dataclass(slots=True)
class Partition:
    """`committed` is the group's offset, and `next` follows the last record that was fetched."""

    incarnation: str
    prefix: str
    """Begins the names of its streams, of which there is one for each leader epoch."""
    committed: int
    next: int


class Partitions:
    """Owns the state of each assigned partition. Its methods raise the driver's errors.

    Attributes:
        owned: By number. One is None from when it is assigned until a record is read from it.
    """

    def __init__(self, consumer: Any, settings: Mapping[str, Any], topic: str, group: str) -> None:
        self.owned: dict[int, Partition | None] = {}
        self._kafka = driver("confluent_kafka", "kafka")
        self._consumer, self._settings, self._topic, self._group = consumer, settings, topic, group
        self._admin: Any = None
        self._cluster_id: str | None = None
        self._incarnation_by_id: str | None = None
        self._asking = Interval(_TOPIC_ID_SECONDS)

    def admit(self, number: int, records: list[Any]) -> tuple[Partition, list[Any]] | None:
        """The partition that `records` came from, and those of them that are to be written, if any."""
        if number not in self.owned:
            return None
        partition, offsets = self.owned[number], [record.offset() for record in records]
        # Offsets go back if the consumer was rewound, and every record from that offset on will come again.
        if offsets != sorted(offsets):
            records = records[max(i for i in range(1, len(offsets)) if offsets[i] < offsets[i - 1]) :]
            partition = None
        if self._admin is not None and self._asking.due():
            self._ask_for_topic_id()
        if partition is not None and self._is_of_deleted_topic(partition.incarnation):
            self._start_over(number)
            return None
        if partition is None or records[0].offset() < partition.next:
            partition = self._identify(number, records[0])
        return None if partition is None else (partition, records)

    def deleted_unread(self, number: int, partition: Partition, records: list[Any]) -> int:
        """How many offsets retention made the library skip, between the last fetch and the end of this one.

        Compaction and transactions leave gaps too, but only retention moves the start of the log past ours.
        """
        if records[-1].offset() - partition.next < len(records):
            return 0
        start, _ = self._consumer.get_watermark_offsets(self._place(number), cached=True)
        if start <= partition.next:
            return 0
        before = sum(record.offset() < start for record in records)
        resumed: int = records[before].offset() if before < len(records) else records[-1].offset() + 1
        return resumed - partition.next - before

    def commit(self, held: Mapping[str, Iterable[int]]) -> bool:
        """Commit each as far as its first record that is still `held`. False if a rebalance is in the way."""
        advances = []
        for number, partition in self.owned.items():
            if partition is not None:
                ours = (offsets for name, offsets in held.items() if name.startswith(partition.prefix))
                offset = min([partition.next, *(min(offsets) for offsets in ours if offsets)])
                if offset > partition.committed:
                    advances.append((number, offset, partition))
        try:
            self._store(*((number, offset, partition.incarnation) for number, offset, partition in advances))
        except self._kafka.KafkaException as error:
            if error.args[0].name() not in _NOT_OURS_NOW:
                raise
            return False
        for _, offset, partition in advances:
            partition.committed = offset
        return True

    def close(self) -> None:
        """End the admin client's threads and connections. It has no `close`, but does so when dropped."""
        self._admin = None

    def _identify(self, number: int, first: Any) -> Partition | None:
        self.owned[number] = None
        if self._admin is None:
            self._look_at_cluster()
        (stored,) = self._checked(self._consumer.committed([self._place(number)], TIMEOUT))
        # Metadata from another cluster has another prefix, which stays on, so it matches no incarnation of
        # this topic. Format 2 had no prefix.
        known, offset = (stored.metadata or "").removeprefix(self._metadata_prefix()), first.offset()
        if self._is_of_deleted_topic(known) and offset:
            self._start_over(number)
            return None
        # A partition that is read from 0, or from before its committed offset, may be of another topic.
        # If the topic is the same, its id or its first record gives the same name again.
        if known.startswith((_BY_TOPIC_ID, _BY_FIRST_RECORD)) and offset >= max(stored.offset, 1):
            incarnation = known
        else:
            first_record = offset, first.timestamp(), zlib.crc32(first.value() or b"")
            incarnation = self._incarnation_by_id or stream_name(
                _BY_FIRST_RECORD, self._cluster_id, *first_record
            )
        if stored.metadata != self._metadata_prefix() + incarnation:
            self._store((number, offset, incarnation))
        expected = stored.offset if 0 <= stored.offset < offset else offset
        prefix = f"{stream_name('kafka', incarnation, self._topic, self._group)}-{number}-"
        partition = self.owned[number] = Partition(incarnation, prefix, offset, expected)
        return partition

    def _metadata_prefix(self) -> str:
        return f"{stream_name('forebay-cluster', self._cluster_id)} "

    def _is_of_deleted_topic(self, incarnation: str) -> bool:
        return incarnation.startswith(_BY_TOPIC_ID) and self._incarnation_by_id not in (None, incarnation)

    def _start_over(self, number: int) -> None:
        """The library would carry on from the old topic's offset, and skip the new one's first records."""
        self._store((number, 0, self._incarnation_by_id))
        self._consumer.seek(self._place(number, self._kafka.OFFSET_BEGINNING))
        self.owned[number] = None
        log.warning("the topic %s has been made anew, so partition %d is read again", self._topic, number)

    def _look_at_cluster(self) -> None:
        cluster = self._consumer.list_topics(self._topic, TIMEOUT)
        self._cluster_id = cluster.cluster_id
        # Only a cluster that names its controller can be asked for a topic's id.
        if cluster.controller_id in cluster.brokers:
            self._admin = driver("confluent_kafka.admin", "kafka").AdminClient(dict(self._settings))
            self._ask_for_topic_id()

    def _ask_for_topic_id(self) -> None:
        topics = self._kafka.TopicCollection([self._topic])
        found = self._admin.describe_topics(topics, request_timeout=TIMEOUT)[self._topic].result().topic_id
        if found.get_most_significant_bits() or found.get_least_significant_bits():  # 0 before Kafka 2.8
            self._incarnation_by_id = stream_name(_BY_TOPIC_ID, self._cluster_id, str(found))
        self._asking.done()

    def _store(self, *offsets: tuple[int, int, str | None]) -> None:
        """Commit offsets, each given with its partition's number before it and its incarnation after."""
        if offsets:
            prefix = self._metadata_prefix()
            places = [self._place(number, offset, f"{prefix}{name}") for number, offset, name in offsets]
            # A commit has no timeout but the session's, so first see that the coordinator answers.
            self._consumer.committed([self._place(offsets[0][0])], TIMEOUT)
            self._checked(self._consumer.commit(offsets=places, asynchronous=False))

    def _place(self, number: int, *offset_and_metadata: object) -> Any:
        return self._kafka.TopicPartition(self._topic, number, *offset_and_metadata)

    def _checked(self, places: list[Any]) -> list[Any]:
        for place in places:
            if place.error:
                raise self._kafka.KafkaException(place.error)
        return places
