"""Where a NATS sink or source connects and how, and what nats-py's errors mean."""

from __future__ import annotations

import asyncio
import random
import re
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from forebay.errors import Broken, Unavailable
from forebay.model.url import URL, hide, secrets_in
from forebay.sinks.connections import driver

_NKEYS_OPTIONS = ("user_credentials", "nkeys_seed", "nkeys_seed_str")
_FIRST_TO_INSIST_ON_TLS = (2, 17)
"""Earlier versions of nats-py carry on in plain text if the server does not ask for TLS."""
_SECONDS_TO_CLOSE = 1.0


class NATSEndpoint:
    """The checked arguments of a sink or a source. It holds no connection.

    Attributes:
        name: The URL and the subject, without credentials.
        servers: A URL for each host.
        options: For `nats.connect`, with the URL's login, whose percent-encoding the driver would not undo.
    """

    def __init__(self, url: str, subject: str, options: Mapping[str, Any] | None) -> None:
        driver("nats", "nats")
        parts = URL(url)
        if parts.scheme not in ("nats", "tls") or not parts.hosts or parts.path.strip("/") or parts.query:
            raise ValueError("the URL must be nats://host:port, with the subject given apart")
        self.name = f"{parts.server}/{subject}"
        self.options: dict[str, Any] = {}
        if parts.password is not None:
            self.options = {"user": unquote(parts.user), "password": unquote(parts.password)}
        elif parts.user:
            self.options = {"token": unquote(parts.user)}
        self.options |= options or {}
        secure = parts.scheme == "tls" or self.options.get("tls") or self.options.get("tls_hostname")
        self.servers = [f"{'tls' if secure else 'nats'}://{host}" for host in parts.hosts.split(",")]
        if secure:
            _require_driver_that_insists_on_tls()
        if any(map(self.options.get, _NKEYS_OPTIONS)):
            driver("nkeys", "nats")

    async def connect(self, timeout: float, on_failure: Callable[[Exception], None]) -> Any:
        """A client of the first server that takes the login. It never reconnects: its owner makes another.

        Args:
            timeout: Seconds for each server.
            on_failure: Gets each error of the open connection, and one when the connection closes.

        Raises:
            Broken, Unavailable: No server took the login. `Broken` if any of them refused it.
        """
        errors = driver("nats.errors", "nats")
        servers, failures = list(self.servers), []
        if not self.options.get("dont_randomize"):
            random.shuffle(servers)  # spreads clients over the cluster, as the driver does
        for server in servers:
            try:
                return await self._connect_to(server, timeout, on_failure)
            except (errors.Error, OSError, EOFError) as error:
                failures.append(self._connect_failure(error))
        raise next((failure for failure in failures if isinstance(failure, Broken)), failures[-1])

    async def _connect_to(self, server: str, timeout: float, on_failure: Callable[[Exception], None]) -> Any:
        nats = driver("nats", "nats")
        client, opened = nats.NATS(), False

        async def on_error(error: Exception) -> None:
            if not client.is_connected and not client.is_closed:
                raise error  # or the driver would try this server again, for minutes
            if opened:
                on_failure(error)

        async def on_close() -> None:
            if opened:
                on_failure(client.last_error or nats.errors.ConnectionClosedError())

        ours = {"allow_reconnect": False, "error_cb": on_error, "closed_cb": on_close}
        try:
            async with asyncio.timeout(timeout):
                await client.connect(server, **{"connect_timeout": timeout} | self.options | ours)
        except Exception:
            await disconnect(client)
            raise
        opened = True
        return client

    def _connect_failure(self, error: Exception) -> Broken | Unavailable:
        message, detail = f"cannot connect to {self.name}", self._detail(error)
        if isinstance(error, ssl.SSLCertVerificationError):
            return Broken(
                f"{message}: its TLS certificate is not trusted, or is for another host", detail=detail
            )
        if isinstance(error, ssl.SSLError) or type(error).__name__.startswith("SecureConn"):
            return Broken(f"{message} over TLS; check that the server offers it", detail=detail)
        if isinstance(error, OSError) and error.filename:
            return Broken(f"{message}: the file of credentials cannot be read", detail=detail)
        if re.search("authoriz|authenticat|credentials", detail, re.IGNORECASE):
            return Broken(f"{message}: the login was refused; check the credentials", detail=detail)
        return Unavailable(f"{message}: {type(error).__name__}", detail=detail)

    def failure(self, error: Exception, *, maybe_written: bool = False) -> Broken | Unavailable:
        """What an error means on a connection that was open."""
        detail = self._detail(error)
        if "permissions violation" in detail:
            return Broken(f"{self.name}: this user lacks a permission; grant it", detail=detail)
        message = f"no answer from {self.name}: {type(error).__name__}"
        return Unavailable(message, maybe_written=maybe_written, detail=detail)

    def _detail(self, error: Exception) -> str:
        return hide(error, secrets_in(self.options))


async def disconnect(client: Any) -> None:
    """Close a client, whatever its state, without raising."""
    with suppress(Exception):
        async with asyncio.timeout(_SECONDS_TO_CLOSE):
            await client.close()


def _require_driver_that_insists_on_tls() -> None:
    installed = version("nats-py")
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) < _FIRST_TO_INSIST_ON_TLS:
        raise ImportError(f"nats-py {installed} may connect in plain text despite TLS; upgrade it to 2.17")
