"""The SQLite sink."""

from forebay.sinks.sqlite.sink import SQLite

__all__ = ["SQLite"]
