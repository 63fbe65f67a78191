"""Posting batches to an HTTP endpoint, on urllib3."""

from forebay.sinks.http.sink import HTTP

__all__ = ["HTTP"]
