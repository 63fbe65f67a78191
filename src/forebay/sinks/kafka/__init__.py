"""The Kafka sink."""

from forebay.sinks.kafka.sink import Kafka

__all__ = ["Kafka"]
