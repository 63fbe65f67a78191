"""Consuming from a broker into a batcher, acknowledging only what is settled. See docs/scaling.md."""

from forebay.sources.brokers.consume import aconsume, consume
from forebay.sources.brokers.dead_letters import BrokerLetters
from forebay.sources.brokers.kafka import KafkaSource
from forebay.sources.brokers.nats import NATSSource
from forebay.sources.brokers.redis_stream import RedisSource
from forebay.sources.brokers.source import Source
from forebay.sources.brokers.urls import from_url

__all__ = [
    "BrokerLetters",
    "KafkaSource",
    "NATSSource",
    "RedisSource",
    "Source",
    "aconsume",
    "consume",
    "from_url",
]
