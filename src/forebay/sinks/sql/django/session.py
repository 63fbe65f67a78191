"""The steps of a write, on one of Django's connections."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import or_
from typing import Any

from django.db import models, transaction

from forebay.sinks.sql.django.fields import Fields, now_for
from forebay.sinks.sql.orm.conflicts import Match
from forebay.sinks.sql.orm.session import OrmSession
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.target import Target


class _Rows(models.QuerySet):  # type: ignore[misc]
    """All of a model's rows, whatever its managers hide. Its inserts keep the values of `auto_now` fields."""

    def _insert(self, objs: Any, fields: Any, *args: Any, **options: Any) -> Any:
        return super()._insert(objs, list(map(_without_auto_now, fields)), *args, **options)


def _without_auto_now(field: Any) -> Any:
    if getattr(field, "auto_now", False) or getattr(field, "auto_now_add", False):
        field = copy.copy(field)  # other threads use the model's own
        field.auto_now = field.auto_now_add = False
    return field


def in_test_case(connection: Any) -> bool:
    """Whether the innermost open `atomic` block is a `TestCase`'s. No other lets a durable block begin."""
    if connection.in_atomic_block:
        with suppress(RuntimeError), transaction.atomic(connection.alias, savepoint=False, durable=True):
            return True
    return False


in_test: Callable[[Any], bool] = in_test_case
"""`forebay.testing` replaces this, since it also writes inside the application's own blocks."""


class DjangoSession(OrmSession):
    """Writes with `bulk_create`, from instances of its own, so no key is ever stamped on an item."""

    def __init__(self, connection: Any, fields: Fields, target: Target) -> None:
        super().__init__(fields, target)
        self.vendor = connection.vendor
        self.in_test = in_test(connection)
        self._connection = connection
        self._fields = fields
        self._objects = _Rows(fields.model, using=connection.alias)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with transaction.atomic(using=self._connection.alias):
            if self.vendor == "sqlite":
                self.execute(f"DELETE FROM {self._connection.ops.quote_name(self.target.table)} WHERE 0")
            yield
            if self.in_test:  # foreign keys are deferred to a commit that may never come
                self._connection.check_constraints(table_names=[self.target.table])

    def execute(self, statement: str) -> Sequence[Sequence[Any]]:
        with self._connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def find(self, names: tuple[str, ...], matches: Sequence[Match], *, lock: bool) -> Sequence[Row]:
        conditions = [models.Q(*fixed, (f"{name}__in", values)) for fixed, name, values in matches]
        found = self._objects.filter(reduce(or_, conditions)).order_by(*names)
        if not lock:
            return list(found.values(*names))
        no_key = self._connection.features.has_select_for_no_key_update
        return list(found.select_for_update(no_key=no_key).values(*self._fields.by_name))

    def insert(self, rows: Sequence[Row]) -> None:
        stamps = {name: now_for(field) for name, field in self._fields.stamped.items()}
        self._objects.bulk_create([self._fields.model(**stamps | row) for row in rows])

    def update(self, changes: Sequence[tuple[Row, Row]]) -> None:
        names_key = self._connection.features.supports_update_conflicts_with_target
        # The rows exist and are locked, so this upsert always updates. `bulk_update` is ten times as slow.
        self._objects.bulk_create(
            [self._fields.model(**self._insertable(current) | changed) for current, changed in changes],
            update_conflicts=True,
            update_fields=list(changes[0][1]),
            unique_fields=self.primary_key if names_key else None,
        )

    def _insertable(self, current: Row) -> Row:
        """Django reads JSON's null as None, but writes None as NULL."""
        return current | {
            name: models.Value(None, field)
            for name, field in self._fields.by_name.items()
            if current[name] is None and not field.null
        }
