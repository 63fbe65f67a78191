"""A parsed URL that knows which of its parts are secret, and the forms in which it may leave the process.

    form          for                                      leaves out
    `server`      the start of a sink's name               the login, path and query
    `name()`      a whole name, or a URL within a message  the login, and hashes what else may be secret
    `storable()`  opening the destination again later      the password; None if anything else may be secret
    `scrub(text)` a driver's message                       each of `secrets`

Names are stored in users' folders and ledgers, so `server` and `name` must never change for any URL.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, unquote_plus, urlsplit

URL_REMEDY = (
    "write scheme://user:password@host:port/path, and percent-encode the user, the password and any other @ "
    "or #: / is %2F, ? is %3F, # is %23, @ is %40, & is %26 and % is %25"
)
MAY_HOLD_A_SECRET = re.compile(r":.*@|:/.*\?|https?://[^/]*/.", re.DOTALL | re.IGNORECASE)
"""For text that may be a URL too badly mistyped to parse."""

_PARTS = re.compile(r"([\w+.:-]+)://([^/?#]*)([^?#]*)\??(.*)", re.DOTALL)
_IGNORED = re.compile(r"^[\0- ]+|[\t\r\n]")  # as by `urlsplit`, and so by most drivers
_HOSTS = re.compile(r"(?:(?:\[[^\]]*\]|[^:,\[\]]*)(?::\d*)?(?:,|$))*")

# Kinds of parameter, by name.
_SECRET = re.compile(r"pass|pwd|secret|token|key|auth|credential|sig", re.IGNORECASE)
_LOGIN_OR_TUNING = re.compile(
    rf"{_SECRET.pattern}|user|cred|ssl|tls|timeout|keepalive|application_name|charset", re.IGNORECASE
)
_HARMLESS = re.compile(
    r"(host|hostaddr|port|dbname|user|service|passfile|unix_socket|charset|db|secure|application_name"
    r"|\w*timeout|target_session_attrs|channel_binding"
    r"|ssl|ssl_?(mode|cert|key|ca|rootcert|crl|verify_\w+)"
    r"|format|pipeline|refresh|require_alias|wait_for_active_shards)=.*"
    r"|endpoint_url=https?://[\w.:-]+/?"
)
_AFTER_PASSWORD = re.compile(r"(?:pass|pwd|secret)[^&=]*=[^&]*&(.*)", re.IGNORECASE)


class URL:
    """The parts of a URL, still percent-encoded. A part that is missing is empty.

    Args:
        strict: Raise `ValueError` if part of a password could pass for a host, a path or a parameter.
            Without it any text is taken, and only `name` is safe to show.

    Attributes:
        base_scheme: The scheme without a `+driver`.
        netloc: The login and the hosts.
        hosts: With their ports. Some drivers take several, separated by commas.
        password: None if the login has no colon.
        parameters: The query's, each as `name=value`.
    """

    def __init__(self, text: str, *, strict: bool = True) -> None:
        if not isinstance(text, str):
            raise ValueError(f"the URL is a {type(text).__name__}; give it as text")
        self._text = _IGNORED.sub("", text) if strict else text
        parts = _PARTS.fullmatch(self._text)
        scheme, self.netloc, self.path, self.query = parts.groups("") if parts else ("", "", "", "")
        self.login, _, self.hosts = self.netloc.rpartition("@")
        self.scheme = scheme.lower()
        self.base_scheme = self.scheme.partition("+")[0]
        self.server = f"{self.scheme}://{self.hosts}"
        self.user, colon, password = self.login.partition(":")
        self.password = password if colon else None
        self.parameters = [each for each in self.query.split("&") if each]
        # An unescaped / ? or # in a password ends the login early, and the @ then turns up further on.
        self._has_stray_at = "@" in self.path + self.query
        if strict and not self._is_clear():
            raise ValueError(f"the URL is malformed or ambiguous; {URL_REMEDY}")

    def _is_clear(self) -> bool:
        try:
            urlsplit(self._text)
        except ValueError:  # Its message would quote the URL.
            return False
        # In a query, a # or & cuts a password short. Only HTTP has a use for a parameter with no value.
        bare = any("=" not in each for each in self.parameters) and not self.scheme.startswith("http")
        doubtful = self._has_stray_at or bare or "#" in self._text
        return bool(self.scheme and not doubtful and _HOSTS.fullmatch(self.hosts))

    @property
    def address(self) -> SplitResult:
        """For the `hostname` and `port` of a URL with one host."""
        return urlsplit(f"//{self.hosts}")

    def options(self) -> dict[str, str]:
        """The query's parameters, decoded. A parameter with an empty value is left out."""
        return dict(parse_qsl(self.query))

    @property
    def secrets(self) -> list[str]:
        """The password, and the value of each parameter whose name suggests a secret."""
        pairs = (each.partition("=") for each in self.parameters)
        return [self.password or "", *(value for name, _, value in pairs if _SECRET.search(name))]

    def name(self, *, database: bool = False) -> str:
        """A name that is safe to show, such as `https://host/~3f2a9c0b71de`.

        The login and the query are left out, and so is the path of an HTTP URL. A hash of them takes their
        place, so that two endpoints never share a name. The hash never covers the login's password, which
        could be guessed from it. For a database it covers no part of the login, since that changes while the
        destination stays the same.

        Args:
            database: An HTTP URL leads to a database. Any other scheme is always taken for one.
        """
        if not self.scheme:
            return _hash(self._text)
        if self.hosts and self._has_stray_at:
            return f"{self.scheme}://{_hash(self._text)}"
        is_http = self.scheme.rpartition(":")[2] in ("http", "https")
        user, path, query = self.user, self.path, self.query  # Many HTTP services choose the account by user.
        if database or not is_http:
            kept = [each for each in query.split("&") if not _LOGIN_OR_TUNING.search(each.partition("=")[0])]
            user, query = "", "&".join(sorted(kept))
        if is_http and (user or query or path not in ("", "/")):
            return f"{self.server}/{_hash(f'{user}@{path}?{query}')}"
        return f"{self.server}{path}?{_hash(query)}" if query else self.server + path

    def storable(self) -> str | None:
        """The URL without its password, since drivers have other places to find one.

        None if anything else in it may be secret: without that part, it could lead somewhere else.
        """
        # Only a password that comes last is known to end there. What follows one could be part of it.
        query = re.sub(r"(^|&)password=[^&]*$", "", "&".join(self.parameters))
        user_is_token = self.password is None and not self.scheme.startswith(("postgres", "mysql", "mariadb"))
        if (
            (query and not all(map(_HARMLESS.fullmatch, query.split("&"))))
            or ("http" in self.scheme and (self.login or self.path.strip("/")))
            or (self.user and user_is_token)
        ):
            return None
        return f"{self.scheme}://{self.user}{self.user and '@'}{self.hosts}{self.path}{query and '?'}{query}"

    def scrub(self, text: object, more: Iterable[str] = ()) -> str:
        """A driver's message on one line, less any of this URL's secrets, or of `more`, that it repeats."""
        # An unescaped & in a password turns its rest into more parameters, which a driver then names.
        after_password = _AFTER_PASSWORD.search(self.query)
        doubtful = re.split("[&=]", after_password[1]) if after_password else []
        return hide(str(text).replace(self._text, self.server + self.path), [*self.secrets, *doubtful, *more])


def secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    """Of a driver's `options`, nested or not, the values whose names suggest a secret."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif _SECRET.search(name) and isinstance(value, str | int) and not isinstance(value, bool):
            yield str(value)


def hide(text: object, secrets: Iterable[str]) -> str:
    """`text` on one line, with *** for each of `secrets`, whether it is percent-encoded there or not."""
    spellings = {spell(secret) for secret in secrets if secret for spell in (str, unquote, unquote_plus)}
    clean = str(text)
    for secret in sorted(spellings, key=len, reverse=True):
        # A short secret is replaced only as a whole word. Inside other words, the gaps would reveal it.
        edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""
        clean = re.sub(edge + re.escape(secret) + edge, "***", clean)
    return " ".join(clean.split())


def _hash(text: str) -> str:
    return "~" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
