"""Rows into a table, through the application's own SQLAlchemy engine."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any, Unpack

from forebay.model.traits import built_in
from forebay.sinks.sql.orm.sink import OrmSink
from forebay.sinks.sql.sink import AsyncSQLSink
from forebay.sinks.sql.sqlalchemy.connector import SQLAlchemyConnector
from forebay.sinks.sql.target import UpsertOptions, check_target

log = logging.getLogger("forebay")


@built_in
class SQLAlchemy(OrmSink):
    """Writes dicts, records or mapped instances as rows, each batch in one transaction.

    That is exactly once on PostgreSQL, MySQL and SQLite, and at least once on any other database. It takes a
    connection from the engine's pool for each batch, and leaves it to the application to close the engine.

    Args:
        engine: An `Engine`, or an `AsyncEngine`, which makes this an async sink.
        table: A `Table` or a mapped class. No `Session` is used, so ORM events and cascades do not run.
        options: `key`, `on_conflict` and the others that `UpsertOptions` lists.
    """

    def __new__(cls, engine: Any = None, *args: Any, **options: Any) -> SQLAlchemy:
        is_async = cls is SQLAlchemy and hasattr(engine, "sync_engine")
        return super().__new__(AsyncSQLAlchemy if is_async else cls)

    def __init__(self, engine: Any, table: Any, **options: Unpack[UpsertOptions]) -> None:
        connector = SQLAlchemyConnector(engine)
        from forebay.sinks.sql.sqlalchemy.columns import SQLAlchemyColumns
        from forebay.sinks.sql.sqlalchemy.writer import SQLAlchemyWriter

        columns = SQLAlchemyColumns(table, engine.dialect)
        target = check_target(columns.table.name, options, UpsertOptions)
        name = f"{connector.name}/{columns.table.fullname}"
        super().__init__(name, connector, columns, target, partial(SQLAlchemyWriter, columns))
        if connector.unquoted_name != connector.name:
            self.former_name = f"{connector.unquoted_name}/{columns.table.fullname}"
        target = self.target
        if target.ledger and not self.has_ledger:
            log.warning("%s is written at least once, since there is no ledger for %s", name, engine.name)
        # An update sets what its item gives, so only the columns that find and order rows get defaults.
        columns.defaults = {
            name: default
            for name in columns.by_name
            if (not target.updates or name in (*target.key, target.newer))
            and (default := columns.default_of(name)) is not None
        }


@built_in
class AsyncSQLAlchemy(AsyncSQLSink, SQLAlchemy):
    """What `SQLAlchemy` gives for an `AsyncEngine`."""
