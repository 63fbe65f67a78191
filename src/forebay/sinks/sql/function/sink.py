"""The user's own SQL, exactly once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from forebay.model.callables import is_async
from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.rows import deep_copy
from forebay.sinks import messages
from forebay.sinks.catalog import BY_SCHEME
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.driver.login import Password
from forebay.sinks.sql.driver.sink import DriverSink
from forebay.sinks.sql.function.session import FunctionSession, FunctionWriter
from forebay.sinks.sql.named import NamedSink
from forebay.sinks.sql.sink import AsyncSQLSink
from forebay.sinks.sql.sqlalchemy.connector import SQLAlchemyConnector
from forebay.sinks.urls import local_path

_GIVE_DATABASE = "give a sqlite://, postgresql:// or mysql:// URL, or a SQLAlchemy engine"


class FunctionSink(NamedSink):
    """Calls `function(connection, items)` in each batch's transaction."""

    session_class = FunctionSession
    snapshot = staticmethod(deep_copy)
    updates = True  # the function may overwrite rows

    def __init__(self, name: str, connector: Connector, function: Callable[[Any, list[Any]], object]) -> None:
        super().__init__(name, connector, partial(FunctionWriter, function))


@built_in
class Transaction(FunctionSink):
    """Runs your function in one transaction with the ledger, so that it takes effect once for each item.

    Args:
        database: The URL of a SQLite, PostgreSQL or MySQL database, or a SQLAlchemy engine for one. An
            `AsyncEngine` makes this an async sink.
        write: Called as `write(connection, items)`, with the items that are not yet written. The connection
            is the driver's or SQLAlchemy's. It must not commit or roll back: if it does, the batch becomes
            dead letters marked `maybe_written`. With an `AsyncEngine` it may be async.
        name: What the ledger's records are kept under. Keep it when `write` changes.
        password: For a server's URL, replaces its password. A function is called for each new connection.
        timeout: For a server's URL, the most seconds that a statement, or a pause between two, may take.

    Raises:
        ValueError: An argument is invalid.
    """

    def __new__(cls, database: Any = None, *args: Any, **options: Any) -> Transaction:
        waits = cls is Transaction and hasattr(database, "sync_engine")
        return super().__new__(AsyncTransaction if waits else cls)

    def __init__(
        self,
        database: Any,
        write: Callable[[Any, list[Any]], object],
        *,
        name: str,
        password: Password = None,
        timeout: float = messages.TIMEOUT,
    ) -> None:
        connector = _connector_for(database, password, timeout)
        check_write(write, "connection", "items", may_be_async=connector.is_async)
        if is_async(write):
            write = partial(_await_write, database, write)
        super().__init__(name, connector, write)


@built_in
class AsyncTransaction(AsyncSQLSink, Transaction):
    """What `Transaction` gives for an `AsyncEngine`."""


def check_write(write: Any, *parameters: str, may_be_async: bool = False) -> None:
    """Refuse a function that could never work, since the items would be blamed."""
    usage = f"give a function that can be called as write({', '.join(parameters)})"
    if not callable(write):
        raise ValueError(f"write is a {type(write).__name__}; {usage}")
    if inspect.isgeneratorfunction(write) or inspect.isasyncgenfunction(write):
        raise ValueError("write is a generator, so calling it would write nothing; remove the yield")
    if is_async(write) and not may_be_async:
        raise ValueError("write is async, which only a SQLAlchemy AsyncEngine allows; give a plain function")
    try:
        inspect.signature(write, follow_wrapped=False).bind(*parameters)
    except ValueError:
        pass  # many built-in functions have no signature
    except TypeError as error:
        raise ValueError(f"write has other parameters ({error}); {usage}") from None


def _connector_for(database: Any, password: Password, timeout: float) -> Connector:
    scheme = URL(database, strict=False).base_scheme if isinstance(database, str) else ""
    kind = BY_SCHEME.get(scheme)
    connect: Callable[..., Connector] | None = None
    if kind and issubclass(sink_class := kind.load(), DriverSink):
        connect = sink_class.connector_class
    if kind and connect and not kind.takes_path:
        return connect(database, password, timeout)
    if password is not None or timeout != messages.TIMEOUT:
        raise ValueError("password and timeout apply only to a postgresql:// or mysql:// URL; leave them out")
    if connect:
        return connect(local_path(scheme, database), create=True)
    if not hasattr(database, "dialect"):
        # The text is not repeated, since it may hold a password.
        what = "no URL of a SQL sink" if isinstance(database, str) else f"a {type(database).__name__}"
        raise ValueError(f"database is {what}; {_GIVE_DATABASE}")
    connector = SQLAlchemyConnector(database)
    if not connector.has_ledger:
        raise no_ledger(database.dialect.name)
    return connector


def no_ledger(vendor: str) -> ValueError:
    return ValueError(
        f"there is no ledger for {vendor}, only for SQLite, PostgreSQL and MySQL; "
        "use a plain function as the sink, which writes at least once"
    )


def _await_write(engine: Any, write: Callable[..., Any], connection: Any, items: list[Any]) -> object:
    """Runs under `call_async`, where plain code can wait for a coroutine."""
    from sqlalchemy.ext.asyncio import AsyncConnection
    from sqlalchemy.util import await_only

    return await_only(write(AsyncConnection(engine, connection), items))
