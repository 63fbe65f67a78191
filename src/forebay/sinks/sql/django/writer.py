"""The queries that write a Django model's table."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_
from typing import Any

from django.apps.registry import Apps
from django.db import models
from django.db.models.expressions import RawSQL

from forebay.sinks.sql.django.backend import DjangoBackend
from forebay.sinks.sql.django.fields import Fields, now_for
from forebay.sinks.sql.orm.writer import Match, OrmWriter
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.table_writer import IgnoredRows
from forebay.sinks.sql.target import Target
from forebay.sinks.sql.writer import Scope


class DjangoWriter(OrmWriter):
    """Writes with `bulk_create`, from instances of its own, so no key is ever stamped on an item."""

    backend: DjangoBackend
    _columns: Fields

    def __init__(self, fields: Fields, target: Target, ignored: IgnoredRows, backend: DjangoBackend) -> None:
        super().__init__(fields, target, ignored, backend)
        alias = backend.connection.alias
        self._objects = models.QuerySet(fields.model, using=alias)  # all rows, whatever the managers hide
        self._writes = (
            models.QuerySet(_without_auto_now(fields.model), using=alias) if fields.stamped else self._objects
        )

    def scope(self) -> Scope:
        return Scope(None, self.target.table)

    def has_default(self, name: str) -> bool:
        field = self._columns.by_name[name]
        in_database = getattr(field, "db_default", models.NOT_PROVIDED) is not models.NOT_PROVIDED
        return in_database or (field.has_default() and field.default is not None)

    def json_encoders(self) -> dict[str, Callable[[Any], Any]]:
        return {
            name: partial(field.get_db_prep_save, connection=self.backend.connection)
            for name, field in self._columns.by_name.items()
            if isinstance(field, models.JSONField)
        }

    def as_value(self, sql: str) -> Any:
        return RawSQL(sql, ())

    def find(self, names: tuple[str, ...], matches: Sequence[Match], *, lock: bool) -> Sequence[Row]:
        found = self._matching(matches).order_by(*names)
        if not lock:
            return list(found.values(*names))
        no_key = self.backend.connection.features.has_select_for_no_key_update
        return list(found.select_for_update(no_key=no_key).values(*self._columns.by_name))

    def create(self, rows: Sequence[Row]) -> None:
        stamps = {name: now_for(field) for name, field in self._columns.stamped.items()}
        self._writes.bulk_create([self._columns.model(**stamps | row) for row in rows])

    def update(self, changes: Sequence[tuple[Row, Row]]) -> None:
        names_key = self.backend.connection.features.supports_update_conflicts_with_target
        # The rows exist and are locked, so this upsert always updates. `bulk_update` is ten times as slow.
        self._writes.bulk_create(
            [self._columns.model(**self._insertable(current) | changed) for current, changed in changes],
            update_conflicts=True,
            update_fields=list(changes[0][1]),
            unique_fields=self._columns.primary_key if names_key else None,
        )

    def destroy(self, matches: Sequence[Match]) -> None:
        self._matching(matches).delete()  # Django, and not the database, applies `on_delete`

    def confirm(self) -> None:
        if self.backend.in_test:  # foreign keys are deferred to a commit that may never come
            self.backend.connection.check_constraints(table_names=[self.target.table])

    def _matching(self, matches: Sequence[Match]) -> Any:
        return self._objects.filter(reduce(or_, map(_condition, matches)))

    def _insertable(self, current: Row) -> Row:
        """Django reads JSON's null as None, but writes None as NULL."""
        return current | {
            name: models.Value(None, field)
            for name, field in self._columns.by_name.items()
            if current[name] is None and not field.null
        }


def _condition(match: Match) -> Any:
    return models.Q(*match.fixed, *([(f"{match.name}__in", match.values)] if match.name else []))


@cache
def _without_auto_now(model: Any) -> Any:
    """A second model of the same table, whose `bulk_create` keeps the values given for `auto_now` fields.

    Like the models that migrations use, it is in a registry of its own, so the application never sees it.
    """
    meta = model._meta.concrete_model._meta
    fields = {field.name: copy.deepcopy(field) for field in meta.local_fields}
    for field in fields.values():
        if isinstance(field, models.DateField | models.TimeField):
            field.auto_now = field.auto_now_add = False
    options = type("Meta", (), {"apps": Apps(), "app_label": "forebay", "db_table": meta.db_table})
    return type(meta.object_name, (models.Model,), {**fields, "Meta": options, "__module__": __name__})
