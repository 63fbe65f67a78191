"""Consuming from a broker into a batcher, acknowledging only what is settled. See docs/scaling.md."""

from forebay.sources._consume import aconsume, consume
from forebay.sources._letters import BrokerLetters
from forebay.sources._source import Source
from forebay.sources._urls import from_url
from forebay.sources.kafka import KafkaSource
from forebay.sources.nats import NATSSource
from forebay.sources.redis_stream import RedisSource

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
