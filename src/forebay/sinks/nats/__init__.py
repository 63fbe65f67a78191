"""The NATS JetStream sink."""

from forebay.sinks.nats.sink import NATS

__all__ = ["NATS"]
