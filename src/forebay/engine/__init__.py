"""One batcher in one process. docs/architecture.md describes the parts, and who may change what."""
