"""Help for testing code that uses forebay, and sinks written for it."""

from forebay.testing.batchers import InlineBatchers
from forebay.testing.conformance import check_sink
from forebay.testing.manual import ManualBatcher
from forebay.testing.recording import RecordingSink

__all__ = ["InlineBatchers", "ManualBatcher", "RecordingSink", "check_sink"]
