"""A backend on a driver's connection that forebay itself has opened."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from forebay.errors import SinkError, Unavailable
from forebay.sinks.sql.backend import Backend


class DriverBackend(Backend):
    """Begins and rolls back with statements of its own."""

    @abstractmethod
    def begin(self, *, wait: bool = True) -> None:
        """Start a transaction in which each statement sees all that was committed before it."""

    @abstractmethod
    def rollback(self) -> None: ...

    @contextmanager
    def transaction(self, *, wait: bool = True) -> Iterator[None]:
        try:
            with self.translating():
                self.begin(wait=wait)
                yield
        except Unavailable:
            raise  # the connection may not answer, so the pool closes it instead
        except Exception as error:
            try:
                self.rollback()
            except Exception:
                self.usable = False
                if not isinstance(error, SinkError):
                    raise Unavailable("the connection to the database failed") from None
            raise
