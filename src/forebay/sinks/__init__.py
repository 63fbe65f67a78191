"""The built-in sinks. Each is loaded, with its driver, only when it is used."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from forebay.sinks.clickhouse import ClickHouse
    from forebay.sinks.http import HTTP
    from forebay.sinks.jsonlines import JSONLines
    from forebay.sinks.kafka import Kafka
    from forebay.sinks.mysql import MySQL
    from forebay.sinks.nats import NATS
    from forebay.sinks.postgres import Postgres
    from forebay.sinks.redis_stream import RedisStream
    from forebay.sinks.sqlite import SQLite
    from forebay.sinks.urls import from_url

__all__ = [
    "HTTP",
    "NATS",
    "ClickHouse",
    "JSONLines",
    "Kafka",
    "MySQL",
    "Postgres",
    "RedisStream",
    "SQLite",
    "from_url",
]

_MODULES = {name: name.lower() for name in __all__} | {"RedisStream": "redis_stream", "from_url": "urls"}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # or a misspelt name would pass a type check

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
