"""Writing each batch as one object, to a local folder or any fsspec store."""

from forebay.sinks.files.sink import Files

__all__ = ["Files"]
