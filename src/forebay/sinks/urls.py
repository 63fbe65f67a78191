"""Choosing a sink by URL."""

from __future__ import annotations

import inspect
from typing import Any
from urllib.parse import unquote

from forebay import sinks
from forebay.model.batch import Sink

_SCHEMES = {
    "sqlite": "SQLite",
    "postgresql": "Postgres",
    "postgres": "Postgres",
    "mysql": "MySQL",
    "mariadb": "MySQL",
    "clickhouse": "ClickHouse",
    "clickhouses": "ClickHouse",
    "clickhousedb": "ClickHouse",
    "http": "HTTP",
    "https": "HTTP",
    "redis": "RedisStream",
    "rediss": "RedisStream",
    "nats": "NATS",
    "tls": "NATS",
    "kafka": "Kafka",
    "jsonl": "JSONLines",
    "file": "JSONLines",
}
_WHAT_TABLE_NAMES = {
    "RedisStream": "stream",
    "NATS": "subject",
    "Kafka": "topic",
    "HTTP": "",
    "JSONLines": "",
}


def from_url(url: str, table: str | None = None, **options: Any) -> Sink[Any]:
    """The sink for a URL as SQLAlchemy spells it, not yet connected. A `+driver` in it is ignored.

    For `sqlite` and `jsonl`, three slashes begin a relative path and four an absolute one. A `file` URL
    is absolute with three, as everywhere else.

    Args:
        table: The table, stream, subject or topic.
        options: For the sink's constructor, such as `create`, `key` and `on_conflict`.

    Raises:
        ValueError: The URL is unknown or malformed, or an argument does not apply to its sink.
        ImportError: The sink's driver is not installed.
    """
    spelt, separator, rest = url.partition("://") if isinstance(url, str) else ("", "", "")
    scheme = spelt.lower().partition("+")[0]
    if not separator or scheme not in _SCHEMES:
        # The URL is not repeated, since it may hold a password.
        raise ValueError(f"the URL is of no known kind; begin it with one of {'://, '.join(_SCHEMES)}://")
    name = _SCHEMES[scheme]
    what = _WHAT_TABLE_NAMES.get(name, "table")
    if what and not table:
        raise ValueError(f"a {scheme}:// URL needs the name of a {what}; pass table=")
    if table and not what:
        raise ValueError(f"a {scheme}:// URL has no table; leave it out")

    kind = getattr(sinks, name)
    for option in options.keys() - inspect.signature(kind).parameters.keys():
        raise ValueError(f"{option} does not apply to a {scheme}:// URL; leave it out")
    place = _path(scheme, rest) if name in ("SQLite", "JSONLines") else url
    sink: Sink[Any] = kind(place, table, **options) if what else kind(place, **options)
    return sink


def _path(scheme: str, rest: str) -> str:
    host, _, path = rest.partition("/")
    if host or not path:
        raise ValueError(f"a {scheme}:// URL names a file, after three slashes; write {scheme}:///PATH")
    if "?" in path:
        raise ValueError(f"a {scheme}:// URL takes no parameters; remove them, or write a ? in a name as %3F")
    return unquote(f"/{path}" if scheme == "file" else path)
