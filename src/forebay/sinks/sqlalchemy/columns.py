"""A table's columns: reading them from an item as it is put, and converting their values for the write."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time
from enum import Enum
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import MANYTOONE, Mapper

from forebay.errors import Refusal
from forebay.rows import as_mapping, deep_copy, snapshot
from forebay.sinks.orm.values import Converter, convert, converter_for
from forebay.sinks.sql.table import Row, shown


class Columns:
    """What is known of a `Table` or mapped class without a connection.

    Rows use a mapped class's attribute names, or a table's column keys.

    Attributes:
        by_name: The columns that can be written.
        names: Each spelling of a column that an item may use, and its name in a row.
        defaults: Functions that give the values which `read` fills in when an item has none.
    """

    def __init__(self, table: Any) -> None:
        self._mapper = _mapper_of(table)
        self.table: sa.Table = table if self._mapper is None else self._mapper.local_table
        attributes = {} if self._mapper is None else self._mapper.columns
        self._name_of: dict[Any, str] = {column: column.key for column in self.table.columns}
        self._name_of |= {column: name for name, column in attributes.items() if column in self._name_of}
        self.by_name: dict[str, sa.Column[Any]] = {
            name: column for column, name in self._name_of.items() if not _is_generated(column)
        }
        self.names = {column.name: name for name, column in self.by_name.items()}
        self.names |= {name: name for name in self.by_name}
        self.unique_keys = list(dict.fromkeys(self._declared_unique()))
        self.defaults: dict[str, Callable[[], Any]] = {}
        self._converters: dict[str, dict[str, Converter | None]] = {}

    def read(self, item: Any) -> Row:
        """An item as a new dict, which needs no SQLAlchemy to be stored or shown.

        Raises:
            TypeError: It is not an instance of the mapped class, a mapping or a record.
            ValueError: It refers to an object that has not been flushed, or holds a collection of objects.
        """
        mapper = self._mapper
        given: Mapping[str, Any]
        if type(item) is not dict and (state := sa.inspect(item, raiseerr=False)) is not None:
            mapper, given = state.mapper, self._values_of(state)
        else:
            given = item if isinstance(item, Mapping) else as_mapping(snapshot(item))
        row: Row = {}
        related: Row = {}
        for key, value in given.items():
            if key not in self.names and mapper is not None and key in mapper.relationships:
                related |= self._foreign_key(mapper.relationships[key], value)
            elif (name := self.names.get(key, key)) in row:
                raise ValueError(f"two keys of the item name the column {shown(name)}; leave one out")
            elif value is not None or name not in self.by_name or not self.by_name[name].primary_key:
                row[name] = value
        if mapper is not None and mapper.polymorphic_on in self._name_of:
            row.setdefault(self._name_of[mapper.polymorphic_on], mapper.polymorphic_identity)
        row |= related
        row |= {name: default() for name, default in self.defaults.items() if name not in row}
        copied: Row = deep_copy(row)
        return copied

    def converted(self, item: Any, vendor: str) -> Row:
        """An item's values as their columns will hold them, so that they compare as the database's do."""
        if vendor not in self._converters:
            self._converters[vendor] = {name: _converter(c, vendor) for name, c in self.by_name.items()}
        converters = self._converters[vendor]
        row: Row = {}
        for name, value in as_mapping(self.read(item)).items():
            if name not in converters:
                raise Refusal(
                    f"table {shown(self.table.name)} has no column {shown(str(name))} that can be written; "
                    "add it, or leave that key out of the item",
                    code="column",
                )
            converter = converters[name]
            row[name] = value if value is None or converter is None else convert(converter, value, name)
        return row

    def _values_of(self, state: Any) -> Row:
        kind = state.class_.__name__
        if state.mapper.persist_selectable is not self.table:
            raise TypeError(f"a {kind} is not a row of table {shown(self.table.name)}")
        if state.expired_attributes:
            raise ValueError(f"this {kind} has expired, as after a commit; refresh it, or put a dict")
        values = {name: value for name, value in state.dict.items() if name in state.mapper.relationships}
        for attribute, column in state.mapper.columns.items():
            if attribute in state.dict and (name := self._name_of.get(column)) in self.by_name:
                value = state.dict[attribute]
                # As in a flush, an attribute that is None leaves its column to the default.
                has_default = column.default is not None or column.server_default is not None
                if value is not None or not has_default or column.type.should_evaluate_none:
                    values[name] = value
        return values

    def _foreign_key(self, relationship: Any, related: Any) -> Row:
        if relationship.direction is not MANYTOONE:
            if related:
                raise ValueError(f"{shown(relationship.key)} holds rows of another table; put those apart")
            return {}
        if related is None:
            return {}
        state = sa.inspect(related)
        # A commit expires an object's attributes, but not its identity.
        known = dict(zip(state.mapper.primary_key, state.identity or (), strict=False))
        key = {}
        for local, remote in relationship.local_remote_pairs:
            attribute = state.mapper.get_property_by_column(remote).key
            key[self._name_of[local]] = known[remote] if remote in known else getattr(related, attribute)
        if None in key.values():
            raise ValueError(f"{shown(relationship.key)} refers to an object with no key yet; flush it first")
        return key

    def _declared_unique(self) -> list[tuple[str, ...]]:
        kinds = sa.PrimaryKeyConstraint | sa.UniqueConstraint
        groups: list[Any] = [each.columns for each in self.table.constraints if isinstance(each, kinds)]
        for index in self.table.indexes:
            conditions = [value for name, value in index.kwargs.items() if name.endswith("_where")]
            if index.unique and all(condition is None for condition in conditions):
                groups.append(index.expressions)
        keys = [tuple(self._name_of.get(column, "") for column in group) for group in groups]
        return [key for key in keys if key and set(key) <= self.by_name.keys()]


def python_default(column: sa.Column[Any]) -> Callable[[], Any] | None:
    """What gives the column's default, unless that takes the database or the statement's context."""
    default: Any = column.default
    if default is not None and default.is_scalar:
        return lambda: default.arg
    if default is not None and default.is_callable:
        # SQLAlchemy wraps a function that takes no context in one of its own, which ignores the context.
        home = getattr(default.arg, "__globals__", {}).get("__name__", "")
        return partial(default.arg, None) if home.startswith("sqlalchemy.") else None
    return None


def _mapper_of(table: Any) -> Any:
    if isinstance(table, sa.Table):
        return None
    mapper = sa.inspect(table, raiseerr=False)
    if not isinstance(mapper, Mapper):
        raise ValueError(f"table is a {type(table).__name__}; give a Table or a mapped class")
    if not isinstance(mapper.persist_selectable, sa.Table) or mapper.version_id_col is not None:
        raise ValueError(
            f"{mapper.class_.__name__} spans several tables or has a version counter, which only a Session "
            "can write; use a function as the sink"
        )
    return mapper


def _is_generated(column: sa.Column[Any]) -> bool:
    return column.computed is not None or (column.identity is not None and bool(column.identity.always))


def _converter(column: sa.Column[Any], vendor: str) -> Converter | None:
    kind: Any = column.type
    if isinstance(kind, sa.Enum):
        return partial(_member, kind)
    python_type = None
    if isinstance(kind, sa.Interval) or not isinstance(kind, sa.TypeDecorator):  # which converts by itself
        with suppress(NotImplementedError):
            python_type = kind.python_type
    strictly = converter_for(python_type, vendor)
    keeps_offset = getattr(kind, "timezone", False) and vendor not in ("sqlite", "mysql", "mariadb")
    if python_type is datetime and strictly is not None and not keeps_offset:
        return lambda value: _in_utc(strictly(value))
    return None if python_type is time and keeps_offset else strictly


def _in_utc(moment: datetime) -> datetime:
    """Into a column with no zone, a driver would drop the offset and keep the digits."""
    return moment if moment.utcoffset() is None else moment.astimezone(UTC).replace(tzinfo=None)


def _member(kind: Any, value: Any) -> Any:
    """SQLAlchemy would store unknown text, and then fail to read the row."""
    if (members := kind.enum_class) is not None:
        is_name = type(value) is str and value in members.__members__ and kind.values_callable is None
        return members[value] if is_name else members(value)
    value = value.value if isinstance(value, Enum) else value
    if value not in kind.enums:
        raise ValueError
    return value
