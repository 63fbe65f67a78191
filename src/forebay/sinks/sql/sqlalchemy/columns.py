"""The columns of a SQLAlchemy `Table` or mapped class."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property, partial
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.orm import MANYTOONE, Mapper

from forebay.rows import shown
from forebay.sinks.sql.mysql.catalog import YEAR
from forebay.sinks.sql.orm.columns import ModelColumns, fields_of_row
from forebay.sinks.sql.orm.values import CUSTOM, UNSIGNED
from forebay.sinks.sql.table import Row
from forebay.values import ColumnType, Kind, Misfit, integers

_MYSQL = ("mysql", "mariadb")
_INTEGER_BITS = {"TINYINT": 8, "SMALLINT": 16, "MEDIUMINT": 24, "INT": 32, "INTEGER": 32, "BIGINT": 64}
_SINGLE_PRECISION = 24  # bits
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


class SQLAlchemyColumns(ModelColumns):
    """Rows use a mapped class's attribute names, or a table's column keys.

    Attributes:
        subclass: The discriminator that a new row gets, if several classes share the table.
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
        self.in_database = {name: column.name for name, column in self.by_name.items()}
        self.names = {column: name for name, column in self.in_database.items()}
        self.names |= {name: name for name in self.by_name}
        self.unique_keys = list(dict.fromkeys(self._declared_unique()))
        self.primary_key = tuple(name for name, column in self.by_name.items() if column.primary_key)
        self.filled_if_none = set(self.primary_key)
        self.defaults = {}
        self.subclass: Row = {}
        if self._mapper is not None and (name := self._name_of.get(self._mapper.polymorphic_on)):
            self.subclass[name] = self._mapper.polymorphic_identity

    @cached_property
    def zoned(self) -> list[str]:
        """The columns that hold an instant: PostgreSQL's timestamptz and MySQL's TIMESTAMP."""
        return [name for name in self.by_name if self.declared(name).kind == "timestamptz"]

    def given(self, item: Any) -> Mapping[str, Any]:
        if type(item) is not dict and (state := sa.inspect(item, raiseerr=False)) is not None:
            return self._values_of(state)
        given = fields_of_row(item)
        if self._mapper is not None:
            for key in [key for key in given if key not in self.names and key in self._mapper.relationships]:
                rest = {name: value for name, value in given.items() if name != key}
                foreign_key = self._foreign_key(self._mapper.relationships[key], given[key])
                given = foreign_key | rest if given[key] is None else rest | foreign_key
        return given

    def declared(self, name: str) -> ColumnType:
        """Only once connected. Until then a dialect may not know its server, and it keeps what it answers."""
        return _declared(self.by_name[name].type, self._dialect)

    def default_of(self, name: str) -> Callable[[], Any] | None:
        """What gives the column's default, unless that takes the database or the statement's context."""
        default = self.by_name[name].default
        if name in self.subclass:
            return lambda: self.subclass[name]
        if default is not None and default.is_scalar:
            return lambda: default.arg
        if default is not None and default.is_callable:
            # SQLAlchemy wraps a function that takes no context in one of its own, which ignores the context.
            home = getattr(default.arg, "__globals__", {}).get("__name__", "")
            return partial(default.arg, None) if home.startswith("sqlalchemy.") else None
        return None

    def _values_of(self, state: Any) -> Row:
        """What a flush would leave in the instance's row."""
        kind, loaded, is_new = state.class_.__name__, state.dict, not state.has_identity
        if state.mapper.persist_selectable is not self.table:
            raise TypeError(f"a {kind} is not a row of {self.label}")
        if state.expired_attributes:
            raise ValueError(f"this {kind} has expired, as after a commit; refresh it, or put a dict")
        values = {
            name: loaded[attribute]
            for attribute, column in state.mapper.columns.items()
            if attribute in loaded and (name := self._name_of.get(column)) in self.by_name
        }
        # A relationship that was only loaded may be older than its foreign key.
        for key, relationship in state.mapper.relationships.items():
            if key in loaded and not relationship.viewonly and (added := state.attrs[key].history.added):
                foreign_key = self._foreign_key(relationship, added[0])
                values = foreign_key | values if added[0] is None and is_new else values | foreign_key
        if is_new:
            return {name: v for name, v in values.items() if v is not None or _keeps_none(self.by_name[name])}
        return values

    def _foreign_key(self, relationship: Any, related: Any) -> Row:
        if relationship.direction is not MANYTOONE:
            if related:
                raise ValueError(f"{shown(relationship.key)} holds rows of another table; put those apart")
            return {}
        remotes = {self._name_of[local]: remote for local, remote in relationship.local_remote_pairs}
        if related is None:
            return dict.fromkeys(remotes)
        if not isinstance(related, kind := relationship.mapper.class_):
            remedy = f"give a key as {', '.join(remotes)}"
            raise TypeError(f"{shown(relationship.key)} takes an instance of {kind.__name__}; {remedy}")
        state = sa.inspect(related)
        # A commit expires an object's attributes, but not its identity.
        known = dict(zip(state.mapper.primary_key, state.identity or (), strict=False))
        key = {}
        for name, remote in remotes.items():
            attribute = state.mapper.get_property_by_column(remote).key
            key[name] = known[remote] if remote in known else getattr(related, attribute)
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


