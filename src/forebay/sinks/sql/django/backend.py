"""Django's connections, and a transaction on one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, connections, router, transaction

from forebay.process.sqlite_fork import no_fork
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.dialects import DIALECTS
from forebay.sinks.sql.loan import Loan
from forebay.sinks.sql.orm.backend import OrmBackend, OrmLoan
from forebay.sinks.sql.postgres.sink import tcp_limits

_SILENT_SECONDS = 60
"""A connection is given up once its server has been silent this long. MySQL waits 50 s for a lock."""


def in_test_case(connection: Any) -> bool:
    """Whether the innermost open `atomic` block is a `TestCase`'s. No other lets a durable block begin."""
    if connection.in_atomic_block:
        with suppress(RuntimeError), transaction.atomic(connection.alias, savepoint=False, durable=True):
            return True
    return False


in_test: Callable[[Any], bool] = in_test_case
"""`forebay.testing` replaces this, since it also writes inside the application's own blocks."""


class DjangoConnector(Connector):
    """Reaches the database whose alias is `using`, or else the one that the routers choose for `model`.

    Raises:
        ValueError: There is no such alias.
    """

    connects_at_open = False

    def __init__(self, using: str | None, model: Any = None) -> None:
        if using is not None and using not in connections:
            raise ValueError(f"using is {using!r}; choose from DATABASES: {', '.join(connections)}")
        self._using, self._model = using, model
        self.name = f"django:{using or DEFAULT_DB_ALIAS}"
        # The routers are asked only at the first write, and "default" may be left empty.
        aliases = [using] if using else connections
        self.has_ledger = any(connections[alias].vendor in DIALECTS for alias in aliases)

    def alias(self) -> str:
        return self._using or (router.db_for_write(self._model) if self._model else DEFAULT_DB_ALIAS)

    def identity(self) -> object:
        return self.alias()

    def connect(self) -> DjangoBackend:
        return DjangoBackend(self.alias())

    @contextmanager
    def using(self, backend: DjangoBackend) -> Iterator[None]:
        with backend.translating(), backend.in_use():
            yield


class DjangoBackend(OrmBackend):
    """Owns a connection that is outside Django's pool and belongs to no thread.

    Attributes:
        connection: The connection of the present use.
    """

    def __init__(self, alias: str) -> None:
        self.connection = self._own = connections.create_connection(alias)
        self._own.inc_thread_sharing()  # any of the batcher's threads may borrow or close it
        super().__init__(self._own.vendor)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Choose this thread's connection if that is open, as in a test, and otherwise the backend's own.

        Afterwards the connection is treated as at the end of a request: closed if it has failed or is past
        `CONN_MAX_AGE`.
        """
        own, threads = self._own, connections[self._own.alias]
        is_open = threads.connection is not None and (threads.in_atomic_block or threads.autocommit)
        connection, settings = threads if is_open else own, threads.settings_dict
        own.settings_dict = _own_settings(settings, own.vendor)
        with nullcontext() if self.is_server else no_fork(str(settings["NAME"])):
            connections[own.alias] = self.connection = connection
            try:
                self.nested, self.in_test = connection.in_atomic_block, in_test(connection)
                yield
            finally:
                connections[own.alias], self.connection = threads, own
                own.queries_log.clear()  # with DEBUG, the log keeps every batch
                with suppress(Error):
                    if connection is own and not self.is_server:
                        own.close()
                    elif not connection.in_atomic_block:
                        connection.close_if_unusable_or_obsolete()

    def vendor(self) -> str:
        return "mariadb" if self.database == "mysql" and self.connection.mysql_is_mariadb else self.database

    @contextmanager
    def atomic(self) -> Iterator[None]:
        with transaction.atomic(using=self.connection.alias):
            if self.database == "sqlite" and not self.nested:
                self.execute("ROLLBACK", "BEGIN IMMEDIATE")  # Django's own BEGIN takes no lock
            elif self.database == "mysql":
                self.reads_committed = self.connection.isolation_level == "read committed"
            yield

    def savepoint(self) -> Any:
        return transaction.atomic(using=self.connection.alias)

    def execute(self, *statements: str) -> list[Any]:
        rows: list[Any] = []
        with self.connection.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)
                rows += cursor.fetchall() if cursor.description else []
        return rows

    def change(self, statement: str) -> int:
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            return int(cursor.rowcount)

    def lend(self) -> Loan:
        return DjangoLoan(self)

    def close(self) -> None:
        self._own.close()


def _own_settings(settings: dict[str, Any], vendor: str) -> dict[str, Any]:
    """The application's settings, as they suit a connection that only forebay uses."""
    limits: dict[str, int] = {}
    if vendor == "postgresql":
        limits = tcp_limits(_SILENT_SECONDS) | {"connect_timeout": 10}
    elif vendor == "mysql" and not settings["ENGINE"].startswith("mysql.connector"):
        limits = {"connect_timeout": 10, "read_timeout": _SILENT_SECONDS, "write_timeout": _SILENT_SECONDS}
    options = limits | settings["OPTIONS"]
    own = settings | {"OPTIONS": options, "AUTOCOMMIT": True}  # without AUTOCOMMIT, `atomic` never commits
    # A pool that was opened in a server's master would be shared by all the workers that it forks.
    return own | {"CONN_MAX_AGE": None} if options.pop("pool", None) else own


class DjangoLoan(OrmLoan):
    def __init__(self, backend: Any) -> None:
        super().__init__(backend, backend.connection.connection)
        self._watching = ExitStack()
        self._watching.enter_context(self.connection.execute_wrapper(self._watch))

    def _watch(self, execute: Callable[..., Any], *statement: Any) -> Any:
        self._before_statement()
        try:
            outcome = execute(*statement)
        except Exception as error:
            self.cause = error if self._sqlite_rolled_back() else None
            raise
        self._after_statement()
        return outcome

    def end(self, error: Exception | None) -> None:
        self._watching.close()
        self.ended_by_write = self.connection.closed_in_transaction
        self.rolled_back = self.cause is not None
        # Django refuses statements while this flag is set. The error that follows rolls back all the same.
        self.aborted, self.connection.needs_rollback = self.connection.needs_rollback, False
