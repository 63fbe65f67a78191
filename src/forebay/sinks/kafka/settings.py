"""The librdkafka settings of a Kafka sink or source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from forebay.model.url import URL


def settings_in(servers: str | Sequence[str], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The librdkafka settings that a list of servers or a URL stands for, with `config` on top."""
    parts = as_url(servers)
    if parts.scheme != "kafka" or not parts.hosts or parts.path.strip("/"):
        raise ValueError("servers must be host:port or kafka://host:port, with the topic given apart")
    settings = {"bootstrap.servers": parts.hosts}
    if parts.user:
        settings["sasl.mechanisms"] = "PLAIN"
        settings["sasl.username"] = unquote(parts.user)
        settings["sasl.password"] = unquote(parts.password or "")
    settings |= parts.options() | dict(config or {})
    # Without a protocol, the library would ignore these settings and connect in plain text.
    if any(name.startswith("sasl.") for name in settings):
        settings.setdefault("security.protocol", "SASL_SSL")
    if any(name.startswith(("ssl.", "enable.ssl.")) for name in settings):
        settings.setdefault("security.protocol", "SSL")
    return settings


def as_url(servers: str | Sequence[str]) -> URL:
    text = servers if isinstance(servers, str) else ",".join(servers)
    return URL(text if "://" in text else f"kafka://{text.replace(' ', '')}")