def _keeps_none(column: sa.Column[Any]) -> bool:
    """Otherwise a new instance's None leaves the column to its default."""
    return (column.default is None and column.server_default is None) or column.type.should_evaluate_none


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


def _declared(given: Any, dialect: Any) -> ColumnType:
    kind, in_sql, is_mysql = given.dialect_impl(dialect), "", dialect.name in _MYSQL
    with suppress(sa.exc.CompileError):  # a driver's class does not tell REAL from FLOAT, but the SQL does
        in_sql = re.split(r"\W", given.compile(dialect))[0]
    if isinstance(kind, sa.Interval):
        return ColumnType("interval")
    if isinstance(kind, sa.TypeDecorator):
        return CUSTOM
    if in_sql == "SET":
        return CUSTOM if kind.retrieve_as_bitwise else ColumnType("set", choices=tuple(kind.values))
    if in_sql == "YEAR":
        return YEAR
    if isinstance(kind, sa.Enum):
        if kind.enum_class is None:
            return ColumnType("text", choices=tuple(kind.enums))
        return replace(CUSTOM, finish=partial(_member, kind))
    if isinstance(kind, sa.ARRAY):
        return ColumnType("array", element=_declared(kind.item_type, dialect))
    if isinstance(kind, sa.JSON):
        return CUSTOM if getattr(dialect, "_json_serializer", None) else ColumnType("json")
    if isinstance(kind, sa.Uuid):
        return ColumnType("uuid", finish=None if kind.as_uuid else str)
    if in_sql.endswith("RANGE") and "MULTI" not in in_sql:
        return ColumnType("other")  # the server would read the tuple (1, 5) as the text that leaves out 1
    meaning = None
    with suppress(NotImplementedError):
        meaning = _KINDS.get(kind.python_type)
    if meaning == "integer" and in_sql in _INTEGER_BITS and dialect.name in (*_MYSQL, "postgresql"):
        name = UNSIGNED if getattr(kind, "unsigned", False) else ""
        return ColumnType(meaning, name, limits=integers(_INTEGER_BITS[in_sql]))
    if meaning == "float" and in_sql in ("FLOAT", "REAL"):
        # PostgreSQL's REAL has single precision, and so has MySQL's FLOAT, unless it asks for more bits.
        is_single = kind.precision <= _SINGLE_PRECISION if kind.precision else (in_sql == "REAL") != is_mysql
        return ColumnType(meaning, bits=32 if is_single else 64)
    if meaning == "decimal":
        return ColumnType(
            meaning, precision=getattr(kind, "precision", None), scale=getattr(kind, "scale", None)
        )
    # The length of a TEXT or BLOB only chooses among MySQL's types.
    if meaning in ("text", "bytes") and ("CHAR" in in_sql or "BINARY" in in_sql):
        return ColumnType(meaning, size=getattr(kind, "length", None))
    has_zone = in_sql == "TIMESTAMP" if is_mysql else getattr(kind, "timezone", False)
    if has_zone and meaning in ("time", "timestamp") and dialect.name != "sqlite":
        return ColumnType("timetz" if meaning == "time" else "timestamptz")
    return ColumnType(meaning) if meaning else CUSTOM


def _member(kind: Any, value: Any) -> Any:
    """SQLAlchemy would store unknown text, and then fail to read the row."""
    members = kind.enum_class
    is_name = type(value) is str and value in members.__members__ and kind.values_callable is None
    try:
        return members[value] if is_name else members(value)
    except ValueError:
        raise Misfit("a value that is not one of its members", "check its spelling and case") from None
