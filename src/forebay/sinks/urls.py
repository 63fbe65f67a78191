"""Choosing a sink by URL."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

from forebay.model.batch import Sink
from forebay.model.spelling import spell
from forebay.model.url import URL
from forebay.sinks.catalog import BY_SCHEME, SinkKind


def from_url(url: str, table: str | None = None, **options: Any) -> Sink[Any]:
    """The sink for a URL as SQLAlchemy spells it, not yet connected. A `+driver` in it is ignored.

    For `sqlite`, `jsonl` and `files`, three slashes begin a relative path and four an absolute one. A `file`
    URL is absolute with three, as everywhere else.

    Args:
        table: The table, index, stream, subject or topic.
        options: For the sink's constructor, such as `create`, `key` and `on_conflict`.

    Raises:
        ValueError: The URL is unknown or malformed, or an argument does not apply to its sink.
        ImportError: The sink's driver is not installed.
    """
    kind, scheme = kind_of(url), URL(url, strict=False).base_scheme
    if kind.table and not table:
        article = "an" if kind.table[0] in "aeiou" else "a"
        raise ValueError(
            f"a {scheme}:// URL needs the name of {article} {kind.table}; pass {spell('table=')}"
        )
    if table and not kind.table:
        raise ValueError(f"a {scheme}:// URL has no table; leave it out")
    if unknown := options.keys() - kind.options():
        raise ValueError(f"{spell(min(unknown))} does not apply to a {scheme}:// URL; leave it out")
    sink_class = kind.load()
    place = local_path(scheme, url) if kind.takes_path else url
    sink: Sink[Any] = sink_class(place, table, **options) if kind.table else sink_class(place, **options)
    return sink


def kind_of(url: str) -> SinkKind:
    if kind := BY_SCHEME.get(URL(url, strict=False).base_scheme):
        return kind
    # The URL is not repeated, since it may hold a password.
    raise ValueError(f"the URL is of no known kind; begin it with one of {'://, '.join(BY_SCHEME)}://")


def local_path(scheme: str, url: str) -> str:
    """The path in a URL such as `sqlite:///app.db`."""
    host, _, path = url.partition("://")[2].partition("/")
    if host or not path:
        raise ValueError(f"a {scheme}:// URL names a path, after three slashes; write {scheme}:///PATH")
    if "?" in path:
        raise ValueError(f"a {scheme}:// URL takes no parameters; remove them, or write a ? in a name as %3F")
    return unquote(f"/{path}" if scheme == "file" else path)
