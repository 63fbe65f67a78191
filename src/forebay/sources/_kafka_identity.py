"""Names the life of a Kafka partition, so that a topic made anew is never taken for the one before it.

The name is kept in the metadata of the group's committed offset, where every later owner finds it.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from forebay.sinks._connections import driver
from forebay.sources._source import TIMEOUT, stream_name

_BY_TOPIC_ID, _BY_FIRST_RECORD = "forebay-topic", "forebay-record"


class Namer:
    def __init__(self, consumer: Any, settings: Mapping[str, Any], topic: str) -> None:
        self._consumer, self._settings, self._topic = consumer, settings, topic

    def names(self, firsts: Mapping[int, Any], committed: Mapping[int, Any]) -> dict[int, str]:
        """A name for each partition, given the first record read from it and what the group had committed."""
        cluster = self._consumer.list_topics(self._topic, TIMEOUT)
        # Only a cluster that names its controller can be asked for a topic's id.
        topic_id = self._topic_id() if cluster.controller_id in cluster.brokers else None
        by_id = stream_name(_BY_TOPIC_ID, cluster.cluster_id, topic_id)
        found = {}
        for number, record in firsts.items():
            known, offset = committed[number].metadata or "", committed[number].offset
            # Read from before its committed offset, or from 0, it may be another topic. If it is the same
            # one, its id or its first record gives the same name again.
            still_holds = record.offset() >= max(offset, 1) and (
                known.startswith(_BY_FIRST_RECORD) or (known.startswith(_BY_TOPIC_ID) and not topic_id)
            )
            witness = record.offset(), record.timestamp(), zlib.crc32(record.value() or b"")
            by_record = stream_name(_BY_FIRST_RECORD, cluster.cluster_id, *witness)
            found[number] = known if still_holds else by_id if topic_id else by_record
        return found

    def _topic_id(self) -> str | None:
        """None from brokers older than Kafka 2.8."""
        topics = driver("confluent_kafka", "kafka").TopicCollection([self._topic])
        admin = driver("confluent_kafka.admin", "kafka").AdminClient(dict(self._settings))
        found = admin.describe_topics(topics, request_timeout=TIMEOUT)[self._topic].result().topic_id
        return str(found) if found.get_most_significant_bits() or found.get_least_significant_bits() else None
