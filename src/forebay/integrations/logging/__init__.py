"""Batching of log records."""

from forebay.integrations.logging.handler import BatchingHandler

__all__ = ["BatchingHandler"]
