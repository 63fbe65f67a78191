"""Rows into a MySQL or MariaDB table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote, unquote_to_bytes

from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.sinks import messages
from forebay.sinks.connections import driver
from forebay.sinks.sql.server import Login, Password, split_name
from forebay.sinks.sql.sink import SQLSink
from forebay.sinks.sql.target import Extra, Names, OnConflict, check_target


def _flag(text: str) -> bool:
    return ["false", "true", "0", "1", "no", "yes", "off", "on"].index(text.lower()) % 2 == 1


_PARAMETERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password", "charset"], str),
    **dict.fromkeys(["ssl_disabled", "ssl_verify_cert", "ssl_verify_identity"], _flag),
    "connect_timeout": int,
}


@built_in
class MySQL(SQLSink):
    """Writes mappings or records as rows, each batch in one transaction, exactly once.

    Its sessions are strict whatever the server's mode, and it refuses a table that cannot roll back.

    Args:
        url: `mysql://user:password@host:port/database`. It may have PyMySQL's `unix_socket`,
            `connect_timeout` and `ssl_*` parameters. The connection's character set is always utf8mb4.
        table: `name` or `database.name`. With `schema`, which names the database, a dot is just a dot.
        create: Make the table, add columns as keys appear, widen those columns, and make `key` unique.
        key: The column, or tuple of columns, on which rows conflict.
        on_conflict: Whether such a row is a bad item (`"error"`), is skipped (`"ignore"`), or sets the
            columns that it gives on the row that is there (`"update"`).
        add: Columns that an update adds to.
        newer: An update applies only if its value in this column is not older than the table's.
        extra: Whether a key that has no column refuses its row (`"error"`) or is dropped (`"ignore"`).
        extra_column: Keep such keys in this column, as a JSON object.
        json_text: A `str` for MariaDB's `JSON` type is JSON text. If False, it is a JSON string.
        password: Replaces the URL's. A function is called for each new connection.
        ledger: Record progress in `forebay_ledger`, so that a resent item is not written twice.
        timeout: The most seconds to wait for a lock or a reply.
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
        json_text: bool = True,
        password: Password = None,
        ledger: bool = True,
        timeout: float = messages.TIMEOUT,
    ) -> None:
        driver("pymysql", "mysql")
        from forebay.sinks.sql.mysql.backend import MySQLBackend

        target = check_target(
            table,
            key,
            on_conflict,
            add,
            newer,
            create=create,
            extra=extra,
            extra_column=extra_column,
            json_text=json_text,
        )
        place = {"dest": url, "table": table} | ({"schema": schema} if schema else {})
        schema, table = split_name(table, schema)
        timeout = messages.check_timeout(timeout)
        settings: dict[str, Any] = {"connect_timeout": min(timeout, 10)} | _settings(url)
        database = schema or settings["database"]
        if not database:
            raise ValueError('neither the URL nor the table names a database; end the URL with "/database"')
        server = settings.get("unix_socket") or f"{settings['host']}:{settings['port']}"
        connect = partial(MySQLBackend, Login(url, settings, password), database, timeout)
        super().__init__(
            f"mysql://{server}/{database}/{table}", place, connect, replace(target, table=table), ledger
        )


def _settings(url: str) -> dict[str, Any]:
    parts = URL(url)
    if parts.scheme.partition("+")[0] not in ("mysql", "mariadb"):
        raise ValueError("the URL must begin with mysql:// or mariadb://")
    settings: dict[str, Any] = {
        "host": parts.address.hostname or "localhost",
        "port": parts.address.port or 3306,
        "user": unquote(parts.user) or None,
        "password": unquote_to_bytes(parts.password or ""),  # PyMySQL would encode text as Latin-1
        "database": unquote(parts.path.removeprefix("/")) or None,
    }
    for name, text in parse_qsl(parts.query):
        if name not in _PARAMETERS:
            raise ValueError(f"the URL has an unknown parameter; those known are {', '.join(_PARAMETERS)}")
        try:
            settings[name] = _PARAMETERS[name](text)
        except ValueError:
            raise ValueError(f"the URL's {name} must be a whole number, or true or false") from None
    return settings | {"charset": "utf8mb4"}
