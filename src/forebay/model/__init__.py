"""Plain values: options, figures, batches, parcels and dead letters. Nothing here waits or does I/O."""

try:  # Every part of forebay imports this package, so the check of the system is here.
    import fcntl  # noqa: F401
except ImportError:
    raise ImportError(
        "forebay needs a POSIX system, such as Linux or macOS, with fcntl; on Windows, use WSL",
        name="fcntl",
    ) from None
