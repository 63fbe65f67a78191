"""Rows into a Django model's table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from django.db import Error, connections, models, router

from forebay.model.traits import built_in
from forebay.process.sqlite_fork import no_fork
from forebay.sinks.connections import Connections
from forebay.sinks.sql.dialects import DIALECTS
from forebay.sinks.sql.django.fields import Fields, now_for
from forebay.sinks.sql.django.session import DjangoSession
from forebay.sinks.sql.orm.session import translating
from forebay.sinks.sql.orm.sink import OrmSink, Work
from forebay.sinks.sql.target import Names, OnConflict, Target, check_target


@built_in
class DjangoModel(OrmSink):
    """Writes instances of `model`, or dicts of its fields, each batch in one transaction, exactly once.

    As with `bulk_create`, `save` is not called and no signal is sent. The items are never changed.

    Args:
        using: The database's alias. By default the routers choose.
        key: The field, or tuple of fields, on which rows conflict. The model must declare it unique.
        on_conflict: Whether such a row is a bad item (`"error"`), is skipped (`"ignore"`), or sets the
            fields that it gives on the row that is there (`"update"`). An instance gives all of its fields.
        add: Fields that an update adds to.
        newer: A field. An update is skipped if its value there is older than the row's.
        ledger: Record progress in `forebay_ledger`, so that a resent item is not written twice.

    Attributes:
        destination: How `forebay dead retry` makes this sink again.
    """

    def __init__(
        self,
        model: type[Any],
        using: str | None = None,
        *,
        key: Names = None,
        on_conflict: OnConflict = "error",
        add: Names = (),
        newer: str | None = None,
        ledger: bool = True,
    ) -> None:
        _check_model(model)
        if using is not None and using not in connections:
            raise ValueError(f"using is {using!r}; choose from DATABASES: {', '.join(connections)}")
        self._fields = fields = Fields(model)
        target = check_target(model._meta.db_table, key, on_conflict, add, newer)
        # The routers are asked only at the first write, and "default" may be left empty.
        aliases = [using] if using else connections
        has_ledger = ledger and any(connections[alias].vendor in DIALECTS for alias in aliases)
        name = f"django:{fields.label}{f'@{using}' if using else ''}"
        super().__init__(name, fields, target, has_ledger)
        self._connections = Connections(partial(_new_connection, model, using), reusable=lambda *_: True)
        if model.__module__ != "__main__":
            options = {"key": key, "on_conflict": on_conflict, "add": add, "newer": newer, "ledger": ledger}
            self.destination = {"dest": f"{model.__module__}:{model.__qualname__}", "using": using, **options}
        fields.defaults = _defaults_at_put(fields, self._target)

    def close(self) -> None:
        """Close the connections. Writing again opens new ones."""
        self._connections.close()

    def _run(self, work: Work) -> None:
        with self._connections.borrow() as own, translating(), _in_use(own) as connection:
            work(DjangoSession(connection, self._fields, self._target))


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


def _new_connection(model: Any, using: str | None) -> Any:
    connection = connections.create_connection(using or router.db_for_write(model))
    connection.inc_thread_sharing()  # any of the batcher's threads may borrow or close it
    return connection


@contextmanager
def _in_use(own: Any) -> Iterator[Any]:
    """The connection for one write: this thread's if that is open, as in a test, and otherwise `own`.

    Afterwards it is treated as at the end of a request: closed if it has failed or is past `CONN_MAX_AGE`.
    """
    threads = connections[own.alias]
    is_open = threads.connection is not None and (threads.in_atomic_block or threads.autocommit)
    connection, settings = threads if is_open else own, threads.settings_dict
    own.settings_dict = settings | {"AUTOCOMMIT": True}  # without it, `atomic` never commits
    if settings["OPTIONS"].get("pool"):
        # A pool that was opened in a server's master would be shared by all the workers that it forks.
        options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
        own.settings_dict |= {"OPTIONS": options, "CONN_MAX_AGE": None}
    is_sqlite = own.vendor == "sqlite"
    with no_fork(str(settings["NAME"])) if is_sqlite else nullcontext():
        connections[own.alias] = connection
        try:
            yield connection
        finally:
            connections[own.alias] = threads
            own.queries_log.clear()  # with DEBUG, it keeps every batch
            with suppress(Error):
                if connection is own and is_sqlite:
                    own.close()
                elif not connection.in_atomic_block:
                    connection.close_if_unusable_or_obsolete()
