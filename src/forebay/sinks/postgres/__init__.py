"""The PostgreSQL sink."""

from forebay.sinks.postgres.sink import Postgres

__all__ = ["Postgres"]
