"""The user's own Django queries, exactly once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from django.db import connections

from forebay.model.traits import built_in
from forebay.sinks.sql.dialects import DIALECTS
from forebay.sinks.sql.django.backend import DjangoConnector
from forebay.sinks.sql.function.sink import FunctionSink, check_write, no_ledger


@built_in
class DjangoTransaction(FunctionSink):
    """Runs your function inside `atomic` with the ledger, so that it takes effect once for each item.

    Args:
        write: Called as `write(items)`, with the items that are not yet written.
        name: What the ledger's records are kept under. Keep it when `write` changes.
        using: The database's alias, or None for "default". Queries on any other are outside the transaction.

    Raises:
        ValueError: An argument is invalid.
    """

    def __init__(self, write: Callable[[list[Any]], object], *, name: str, using: str | None = None) -> None:
        check_write(write, "items")
        connector = DjangoConnector(using)
        if (vendor := connections[connector.alias()].vendor) not in DIALECTS:
            raise no_ledger(vendor)
        super().__init__(name, connector, partial(_call_with_items, write))


def _call_with_items(write: Callable[[list[Any]], object], connection: Any, items: list[Any]) -> object:
    return write(items)
