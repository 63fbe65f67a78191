"""The built-in sinks. Each is imported, with its driver, only when it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from forebay.sinks.catalog import BY_NAME
from forebay.sinks.urls import from_url as from_url

if TYPE_CHECKING:
    from forebay.sinks.clickhouse import ClickHouse as ClickHouse
    from forebay.sinks.elasticsearch import Elasticsearch as Elasticsearch
    from forebay.sinks.files import Files as Files
    from forebay.sinks.http import HTTP as HTTP
    from forebay.sinks.jsonlines import JSONLines as JSONLines
    from forebay.sinks.kafka import Kafka as Kafka
    from forebay.sinks.nats import NATS as NATS
    from forebay.sinks.redis_stream import RedisStream as RedisStream
    from forebay.sinks.sql.function import Transaction as Transaction
    from forebay.sinks.sql.mysql import MySQL as MySQL
    from forebay.sinks.sql.postgres import Postgres as Postgres
    from forebay.sinks.sql.sqlalchemy import SQLAlchemy as SQLAlchemy
    from forebay.sinks.sql.sqlite import SQLite as SQLite
    from forebay.sinks.sql.tables import Tables as Tables
else:  # hidden from type checkers, which would let any misspelt name pass
    __all__ = [*BY_NAME, "from_url"]

    def __dir__() -> list[str]:
        return __all__

    def __getattr__(name: str) -> Any:
        if name not in BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return BY_NAME[name].load()
