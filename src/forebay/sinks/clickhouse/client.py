"""Opening a clickhouse-connect client from a URL."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote

from forebay.errors import Broken
from forebay.model.url import URL
from forebay.sinks.connections import driver

_TLS_SCHEMES = {"clickhouses", "clickhouse+https", "clickhousedb+https", "https"}
_TLS_OPTIONS = {"verify", "ca_cert", "client_cert", "client_cert_key", "server_host_name", "tls_mode"}
_NO = ("false", "0", "no")


def client_options(url: str, timeout: float) -> dict[str, Any]:
    """The arguments for `get_client`. Any mention of TLS turns it on, unless the URL says `secure=false`.

    Raises:
        ValueError: The URL is malformed.
    """
    parts = URL(url)
    if not parts.address.hostname:
        raise ValueError("the URL names no host; write clickhouse://user:password@host:8123/database")
    query = parts.options()
    # The driver takes any word that it does not know, such as a path, to mean "do not verify".
    if query.get("verify", "true").lower() not in ("true", "1", "yes", "proxy", *_NO):
        raise ValueError("the URL's verify must be true or false; give a certificate's path as ca_cert")
    secure = query.pop("secure", str(not _TLS_OPTIONS.isdisjoint(query))).lower() not in _NO
    secure |= "https" in (query.pop("protocol", ""), query.pop("interface", ""))
    seconds = max(1, round(timeout))
    options: dict[str, Any] = {
        "host": parts.address.hostname,
        "port": parts.address.port,
        "username": unquote(parts.user) or None,
        "password": unquote(parts.password or ""),
        "database": unquote(parts.path.strip("/")) or None,
        "secure": secure or parts.scheme in _TLS_SCHEMES,
        "connect_timeout": seconds,
        "send_receive_timeout": seconds,
    }
    return options | query


def open_client(url: str, options: dict[str, Any]) -> Any:
    """A connected client that never retries by itself."""
    # The default pool is shared by every client, and with a forked child.
    ours = {"dedicated_pool": True, "autogenerate_session_id": False, "query_retries": 0}
    try:
        client = driver("clickhouse_connect", "clickhouse").get_client(**options | ours)
    except TypeError as error:
        message = "the URL's query has an option that clickhouse-connect does not know"
        raise Broken(message, detail=URL(url).scrub(error)) from None
    client.http_retries = False  # this also stops redirects, which can turn the insert into a GET
    return client
