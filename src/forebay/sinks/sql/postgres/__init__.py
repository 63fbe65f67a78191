"""The PostgreSQL sink."""

from forebay.sinks.sql.postgres.sink import Postgres

__all__ = ["Postgres"]
