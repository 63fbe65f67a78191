"""Rows into a Django model's table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack

from django.db import models

from forebay.model.traits import built_in
from forebay.sinks.sql.django.backend import DjangoConnector
from forebay.sinks.sql.django.fields import Fields, now_for
from forebay.sinks.sql.django.writer import DjangoWriter
from forebay.sinks.sql.orm.sink import OrmSink
from forebay.sinks.sql.target import Target, UpsertOptions, check_target


@built_in
class DjangoModel(OrmSink):
    """Writes instances of `model`, or dicts of its fields, each batch in one transaction, exactly once.

    As with `bulk_create`, `save` is not called and no signal is sent. The items are never changed.

    Args:
        using: The database's alias. By default the routers choose.
        options: `key`, `on_conflict` and the others that `UpsertOptions` lists. They name fields. An update
            from an instance sets all of its fields.

    Attributes:
        destination: How `forebay dead retry` makes this sink again.
    """

    def __init__(self, model: type[Any], using: str | None = None, **options: Unpack[UpsertOptions]) -> None:
        _check_model(model)
        connector, fields = DjangoConnector(using, model), Fields(model)
        target = check_target(model._meta.db_table, options, UpsertOptions)
        name = f"django:{fields.label}{f'@{using}' if using else ''}"
        super().__init__(name, connector, fields, target, partial(DjangoWriter, fields))
        if model.__module__ != "__main__":
            place = {"dest": f"{model.__module__}:{model.__qualname__}", "using": using}
            self.destination = place | options
        fields.defaults = _defaults_at_put(fields, self.target)


def _defaults_at_put(fields: Fields, target: Target) -> dict[str, Callable[[], Any]]:
    """An update sets what its item gives, so then only `auto_now`, the key and `newer` get defaults."""
    defaults: dict[str, Callable[[], Any]] = {}
    for name, field in fields.by_name.items():
        finds_row = name in (*target.key, target.newer)
        if name in fields.stamped:
            if finds_row or field.auto_now or not target.updates:
                defaults[name] = partial(now_for, field)
        elif field.is_relation or not field.has_default():  # a relation's default may run a query
            continue
        elif finds_row or (callable(field.default) and not target.updates):
            defaults[name] = field.get_default
    return defaults


def _check_model(model: Any) -> None:
    if not isinstance(model, models.base.ModelBase):
        raise ValueError(f"model is a {type(model).__name__}; give a model class: DjangoModel(PageView)")
    meta = model._meta
    if meta.abstract or meta.concrete_model._meta.parents:
        raise ValueError(f"{meta.label} is abstract or spans several tables, so bulk_create cannot write it")
