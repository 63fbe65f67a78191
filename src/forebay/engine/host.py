"""All that an engine knows of the process it runs in. `forebay.process` supplies the real thing."""

from __future__ import annotations

from typing import Any, Literal, Protocol

from forebay.waiting import InterruptSafeLock


class Host(Protocol):
    """Each engine has one. It drives the engine through `forebay.process.registry.Managed`."""

    def forks_run_hooks(self) -> bool:
        """Whether a forked child always calls `Engine.after_fork`."""

    def threads_allowed(self) -> Literal["all", "workers", "none"]:
        """Which threads an engine may start now. Workers wake only when called; the spool's, on a timer."""

    def created(self, engine: Any) -> None: ...

    def starting(self, engine: Any) -> None:
        """It is about to accept its first item."""

    def started(self, engine: Any) -> None: ...

    def finished(self, engine: Any) -> None:
        """It holds no more items. This is called under its lock, on any thread."""

    def close_returned(self, engine: Any) -> None: ...

    def close_interrupted(self, engine: Any, lock: InterruptSafeLock, deadline: float) -> None:
        """A signal handler called `close` while its own thread held `lock`, so `close` could not wait."""
