"""What a `Session` runs inside its transaction. A writer knows nothing of the ledger."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forebay.errors import SinkError


class Scope(NamedTuple):
    """The name under which each item is written once.

    Attributes:
        exists: False for a table that has yet to be made, which holds nothing that was written before.
        is_table: False for a sink's `name=`, which shares no records with a table of the same name.
    """

    schema: str | None
    name: str
    exists: bool = True
    is_table: bool = True


class BatchWriter(ABC):
    """Writes items through one backend, in a transaction that the session owns.

    For each attempt the session calls `prepare`, begins, calls `write`, commits, and calls `committed`.

    Attributes:
        needs_new_items: Items that were written before must be kept from it. Otherwise it may be given such
            items, in a transaction that is then rolled back.
    """

    needs_new_items = False

    @abstractmethod
    def scope(self) -> Scope: ...

    @abstractmethod
    def prepare(self, items: Sequence[Any], *, stale: bool) -> Any:
        """Do the work that needs no transaction, and give what `write` takes.

        Args:
            stale: The items are retried letters, which must not replace anything that may be newer.
        """

    @abstractmethod
    def write(self, prepared: Any, on_create: Callable[[], None]) -> None:
        """Raises `Outdated` if something that the writer remembers proves wrong.

        Args:
            on_create: To call just before making the table that `scope` names.
        """

    def committed(self) -> None:  # noqa: B027 - optional
        """The last `write` has been committed."""

    def refresh(self, error: SinkError | None = None) -> bool:
        """Read again what the writer remembers, or as much as could explain `error`. Say if it changed."""
        return False

    def has_another_way(self, error: SinkError) -> bool:
        """Whether to write the same items again after `error`, though nothing has changed."""
        return False
