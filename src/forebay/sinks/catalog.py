"""The table of built-in sinks. `forebay.sinks` and `from_url` both read it.

To add a sink, write its module and give it a row here. Type checkers cannot follow the table, so also add
its import to `forebay/sinks/__init__.py`; a test fails if the two disagree.
"""

from __future__ import annotations

import inspect
from collections.abc import Set
from importlib import import_module
from typing import Any, NamedTuple, get_args, get_type_hints


class SinkKind(NamedTuple):
    """One built-in sink, described without importing it or its driver."""

    name: str
    """The name of its class."""
    module: str
    """Its module within `forebay.sinks`."""
    schemes: tuple[str, ...] = ()
    """The URL schemes that choose it. With none, it can only be made in code."""
    table: str | None = None
    """What `from_url`'s `table` names for it, or None if the URL says everything."""
    takes_path: bool = False
    """Its constructor takes the local path that the URL spells, and not the URL."""
    creates: bool = False
    """The commands and the logging handler give it `create=True` by default."""

    def load(self) -> Any:
        """Import its module, and give its class."""
        return getattr(import_module(f"forebay.sinks.{self.module}"), self.name)

    def options(self) -> Set[str]:
        """The names of its constructor's parameters, and of the keys of its `**options: Unpack[...]`."""
        sink_class, names = self.load(), set[str]()
        for name, parameter in inspect.signature(sink_class).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                [listed] = get_args(get_type_hints(sink_class.__init__)[name])
                names.update(listed.__annotations__)
            else:
                names.add(name)
        return names


SINKS = (
    SinkKind("SQLite", "sql.sqlite", ("sqlite",), "table", takes_path=True, creates=True),
    SinkKind("Postgres", "sql.postgres", ("postgresql", "postgres"), "table"),
    SinkKind("MySQL", "sql.mysql", ("mysql", "mariadb"), "table"),
    SinkKind("Transaction", "sql.function"),
    SinkKind("SQLAlchemy", "sql.sqlalchemy"),
    SinkKind("Tables", "sql.tables"),
    SinkKind("ClickHouse", "clickhouse", ("clickhouse", "clickhouses", "clickhousedb"), "table"),
    SinkKind("HTTP", "http", ("http", "https")),
    SinkKind("Elasticsearch", "elasticsearch", ("elasticsearch", "opensearch"), "index"),
    SinkKind("RedisStream", "redis_stream", ("redis", "rediss"), "stream"),
    SinkKind("NATS", "nats", ("nats", "tls"), "subject"),
    SinkKind("Kafka", "kafka", ("kafka",), "topic"),
    SinkKind("JSONLines", "jsonlines", ("jsonl", "file"), takes_path=True),
    SinkKind("Files", "files", ("files", "s3", "gs", "gcs", "abfs", "az")),
)

BY_NAME = {kind.name: kind for kind in SINKS}
BY_SCHEME = {scheme: kind for kind in SINKS for scheme in kind.schemes}
