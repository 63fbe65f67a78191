"""The columns of a SQLAlchemy `Table` or mapped class."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import MANYTOONE, Mapper

from forebay.sinks.orm.columns import ModelColumns, fields_of_row
from forebay.sinks.orm.values import SINGLE, Declared
from forebay.sinks.sql.table import Column, Kind, Row, shown, unfit

_MYSQL = ("mysql", "mariadb")
_KINDS: dict[type, Kind] = {
    int: "integer",
    float: "float",
    Decimal: "decimal",
    bool: "boolean",
    str: "text",
    bytes: "bytes",
    date: "date",
    time: "time",
    datetime: "timestamp",
    timedelta: "interval",
    UUID: "uuid",
}


class Columns(ModelColumns):
    """Rows use a mapped class's attribute names, or a table's column keys.

    Attributes:
        zoned: The columns that hold an instant: PostgreSQL's timestamptz and MySQL's TIMESTAMP.
    """

    def __init__(self, table: Any, dialect: Any) -> None:
        self._mapper = _mapper_of(table)
        self._dialect = dialect
        self.table: sa.Table = table if self._mapper is None else self._mapper.local_table
        self.label = f"table {shown(self.table.name)}"
        attributes = {} if self._mapper is None else self._mapper.columns
        self._name_of: dict[Any, str] = {column: column.key for column in self.table.columns}
        self._name_of |= {column: name for name, column in attributes.items() if column in self._name_of}
        self.by_name = {name: column for column, name in self._name_of.items() if not _is_generated(column)}
        self.names = {column.name: name for name, column in self.by_name.items()}
        self.names |= {name: name for name in self.by_name}
        self.unique_keys = list(dict.fromkeys(self._declared_unique()))
        self.filled_if_none = {name for name, column in self.by_name.items() if column.primary_key}
        self.defaults = {}
        self.zoned = [name for name in self.by_name if self.declared(name).kind == "timestamptz"]

    def given(self, item: Any) -> Mapping[str, Any]:
        if type(item) is not dict and (state := sa.inspect(item, raiseerr=False)) is not None:
            mapper, given = state.mapper, self._values_of(state)
        elif (mapper := self._mapper) is None:
            return fields_of_row(item)
        else:
            given = dict(fields_of_row(item))
        for key in [key for key in given if key not in self.names and key in mapper.relationships]:
            given |= self._foreign_key(mapper.relationships[key], given.pop(key))
        if (name := self._name_of.get(mapper.polymorphic_on)) and name not in map(self.names.get, given):
            given[name] = mapper.polymorphic_identity
        return given

    def declared(self, name: str) -> Declared:
        return _declared(self.by_name[name].type, self._dialect)

    def _values_of(self, state: Any) -> Row:
        kind = state.class_.__name__
        if state.mapper.persist_selectable is not self.table:
            raise TypeError(f"a {kind} is not a row of {self.label}")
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


def _declared(given: Any, dialect: Any) -> Declared:
    kind = given._variant_mapping.get(dialect.name, given)  # `dialect_impl` would lose the type's class
    if isinstance(kind, sa.Enum):
        return Declared(None, finish=partial(_member, kind))
    if isinstance(kind, sa.ARRAY):
        return Declared("array", element=_declared(kind.item_type, dialect))
    if isinstance(kind, sa.JSON):
        return Declared(None if getattr(dialect, "_json_serializer", None) else "json")
    if getattr(kind, "__visit_name__", "").endswith("RANGE") and "MULTI" not in kind.__visit_name__:
        return Declared("other")  # the server would read the tuple (1, 5) as the text that leaves out 1
    meaning = None
    if isinstance(kind, sa.Interval) or not isinstance(kind, sa.TypeDecorator):  # which converts by itself
        with suppress(NotImplementedError):
            meaning = _KINDS.get(kind.python_type)
    if meaning == "integer":
        bits = 64 if isinstance(kind, sa.BigInteger) else 16 if isinstance(kind, sa.SmallInteger) else 32
        return Declared(meaning, bits)
    if meaning == "float" and isinstance(kind, sa.Float) and not isinstance(kind, sa.Double):
        # PostgreSQL's REAL has single precision, and so has MySQL's FLOAT, unless it asks for more bits.
        is_single = isinstance(kind, sa.REAL) != (dialect.name in _MYSQL)
        return Declared(meaning, kind.precision or (SINGLE if is_single else None))
    if meaning == "decimal":
        return Declared(meaning, getattr(kind, "precision", None), getattr(kind, "scale", None))
    if meaning == "text":
        # SET is a list of members. The length of a TEXT only chooses among MySQL's types.
        is_set, is_limited = hasattr(kind, "retrieve_as_bitwise"), not isinstance(kind, sa.Text)
        return Declared(None if is_set else meaning, getattr(kind, "length", None) if is_limited else None)
    if dialect.name in _MYSQL:
        has_zone = isinstance(kind, sa.TIMESTAMP)
    else:
        has_zone = getattr(kind, "timezone", False) and dialect.name != "sqlite"
    if has_zone and meaning in ("time", "timestamp"):
        return Declared("timetz" if meaning == "time" else "timestamptz")
    return Declared(meaning)


def _member(kind: Any, value: Any, column: Column) -> Any:
    """SQLAlchemy would store unknown text, and then fail to read the row."""
    if (members := kind.enum_class) is not None:
        is_name = type(value) is str and value in members.__members__ and kind.values_callable is None
        with suppress(ValueError):
            return members[value] if is_name else members(value)
    elif (text := value.value if isinstance(value, Enum) else value) in kind.enums:
        return text
    raise unfit("a value that is not one of its members", column, "check its spelling and case")
