"""Rows into a MySQL or MariaDB table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Unpack
from urllib.parse import unquote, unquote_to_bytes

from forebay.model.traits import built_in
from forebay.model.url import URL
from forebay.sinks import messages
from forebay.sinks.connections import driver
from forebay.sinks.sql.backend import Backend
from forebay.sinks.sql.connector import Connector
from forebay.sinks.sql.driver.login import Login, Password, locate
from forebay.sinks.sql.driver.sink import DriverSink
from forebay.sinks.sql.target import JSONTextOptions, check_target
from forebay.values import BOOLEANS


def _flag(text: str) -> bool:
    return (BOOLEANS | {"0": False, "1": True})[text.lower()]


_PARAMETERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["unix_socket", "ssl_ca", "ssl_cert", "ssl_key", "ssl_key_password", "charset"], str),
    **dict.fromkeys(["ssl_disabled", "ssl_verify_cert", "ssl_verify_identity"], _flag),
    "connect_timeout": int,
}


class MySQLConnector(Connector):
    """Its `schema` is the URL's database or, if the URL names none, the one given."""

    def __init__(
        self,
        url: str,
        password: Password = None,
        timeout: float = messages.TIMEOUT,
        schema: str | None = None,
    ) -> None:
        driver("pymysql", "mysql")
        self._timeout = messages.check_timeout(timeout)
        settings: dict[str, Any] = {"connect_timeout": min(self._timeout, 10)} | _settings(url)
        self.schema: str = settings["database"] or schema or ""
        if not self.schema:
            raise ValueError('neither the URL nor the table names a database; end the URL with "/database"')
        self._login = Login(url, settings, password)
        self.server = "mysql://" + (settings.get("unix_socket") or f"{settings['host']}:{settings['port']}")
        self.name = f"{self.server}/{self.schema}"

    def identity(self) -> object:
        return self._login.identity()

    def connect(self) -> Backend:
        from forebay.sinks.sql.mysql.backend import MySQLBackend

        return MySQLBackend(self._login, self.schema, self._timeout)


@built_in
class MySQL(DriverSink):
    """Writes mappings or records as rows, each batch in one transaction, exactly once.

    Its sessions are strict whatever the server's mode, and it refuses a table that cannot roll back.

    Args:
        url: `mysql://user:password@host:port/database`. It may have PyMySQL's `unix_socket`,
            `connect_timeout` and `ssl_*` parameters. The connection's character set is always utf8mb4.
        table: `name` or `database.name`. With `schema`, which names the database, a dot is just a dot.
        password: Replaces the URL's. A function is called for each new connection.
        timeout: The most seconds to wait for a lock or a reply.
        options: `create`, `key`, `on_conflict` and the others that `JSONTextOptions` lists.
    """

    connector_class = MySQLConnector

    def __init__(
        self,
        url: str,
        table: str,
        *,
        schema: str | None = None,
        password: Password = None,
        timeout: float = messages.TIMEOUT,
        **options: Unpack[JSONTextOptions],
    ) -> None:
        place, schema, target = locate(url, check_target(table, options, JSONTextOptions), schema)
        connector = MySQLConnector(url, password, timeout, schema)
        from forebay.sinks.sql.mysql.table import MySQLTable

        schema = schema or connector.schema
        name = f"{connector.server}/{schema}/{target.table}"
        super().__init__(name, place, connector, target, partial(MySQLTable, schema))


def _settings(url: str) -> dict[str, Any]:
    parts = URL(url)
    if parts.base_scheme not in ("mysql", "mariadb"):
        raise ValueError("the URL must begin with mysql:// or mariadb://")
    settings: dict[str, Any] = {
        "host": parts.address.hostname or "localhost",
        "port": parts.address.port or 3306,
        "user": unquote(parts.user) or None,
        "password": unquote_to_bytes(parts.password or ""),  # PyMySQL would encode text as Latin-1
        "database": unquote(parts.path.removeprefix("/")) or None,
    }
    for name, text in parts.options().items():
        if name not in _PARAMETERS:
            raise ValueError(f"the URL has an unknown parameter; those known are {', '.join(_PARAMETERS)}")
        try:
            settings[name] = _PARAMETERS[name](text)
        except (KeyError, ValueError):
            raise ValueError(f"the URL's {name} must be a whole number, or true or false") from None
    return settings | {"charset": "utf8mb4"}
