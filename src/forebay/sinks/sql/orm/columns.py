"""A model's columns: reading them from an item as it is put, and converting their values for the write."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from forebay.errors import Refusal
from forebay.rows import as_mapping, deep_copy, native, shown, snapshot
from forebay.sinks.sql.orm.values import as_stored
from forebay.sinks.sql.table import Row, keys_of
from forebay.values import ColumnType, fit


class ModelColumns(ABC):
    """What is known of one model without a connection. A subclass reads it from its ORM.

    Attributes:
        label: What messages call the model.
        by_name: The ORM's object for each column that can be written, by its name in a row.
        in_database: The database's name for each of those columns.
        names: Each spelling of a column that an item may use, and its name in a row.
        unique_keys: The names of the columns of each unique index.
        filled_if_none: The columns for which None means that the item gives no value.
        defaults: Functions that give the values which `read` fills in when an item has none.
    """

    label: str
    by_name: dict[str, Any]
    in_database: dict[str, str]
    names: dict[str, str]
    primary_key: tuple[str, ...]
    unique_keys: list[tuple[str, ...]]
    filled_if_none: Collection[str]
    defaults: dict[str, Callable[[], Any]]

    @abstractmethod
    def given(self, item: Any) -> Mapping[str, Any]:
        """An item's keys and values, with each related object replaced by its key. It runs no query."""

    @abstractmethod
    def declared(self, name: str) -> ColumnType: ...

    def read(self, item: Any, flag: str | None) -> Row:
        """An item as a new dict, which needs no ORM to be stored or shown.

        Args:
            flag: The name that `delete=` gives. An instance may have it as a plain attribute.

        Raises:
            TypeError: It is not an instance of the model, a mapping or a record.
            ValueError: It refers to something that has not been saved.
        """
        row: Row = deep_copy(self._row(item))
        if flag and flag not in row and not isinstance(item, Mapping):
            value = getattr(item, flag, None)
            row[flag] = None if callable(value) else value  # Django's models have a method named delete
        return row

    def converted(self, items: Sequence[Any], vendor: str) -> list[Row]:
        """The items as rows of values that their columns will hold unaltered. Raises `Refusal`."""
        rows = [as_mapping(self._row(item)) for item in items]
        names = keys_of(rows) if rows else []
        if unknown := [shown(str(name)) for name in names if name not in self.by_name]:
            raise Refusal(
                f"{self.label} has no column {', '.join(unknown[:20])} that can be written; "
                "add it, or leave that key out of the item",
                code="column",
            )
        for name in names:
            giving = [row for row in rows if name in row]
            values = self.fitted([row[name] for row in giving], name, vendor)
            for row, value in zip(giving, values, strict=True):
                row[name] = value
        return rows

    def fitted(self, values: list[Any], name: str, vendor: str) -> list[Any]:
        """The values as the column `name` will hold them, so that they compare as the database's do."""
        return fit(values, as_stored(self.declared(name), vendor), name)

    @cached_property
    def _by_lower_case(self) -> dict[str, str]:
        lowered = Counter(spelling.lower() for spelling in self.names)
        return {each.lower(): name for each, name in self.names.items() if lowered[each.lower()] == 1}

    def _row(self, item: Any) -> Row:
        row: Row = {}
        for key, value in self.given(item).items():
            name = self.names.get(key) or self._by_lower_case.get(str(key).lower(), key)
            if name in row:
                raise ValueError(f"two keys of the item name the column {shown(name)}; leave one out")
            if name not in self.filled_if_none or native(value) is not None:
                row[name] = value
        return row | {name: default() for name, default in self.defaults.items() if name not in row}


def fields_of_row(item: Any) -> Mapping[str, Any]:
    """The fields of an item that is not one of the ORM's instances. Raises `TypeError` if it has none."""
    return item if isinstance(item, Mapping) else as_mapping(snapshot(item))
