"""Help for testing code that uses forebay, and sinks written for it."""

from forebay.testing.conformance import check_sink

__all__ = ["check_sink"]
