"""The SQLite sink."""

from forebay.sinks.sql.sqlite.sink import SQLite

__all__ = ["SQLite"]
