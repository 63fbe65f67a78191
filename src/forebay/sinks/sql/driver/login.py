"""Where a server's table is, and how to log in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from forebay.errors import Broken, Unavailable
from forebay.model.url import URL
from forebay.redaction import full_text
from forebay.sinks.sql.target import Target

Password: TypeAlias = str | Callable[[], str] | None

GRACE = 2.0
"""Seconds by which the server's own timeout comes first, since that leaves no doubt about the outcome."""


@dataclass(frozen=True)
class Login:
    """How to connect: the driver's settings from `url`, and a password that replaces the URL's."""

    url: str = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    password: Password = field(repr=False)

    def __post_init__(self) -> None:
        if not (self.password is None or isinstance(self.password, str) or callable(self.password)):
            raise ValueError("password must be text, or a function that takes no arguments and gives text")

    def identity(self) -> dict[str, Any]:
        """The settings that can decide which tables a connection reaches."""
        return {name: v for name, v in self.settings.items() if name not in ("password", "connect_timeout")}

    def current_password(self) -> str | None:
        if not callable(self.password):
            return self.password
        try:
            password = self.password()
        except Exception as error:  # most likely a secret store is out of reach
            message = f"the password function raised {type(error).__name__}"
            raise Unavailable(message, detail=full_text(error)) from None
        if not isinstance(password, str):
            raise Broken(f"the password function gave a value of type {type(password).__name__}, not text")
        return password

    def scrubbed(self, error: Exception, password: str | None) -> str:
        """A driver's message, less any password that it repeats."""
        return URL(self.url).scrub(error, [password or ""])


def locate(url: str, target: Target, schema: str | None) -> tuple[dict[str, Any], str | None, Target]:
    """The arguments that say where the table is, its schema, and `target` with the table's bare name.

    A dot parts the schema from the table, unless the schema is given apart.
    """
    table = target.table
    place = {"dest": url, "table": table} | ({"schema": schema} if schema else {})
    if schema is None and "." in table:
        schema, table = table.split(".", 1)
    if not table or not (schema is None or (isinstance(schema, str) and schema and schema.isprintable())):
        raise ValueError('the table or its schema has no name; write "events" or "schema.events"')
    return place, schema, replace(target, table=table)
