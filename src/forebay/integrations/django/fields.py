"""A model's fields: reading them from an item as it is put, and converting their values for the write."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.functional import Promise

from forebay.errors import Refusal
from forebay.rows import as_mapping, deep_copy, snapshot
from forebay.sinks.orm.values import Converter, convert, converter_for
from forebay.sinks.sql.table import Row, shown

_PYTHON_TYPES: list[tuple[Any, type]] = [
    (models.BooleanField, bool),
    (models.IntegerField, int),
    (models.FloatField, float),
    (models.DecimalField, Decimal),
    (models.CharField | models.TextField | models.FileField, str),
    (models.GenericIPAddressField, str),
    (models.BinaryField, bytes),
    (models.DateField, datetime),  # and its subclass DateTimeField
    (models.TimeField, time),
    (models.DurationField, timedelta),
    (models.UUIDField, UUID),
]


class Fields:
    """What is known of one model without a connection. Rows use each field's `attname`, as in `user_id`.

    Attributes:
        by_name: The fields that can be written.
        names: Each spelling of a field that an item may use, and its `attname`.
        defaults: Functions that give the values which `read` fills in when an item has none.
        stamped: The fields that Django sets by itself, with `auto_now` or `auto_now_add`.
    """

    def __init__(self, model: Any) -> None:
        meta = model._meta
        self.model = model
        self.by_name = {f.attname: f for f in meta.concrete_fields if not getattr(f, "generated", False)}
        self.names = {name: f.attname for f in self.by_name.values() for name in (f.name, f.attname)}
        self.primary_key = tuple(f.attname for f in getattr(meta, "pk_fields", [meta.pk]))
        if len(self.primary_key) == 1:
            self.names["pk"] = meta.pk.attname
        self.stamped = {
            name: field
            for name, field in self.by_name.items()
            if getattr(field, "auto_now", False) or getattr(field, "auto_now_add", False)
        }
        meta = meta.concrete_model._meta
        together = [*meta.unique_together, *(each.fields for each in meta.total_unique_constraints)]
        alone = [(name,) for name, field in self.by_name.items() if field.unique]
        spelt = [tuple(map(self.names.get, names)) for names in together if set(names) <= self.names.keys()]
        self.unique_keys: list[Any] = list(dict.fromkeys([self.primary_key, *alone, *spelt]))
        self.defaults: dict[str, Callable[[], Any]] = {}
        self._converters: dict[str, dict[str, Converter]] = {}

    def read(self, item: Any) -> Row:
        """An item as a new dict, which needs no Django to be stored or shown. It runs no query.

        Raises:
            TypeError: It is not an instance of the model, a mapping or a record.
            ValueError: It refers to an object or a file that has not been saved.
        """
        given: Mapping[str, Any]
        if isinstance(item, models.Model):
            given = self._values_of(item)
        else:
            given = item if isinstance(item, Mapping) else as_mapping(snapshot(item))
        row: Row = {}
        for key, value in given.items():
            name = self.names.get(key, key)
            if name in row:
                raise ValueError(f"two keys of the item name the field {shown(name)}; leave one out")
            if isinstance(value, models.Model) and name in self.by_name and self.by_name[name].is_relation:
                value = _key_of(value, self.by_name[name])
            elif isinstance(value, Promise):
                value = str(value)  # in the caller's language
            row[name] = value
        for name in self.primary_key:
            if row.get(name) is None:
                row.pop(name, None)
        row |= {name: default() for name, default in self.defaults.items() if name not in row}
        copied: Row = deep_copy(row)
        return copied

    def converted(self, item: Any, vendor: str) -> Row:
        """An item's values as their fields will hold them, so that they compare as the database's do."""
        if vendor not in self._converters:
            self._converters[vendor] = {name: _converter(f, vendor) for name, f in self.by_name.items()}
        converters = self._converters[vendor]
        is_read = type(item) is dict and self.defaults.keys() <= item.keys() <= converters.keys()
        row: Row = {}
        for name, value in as_mapping(item if is_read else self.read(item)).items():
            if name not in converters:
                raise Refusal(
                    f"{self.model._meta.label} has no field {shown(str(name))} that can be written; "
                    "add it, or leave that key out of the item",
                    code="field",
                )
            if name not in self.stamped:
                as_it_is = value is None or hasattr(value, "resolve_expression")
                row[name] = value if as_it_is else convert(converters[name], value, name)
        return row

    def _values_of(self, instance: Any) -> Row:
        if instance._meta.concrete_model is not self.model._meta.concrete_model:
            raise TypeError(f"this sink writes {self.model._meta.label}, and not {instance._meta.label}")
        loaded, values = vars(instance), {}
        for name, field in self.by_name.items():
            # A deferred field is not loaded, and one with a `db_default` holds a marker.
            if name not in loaded or name in self.stamped or type(loaded[name]).__name__ == "DatabaseDefault":
                continue
            values[name] = loaded[name]
            if field.is_relation and loaded[name] is None and field.is_cached(instance):
                values[name] = getattr(instance, field.name, None)  # it may have been saved since
            elif isinstance(field, models.FileField):
                file = getattr(instance, name)
                if file and not file._committed:
                    raise ValueError(
                        f"the file in {shown(name)} is not in storage yet; save it before the put"
                    )
                values[name] = file.name
        return values


def _key_of(related: Any, field: Any) -> Any:
    if not isinstance(related, field.related_model._meta.concrete_model):
        raise TypeError(f"{shown(field.name)} takes a {field.related_model._meta.label}")
    if (key := getattr(related, field.target_field.attname)) is None:
        raise ValueError(f"{shown(field.name)} refers to an object that is not saved; save it before the put")
    return key


def _converter(field: Any, vendor: str) -> Converter:
    while field.is_relation:
        field = field.target_field
    conversions = (
        getattr(type(field), name) for name in ("to_python", "get_prep_value", "get_db_prep_value")
    )
    if not all(method.__module__.startswith("django.db.") for method in conversions):
        return lambda value: value  # only a custom field knows what it takes
    kind = next((kind for family, kind in _PYTHON_TYPES if isinstance(field, family)), None)
    if (strictly := converter_for(kind, vendor)) is None:
        return lambda value: value
    if kind is datetime:
        return lambda value: field.to_python(_in_djangos_zone(strictly(value)))
    return partial(_within_digits, field, strictly) if kind is Decimal else strictly


def _in_djangos_zone(moment: datetime) -> datetime:
    """As Django reads a time, but without its warning, which would show the value."""
    if timezone.is_aware(moment) != settings.USE_TZ:
        change = timezone.make_aware if settings.USE_TZ else timezone.make_naive
        moment = change(moment, timezone.get_default_timezone())
    return moment


def _within_digits(field: Any, to_decimal: Converter, value: Any) -> Any:
    """SQLite would store a number with too many digits, and Django would then fail to read the row."""
    number = to_decimal(value)
    if field.max_digits and abs(number) >= 10 ** (field.max_digits - field.decimal_places):
        raise ValueError
    return number
