"""Metrics, logging and ASGI. Each module is imported by name, and loads only its own library."""
