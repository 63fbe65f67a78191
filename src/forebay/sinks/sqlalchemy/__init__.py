"""The sink for a SQLAlchemy engine."""

from forebay.sinks.sqlalchemy.sink import SQLAlchemy

__all__ = ["SQLAlchemy"]
