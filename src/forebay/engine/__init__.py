"""The one engine behind `Batcher` and `AsyncBatcher`. See docs/architecture.md."""
