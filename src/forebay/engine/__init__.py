"""One batcher in one process. docs/internals/architecture.md describes the parts, and who may change what."""
