"""Rows into a PostgreSQL table."""

from __future__ import annotations

import math
import os
from functools import partial
from typing import Any, Unpack

from forebay.model.traits import built_in
from forebay.model.url import URL, URL_REMEDY
from forebay.sinks import messages
from forebay.sinks.connections import driver
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.dialects import LONGEST_POSTGRES_NAME
from forebay.sinks.sql.driver.login import Login, Password, locate
from forebay.sinks.sql.driver.sink import DriverSink
from forebay.sinks.sql.target import TableOptions, check_target


class PostgresConnector(Connector):
    def __init__(self, url: str, password: Password = None, timeout: float = messages.TIMEOUT) -> None:
        driver("psycopg", "postgres")
        self._timeout = timeout = messages.check_timeout(timeout)
        url = _for_libpq(url)
        given = _settings(url)

        defaults = {
            "application_name": os.environ.get("PGAPPNAME", "forebay"),
            "connect_timeout": math.ceil(min(timeout, 10)),
            **tcp_limits(max(60, 2 * timeout)),
        }
        self._login = Login(url, defaults | given | {"client_encoding": "UTF8"}, password)
        self.name = f"postgresql://{_place(given)}"

    def identity(self) -> object:
        return self._login.identity()

    def connect(self) -> Backend:
        from forebay.sinks.sql.postgres.backend import PostgresBackend

        return PostgresBackend(self._login, self._timeout)


@built_in
class Postgres(DriverSink):
    """Writes mappings or records as rows, each batch in one transaction, exactly once.

    It keeps no state in the server's session, so it works through PgBouncer in transaction mode.

    Args:
        url: `postgresql://user:password@host:port/database`, with any of libpq's parameters.
        table: `name` or `schema.name`, in the case that the catalog has. With `schema`, a dot is just a dot.
        password: Replaces the URL's. A function is called for each new connection.
        timeout: The most seconds that any one statement may take.
        options: `create`, `key`, `on_conflict` and the others that `TableOptions` lists.
    """

    connector_class = PostgresConnector

    def __init__(
        self,
        url: str,
        table: str,
        *,
        schema: str | None = None,
        password: Password = None,
        timeout: float = messages.TIMEOUT,
        **options: Unpack[TableOptions],
    ) -> None:
        connector = PostgresConnector(url, password, timeout)
        from forebay.sinks.sql.postgres.table import PostgresTable

        place, schema, target = locate(url, check_target(table, options, TableOptions), schema)
        names = [schema, target.table] if schema else [target.table]
        if any(len(name.encode(errors="replace")) > LONGEST_POSTGRES_NAME for name in names):
            raise ValueError(
                f"PostgreSQL keeps only the first {LONGEST_POSTGRES_NAME} bytes of a name, so two tables "
                "could become one; give a shorter name"
            )
        name = f"{connector.name}/{'.'.join(names)}"
        super().__init__(name, place, connector, target, partial(PostgresTable, schema))


def tcp_limits(seconds: float) -> dict[str, int]:
    """libpq's settings that end a connection once the server's host has been unreachable for `seconds`."""
    milliseconds = math.ceil(min(1000 * seconds, 2**31 - 1))
    return {"keepalives_idle": 30, "keepalives_interval": 10, "tcp_user_timeout": milliseconds}


def _for_libpq(url: str) -> str:
    parts = URL(url)
    if parts.base_scheme not in ("postgresql", "postgres"):
        raise ValueError("the URL must begin with postgresql://")
    # libpq ends the login at the first @, and would take the rest of such a password for the host.
    rest = url.partition("://")[2].removeprefix(parts.login)
    return f"postgresql://{parts.login.replace('@', '%40')}{rest}"


def _settings(url: str) -> dict[str, Any]:
    psycopg = driver("psycopg", "postgres")
    try:
        return dict(psycopg.conninfo.conninfo_to_dict(url))
    except UnicodeError:
        problem = "it is not UTF-8 once decoded"
    except psycopg.Error as error:
        problem = str(error).partition('"')[0].strip(": \n")  # libpq goes on to quote the part at fault
    # This is raised outside `except`, so that the driver's error is not chained.
    raise ValueError(f"the URL is malformed ({problem}); {URL_REMEDY}")


def _place(given: dict[str, str]) -> str:
    """The server and database, as libpq will choose them."""

    def setting(name: str, variable: str) -> str | None:
        return given.get(name) or os.environ.get(variable)

    host = setting("host", "PGHOST") or setting("hostaddr", "PGHOSTADDR") or setting("service", "PGSERVICE")
    database = setting("dbname", "PGDATABASE") or setting("user", "PGUSER")
    return f"{host or ''}:{setting('port', 'PGPORT') or 5432}/{database or ''}"
