"""Sinks that are not tied to one table, and whose `name=` is the ledger's target.

The name, and nothing that the sink writes, says which items are written. So changing a sink's tables or its
function doubles nothing, and making a table clears no records.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.writer import BatchWriter, Scope

_LONGEST_NAME = 200  # in bytes; MySQL's ledger holds 256


class NamedSink(SQLSink):
    """A sink whose records are kept under `name`, in the connection's default schema.

    Args:
        make_writer: Takes the name and a backend.

    Raises:
        ValueError: `name` is not a short line of text.
    """

    def __init__(
        self,
        name: str,
        connector: Connector,
        make_writer: Callable[[str, Any], NamedWriter],
        *,
        ledger: bool = True,
    ) -> None:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME):
            raise ValueError(
                f"name is {name!r}; give text of at most {_LONGEST_NAME} bytes that will never change, since "
                "the ledger's records are kept under it"
            )
        super().__init__(f"{connector.name}/{name}", connector, partial(make_writer, name), ledger=ledger)


class NamedWriter(BatchWriter):
    def __init__(self, name: str, backend: Backend) -> None:
        self.backend = backend
        self._name = name

    def scope(self) -> Scope:
        return Scope(self.backend.schema, self._name, is_table=False)
