"""Rows into a PostgreSQL table."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

from forebay.model.traits import built_in
from forebay.model.url import URL, URL_REMEDY
from forebay.sinks import messages
from forebay.sinks.connections import driver
from forebay.sinks.sql.dialects import LONGEST_POSTGRES_NAME
from forebay.sinks.sql.server import Login, Password, split_name
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.target import Extra, Names, OnConflict, check_target


@built_in
class Postgres(SQLSink):
    """Writes mappings or records as rows, each batch in one transaction, exactly once.

    It keeps no state in the server's session, so it works through PgBouncer in transaction mode.

    Args:
        url: `postgresql://user:password@host:port/database`, with any of libpq's parameters.
        table: `name` or `schema.name`, in the case that the catalog has. With `schema`, a dot is just a dot.
        create: Make the table, add columns as keys appear, widen those columns, and make `key` unique.
        key: The column, or tuple of columns, on which rows conflict.
        on_conflict: Whether such a row is a bad item (`"error"`), is skipped (`"ignore"`), or sets the
            columns that it gives on the row that is there (`"update"`).
        add: Columns that an update adds to.
        newer: An update applies only if its value in this column is not older than the table's.
        extra: Whether a key that has no column refuses its row (`"error"`) or is dropped (`"ignore"`).
        extra_column: Keep such keys in this column, as a JSON object.
        password: Replaces the URL's. A function is called for each new connection.
        ledger: Record progress in `forebay_ledger`, so that a resent item is not written twice.
        timeout: The most seconds that any one statement may take.
    """

    def __init__(
        self,
        url: str,
        table: str,
        *,
        schema: str | None = None,
        create: bool = False,
        key: Names = None,
        on_conflict: OnConflict = "error",
        add: Names = (),
        newer: str | None = None,
        extra: Extra = "error",
        extra_column: str | None = None,
        password: Password = None,
        ledger: bool = True,
        timeout: float = messages.TIMEOUT,
    ) -> None:
        driver("psycopg", "postgres")
        from forebay.sinks.sql.postgres.backend import PostgresBackend

        target = check_target(
            table, key, on_conflict, add, newer, create=create, extra=extra, extra_column=extra_column
        )
        place = {"dest": url, "table": table} | ({"schema": schema} if schema else {})
        schema, table = split_name(table, schema)
        if any(len(name.encode(errors="replace")) > LONGEST_POSTGRES_NAME for name in (table, schema or "")):
            raise ValueError(
                f"PostgreSQL keeps only the first {LONGEST_POSTGRES_NAME} bytes of a name, so two tables "
                "could become one; give a shorter name"
            )
        timeout = messages.check_timeout(timeout)
        url = _for_libpq(url)
        given = _settings(url)

        # These notice a server that has vanished. The URL may overrule them.
        defaults = {
            "application_name": os.environ.get("PGAPPNAME", "forebay"),
            "connect_timeout": math.ceil(min(timeout, 10)),
            "keepalives_idle": 30,
        }
        settings = defaults | given | {"client_encoding": "UTF8"}
        connect = partial(PostgresBackend, Login(url, settings, password), schema, timeout)
        name = f"postgresql://{_place(given)}/{f'{schema}.' if schema else ''}{table}"
        super().__init__(name, place, connect, replace(target, table=table), ledger)


def _for_libpq(url: str) -> str:
    parts = URL(url)
    if parts.scheme.partition("+")[0] not in ("postgresql", "postgres"):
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
    # Raised out here, so that the driver's error is not its context.
    raise ValueError(f"the URL is malformed ({problem}); {URL_REMEDY}")


def _place(given: dict[str, str]) -> str:
    """The server and database, as libpq will choose them."""

    def setting(name: str, variable: str) -> str | None:
        return given.get(name) or os.environ.get(variable)

    host = setting("host", "PGHOST") or setting("hostaddr", "PGHOSTADDR") or setting("service", "PGSERVICE")
    database = setting("dbname", "PGDATABASE") or setting("user", "PGUSER")
    return f"{host or ''}:{setting('port', 'PGPORT') or 5432}/{database or ''}"
