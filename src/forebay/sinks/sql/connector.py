"""How a sink reaches its database. There is a connector, and a backend, for each driver and each ORM."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from forebay.errors import Unavailable
from forebay.sinks.connections import Connections
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.session import Session

R = TypeVar("R")


class Connector(ABC):
    """Opens backends, and does what its driver needs around each use of one. It holds no connection.

    Attributes:
        name: The database, as sinks' names show it. It holds no secret.
        path: The database's file, if forebay opens one.
        has_ledger: The ledger's statements can be spelt for this kind of database.
        is_async: The driver waits on an event loop, so `run` must be called through `call_async`.
        connects_at_open: A sink's `open` connects. An application's ORM is left alone until the first write.
    """

    name: str
    path: str | None = None
    has_ledger = True
    is_async = False
    connects_at_open = True

    @abstractmethod
    def connect(self) -> Backend: ...

    @abstractmethod
    def identity(self) -> object:
        """Equal for two connectors of one class only if either would reach the same tables."""

    def run(self, sessions: Connections[Session], work: Callable[[Session], R], *, wait: bool = True) -> R:
        """Do `work` on one of `sessions`. Unless `wait`, a locked database fails it at once."""
        try:
            with sessions.borrow() as session, self.using(session.backend):
                return work(session)
        except Unavailable:
            sessions.close()  # what ended this connection has likely ended the idle ones too
            raise

    def using(self, backend: Any) -> AbstractContextManager[None]:
        """Surrounds each use of a backend that `connect` gave."""
        return nullcontext()

    def close(self, sessions: Connections[Session]) -> None:
        sessions.close()

    async def call_async(self, function: Callable[[], R]) -> R:
        """Call `function` in such a way that the driver can wait on the running event loop."""
        return function()
