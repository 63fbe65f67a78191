"""The sink for a SQLAlchemy engine."""

from forebay.sinks.sql.sqlalchemy.sink import SQLAlchemy

__all__ = ["SQLAlchemy"]
