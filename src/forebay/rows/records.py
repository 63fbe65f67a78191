"""Reading the fields of a row: a mapping, or a record such as a dataclass instance or a pydantic model."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, TypeAlias

from forebay.errors import Refusal
from forebay.redaction import full_text
from forebay.rows.scalars import native

_FieldReader: TypeAlias = Callable[[Any], dict[Any, Any]]


def as_mapping(row: Any) -> dict[Any, Any]:
    """The keys and values of a row, with `native` values. The caller must not change it.

    Raises:
        Refusal: It is not a row, or reading its fields failed.
    """
    kind: type = type(row)
    fields: dict[Any, Any] = native(row if kind is dict else _read(row, field_reader(kind)))
    return fields


def fields_of(item: Any) -> dict[Any, Any]:
    """As `as_mapping`, for showing or exporting a dead letter. It also reads Django and SQLAlchemy models.

    Raises:
        Refusal: The item has no fields, or reading them failed.
    """
    if hasattr(getattr(type(item), "_meta", None), "concrete_fields"):
        return as_mapping(_read(item, _django_fields))
    sqlalchemy = sys.modules.get("sqlalchemy")
    if sqlalchemy and hasattr(sqlalchemy.inspect(type(item), raiseerr=False), "column_attrs"):
        return as_mapping(_read(item, _sqlalchemy_fields))
    return as_mapping(item)


def not_a_row(item: object) -> str:
    return (
        f"an item of type {type(item).__name__} is not a row; put a mapping, a dataclass or attrs instance, "
        "a pydantic model, a msgspec struct or a named tuple"
    )


@lru_cache(maxsize=256)
def field_reader(kind: Any) -> _FieldReader | None:
    """The function that gives the fields of an instance of `kind`, or None if that cannot be a row."""
    if issubclass(kind, Mapping):
        return dict
    if (names := attribute_names(kind)) is not None:
        return partial(_attributes, names)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return partial(_attributes, kind._fields)
    if hasattr(kind, "__struct_fields__"):
        return _msgspec_fields
    if hasattr(kind, "__pydantic_serializer__") or hasattr(kind, "__custom_root_type__"):
        return _pydantic_fields
    return None


@lru_cache(maxsize=256)
def attribute_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a dataclass or an attrs class, or None for any other class."""
    if hasattr(kind, "__dataclass_fields__"):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None


def _read(item: Any, reader: _FieldReader | None) -> dict[Any, Any]:
    if reader is None:
        raise Refusal(not_a_row(item), code="row")
    try:
        fields = reader(item)
    except Exception as error:
        message = f"reading the fields of a {type(item).__name__} raised {type(error).__name__}"
        raise Refusal(message, code="row", detail=full_text(error)) from None
    if not isinstance(fields, dict):  # as from a pydantic RootModel of a list
        raise Refusal(not_a_row(item), code="row")
    return fields


def _attributes(names: tuple[str, ...], record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _msgspec_fields(struct: Any) -> dict[str, Any]:
    fields = _attributes(struct.__struct_fields__, struct)
    # UNSET stands for a missing key.
    return {name: value for name, value in fields.items() if type(value).__name__ != "UnsetType"}


def _pydantic_fields(model: Any) -> Any:
    """By the model's own dump, so that its excluded, computed and extra fields and its serializers apply."""
    # A warning of pydantic's would quote the value.
    return model.model_dump(warnings=False) if hasattr(model, "model_dump") else model.dict()


def _django_fields(instance: Any) -> dict[str, Any]:
    """Only the loaded fields, so no query runs. What the database would fill in is left out."""
    fields = {}
    for field in instance._meta.concrete_fields:
        if field.attname in vars(instance):
            value = vars(instance)[field.attname]
            if not (field.primary_key and value is None) and type(value).__name__ != "DatabaseDefault":
                fields[field.attname] = value.name if hasattr(value, "chunks") else value  # a file's name
    return fields


def _sqlalchemy_fields(instance: Any) -> dict[str, Any]:
    """Only the columns that are set or loaded, so no query runs."""
    loaded = vars(instance)
    columns = sys.modules["sqlalchemy"].inspect(instance).mapper.column_attrs
    return {column.key: loaded[column.key] for column in columns if column.key in loaded}


def shown(name: str) -> str:
    """A name from a row, made fit for a message."""
    return json.dumps(name if len(name) <= 80 else name[:80] + "...", ensure_ascii=not name.isprintable())
