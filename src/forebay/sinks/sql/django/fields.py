"""The columns of a Django model."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from functools import partial
from ipaddress import ip_interface
from typing import Any

from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.functional import Promise

from forebay.rows import shown
from forebay.rows.scalars import STANDARD_SCALARS
from forebay.sinks.sql.orm.columns import ModelColumns, fields_of_row
from forebay.sinks.sql.orm.values import CUSTOM, UNSIGNED
from forebay.sinks.sql.table import Row
from forebay.values import ColumnType, Misfit, integers

_PLAIN_FIELDS: list[tuple[Any, ColumnType]] = [
    (models.BooleanField, ColumnType("boolean")),
    (models.PositiveBigIntegerField, ColumnType("integer", UNSIGNED, limits=integers(64))),
    (models.PositiveSmallIntegerField, ColumnType("integer", UNSIGNED, limits=integers(16))),
    (models.PositiveIntegerField, ColumnType("integer", UNSIGNED, limits=integers(32))),
    (models.BigIntegerField, ColumnType("integer", limits=integers(64))),
    (models.SmallIntegerField, ColumnType("integer", limits=integers(16))),
    (models.IntegerField, ColumnType("integer", limits=integers(32))),
    (models.FloatField, ColumnType("float")),
    (models.TextField, ColumnType("text")),
    (models.BinaryField, ColumnType("bytes")),
    (models.TimeField, ColumnType("time")),
    (models.DurationField, ColumnType("interval")),
    (models.UUIDField, ColumnType("uuid")),
]


class Fields(ModelColumns):
    """Rows use each field's `attname`, as in `user_id`.

    Attributes:
        stamped: The fields that have `auto_now` or `auto_now_add`.
    """

    def __init__(self, model: Any) -> None:
        meta = model._meta
        self.model, self.label = model, meta.label
        self.by_name = {f.attname: f for f in meta.concrete_fields if not getattr(f, "generated", False)}
        self.in_database = {name: field.column for name, field in self.by_name.items()}
        self.names = {name: f.attname for f in self.by_name.values() for name in (f.name, f.attname)}
        self.primary_key = tuple(f.attname for f in getattr(meta, "pk_fields", [meta.pk]))
        if len(self.primary_key) == 1:
            self.names["pk"] = meta.pk.attname
        self.stamped = {
            name: field
            for name, field in self.by_name.items()
            if getattr(field, "auto_now", False) or getattr(field, "auto_now_add", False)
        }
        self.filled_if_none = {*self.primary_key, *self.stamped}
        meta = meta.concrete_model._meta
        together = [*meta.unique_together, *(each.fields for each in meta.total_unique_constraints)]
        alone = [(name,) for name, field in self.by_name.items() if field.unique]
        known = [names for names in together if set(names) <= self.names.keys()]
        spelt = [tuple(self.names[name] for name in names) for names in known]
        self.unique_keys = list(dict.fromkeys([self.primary_key, *alone, *spelt]))
        self.defaults = {}

    def given(self, item: Any) -> Mapping[str, Any]:
        given = self._values_of(item) if isinstance(item, models.Model) else dict(fields_of_row(item))
        for key, value in given.items():
            if type(value) in STANDARD_SCALARS:
                continue
            if isinstance(value, Promise):
                given[key] = str(value)  # in the caller's language
            elif isinstance(value, models.Model):
                field = self.by_name.get(self.names.get(key, ""))
                given[key] = _key_of(value, field) if field and field.is_relation else value
        return given

    def declared(self, name: str) -> ColumnType:
        return _declared(self.by_name[name])

    def _values_of(self, instance: Any) -> Row:
        if instance._meta.concrete_model is not self.model._meta.concrete_model:
            raise TypeError(f"this sink writes {self.label}, and not {instance._meta.label}")
        loaded, values = vars(instance), {}
        for name, field in self.by_name.items():
            # A deferred field is not loaded, and one with a `db_default` holds a marker.
            if name not in loaded or type(loaded[name]).__name__ == "DatabaseDefault":
                continue
            if getattr(field, "auto_now", False):
                continue  # the field holds the time of the instance's last save
            values[name] = loaded[name]
            if field.is_relation and loaded[name] is None and field.is_cached(instance):
                # The related object may have been saved since it was assigned.
                values[name] = getattr(instance, field.name, None)
            elif isinstance(field, models.FileField):
                file = getattr(instance, name)
                if file and not file._committed:
                    raise ValueError(
                        f"the file in {shown(name)} is not in storage yet; save it before the put"
                    )
                values[name] = file.name
        return values


def now_for(field: Any) -> Any:
    """The value that `auto_now` would give the field."""
    if isinstance(field, models.DateTimeField):
        return timezone.now()
    return datetime.now().date() if isinstance(field, models.DateField) else datetime.now().time()


def _key_of(related: Any, field: Any) -> Any:
    if not isinstance(related, field.related_model._meta.concrete_model):
        raise TypeError(f"{shown(field.name)} takes a {field.related_model._meta.label}")
    if (key := getattr(related, field.target_field.attname)) is None:
        raise ValueError(f"{shown(field.name)} refers to an object that is not saved; save it before the put")
    return key


def _declared(field: Any) -> ColumnType:
    while field.is_relation:
        field = field.target_field
    conversions = ("to_python", "get_prep_value", "get_db_prep_value")
    if not all(getattr(type(field), name).__module__.startswith("django.") for name in conversions):
        return CUSTOM  # only a custom field knows what it takes
    if field.get_internal_type() == "ArrayField":
        return ColumnType("array", element=_declared(field.base_field))
    if isinstance(field, models.DateField):  # and its subclass DateTimeField
        is_instant = settings.USE_TZ and isinstance(field, models.DateTimeField)
        zone = timezone.get_default_timezone() if is_instant else None
        return ColumnType("timestamptz", zone=zone, finish=partial(_in_djangos_zone, field))
    if isinstance(field, models.DecimalField):
        return ColumnType("decimal", precision=field.max_digits, scale=field.decimal_places)
    if isinstance(field, models.CharField | models.FileField):
        return ColumnType("text", size=field.max_length)
    if isinstance(field, models.GenericIPAddressField):
        return ColumnType("text", finish=partial(_address, field))
    if isinstance(field, models.JSONField):
        return CUSTOM if field.encoder else ColumnType("json")
    return next((kind for family, kind in _PLAIN_FIELDS if isinstance(field, family)), CUSTOM)


def _address(field: Any, text: str) -> Any:
    """Only PostgreSQL would refuse other text, such as a whole X-Forwarded-For header."""
    try:
        if text:
            ip_interface(text)
    except ValueError:
        raise Misfit("text that is not an IP address") from None
    return field.get_prep_value(text) or None


def _in_djangos_zone(field: Any, moment: datetime) -> Any:
    """As Django reads a time, but without its warning, which would show the value."""
    if timezone.is_aware(moment) != settings.USE_TZ:
        change = timezone.make_aware if settings.USE_TZ else timezone.make_naive
        moment = change(moment, timezone.get_default_timezone())
    return field.to_python(moment)
