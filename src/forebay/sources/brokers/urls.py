"""Choosing a source by URL."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import unquote

from forebay.model.url import URL
from forebay.sources.brokers.kafka import KafkaSource
from forebay.sources.brokers.nats import NATSSource
from forebay.sources.brokers.redis_stream import RedisSource
from forebay.sources.brokers.source import Source

_KINDS: dict[str, tuple[Any, str]] = {
    "nats": (NATSSource, "nats://host:4222/SUBJECT"),
    "tls": (NATSSource, "tls://host:4222/SUBJECT"),
    "redis": (RedisSource, "redis://host:6379/0/STREAM"),
    "rediss": (RedisSource, "rediss://host:6379/0/STREAM"),
    "kafka": (KafkaSource, "kafka://host:9092/TOPIC"),
}


class Address(NamedTuple):
    scheme: str
    server: str
    """The URL that is left for the driver."""
    name: str
    """Of the subject, stream or topic."""
    lease: str | None


def from_url(url: str, group: str, **options: Any) -> Source:
    """The source for a broker's URL, not yet connected. Its query may give `lease`, in seconds.

    The forms are `nats://host:4222/SUBJECT`, `redis://host:6379/0/STREAM` and `kafka://host:9092/TOPIC`.

    Args:
        options: For the source's constructor.

    Raises:
        ValueError: The URL is unknown or malformed.
        ImportError: The broker's driver is not installed.
    """
    address = parse(url)
    if address.lease is not None:
        try:
            options.setdefault("lease", float(address.lease))
        except ValueError:
            raise ValueError("the URL's lease must be a number of seconds, as in ?lease=30") from None
    source: Source = _KINDS[address.scheme][0](address.server, address.name, group, **options)
    return source


def is_broker(url: str) -> bool:
    return isinstance(url, str) and url.partition("://")[0].lower() in _KINDS


def parse(url: str) -> Address:
    # The URL is never repeated, since it may hold a password.
    if not is_broker(url):
        raise ValueError(f"the URL is not a broker's; begin it with one of {'://, '.join(_KINDS)}://")
    parts = URL(url)
    name, database = parts.path.removeprefix("/"), ""
    if parts.scheme.startswith("redis") and name.partition("/")[0].isdecimal():
        database, _, name = name.partition("/")
    if not name:
        raise ValueError(f"the URL must end in a name; write {_KINDS[parts.scheme][1]}")
    pairs = parts.parameters
    query = "&".join(pair for pair in pairs if not pair.startswith("lease="))
    lease = next((pair.removeprefix("lease=") for pair in pairs if pair.startswith("lease=")), None)
    server = f"{parts.scheme}://{parts.netloc}{database and '/'}{database}{query and '?'}{query}"
    return Address(parts.scheme, server, unquote(name), lease)
