"""What a sink needs to reach its destination: the driver, a safely parsed URL, and a connection pool."""

from __future__ import annotations

import atexit
import importlib
import os
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import methodcaller
from typing import Any, Generic, TypeVar
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

C = TypeVar("C")

URL_REMEDY = (
    "write scheme://user:password@host:port/path, and percent-encode the user, the password and any other @ "
    "or #: / is %2F, ? is %3F, # is %23, @ is %40, & is %26 and % is %25"
)

_HOSTS = re.compile(r"(?:(?:\[[^\]]*\]|[^:,\[\]]*)(?::\d*)?(?:,|$))*")
SECRET_NAME = re.compile(r"pass|pwd|secret|token|key|auth|credential|sig", re.IGNORECASE)
_AFTER_PASSWORD = re.compile(r"(?:pass|pwd|secret)[^&=]*=[^&]*&(.*)", re.IGNORECASE)


def driver(module: str, extra: str) -> Any:
    """Import a driver, or raise an `ImportError` that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"cannot import {module} ({error}); install forebay's {extra} extra: "
            f'pip install ".[{extra}]" in a clone'
        ) from error


def split_url(url: str) -> SplitResult:
    """Like `urlsplit`, but refuses a URL in which part of a password could pass for something else.

    Every sink and source parses its URL here first, so that the host and path are known to hold no password.
    """
    if not isinstance(url, str):
        raise ValueError(f"the URL is a {type(url).__name__}; give it as text")
    with suppress(ValueError):  # its message would quote the URL
        parts = urlsplit(url)
        # A / ? or # in a password ends the login early, and the @ then turns up further on. In a query, a #
        # or & cuts a password short. Only HTTP has a use for a parameter with no value.
        bare = any("=" not in pair for pair in parts.query.split("&") if pair)
        stray = (
            "@" in parts.path + parts.query or "#" in url or (bare and not parts.scheme.startswith("http"))
        )
        if "://" in url and not stray and _HOSTS.fullmatch(parts.netloc.rpartition("@")[2]):
            return parts
    raise ValueError(f"the URL is malformed or ambiguous; {URL_REMEDY}")


def local_path(scheme: str, rest: str) -> str:
    """The path in a URL such as `sqlite:///app.db`, given what follows its `://`."""
    host, _, path = rest.partition("/")
    if host or not path:
        raise ValueError(f"a {scheme}:// URL names a path, after three slashes; write {scheme}:///PATH")
    if "?" in path:
        raise ValueError(f"a {scheme}:// URL takes no parameters; remove them, or write a ? in a name as %3F")
    return unquote(f"/{path}" if scheme == "file" else path)


def redact(url: str) -> str:
    """`url` without its user, password and query, for names and messages."""
    parts = split_url(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def scrub(text: object, url: str) -> str:
    """A driver's message on one line, less any secret that it repeats from `url`."""
    # An unescaped & in a password turns its rest into more parameters, which a driver then names.
    after_password = _AFTER_PASSWORD.search(split_url(url).query)
    doubtful = re.split("[&=]", after_password[1]) if after_password else []
    return hide(str(text).replace(url, redact(url)), [*secrets_in(url), *doubtful])


def secrets_in(url: str) -> list[str]:
    """The password of `url`, and the value of each parameter whose name suggests a secret."""
    parts = split_url(url)
    pairs = (pair.partition("=") for pair in parts.query.split("&"))
    return [parts.password or "", *(value for name, _, value in pairs if SECRET_NAME.search(name))]


def hide(text: object, secrets: Iterable[str]) -> str:
    """`text` on one line, with *** for each of `secrets`, whether it is percent-encoded there or not."""
    spellings = {spell(secret) for secret in secrets if secret for spell in (str, unquote, unquote_plus)}
    clean = str(text)
    for secret in sorted(spellings, key=len, reverse=True):
        # A short secret is replaced only as a whole word. Inside other words, the gaps would reveal it.
        edge = r"\b" if len(secret) < 6 and secret.isalnum() else ""
        clean = re.sub(edge + re.escape(secret) + edge, "***", clean)
    return " ".join(clean.split())


# Every open connection, by the pid that opened it. This reference keeps a forked child from collecting its
# parent's connections: a driver's destructor would end the session on the socket that the two share.
_open: dict[tuple[int, int], object] = {}


@atexit.register
def _leak_inherited_connections() -> None:
    """Keep the parent's connections from being destroyed when a forked child exits."""
    if inherited := [connection for (pid, _), connection in _open.copy().items() if pid != os.getpid()]:
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class Connections(Generic[C]):
    """A pool that owns a sink's connections, and opens them as needed. It is safe from any thread.

    Each connection is lent to one caller at a time. A forked child opens connections of its own.

    Args:
        connect: Opens one.
        disconnect: Closes one. What it raises is ignored.
        reusable: Whether one may be lent again after its borrower raised. By default it is closed.
    """

    def __init__(
        self,
        connect: Callable[[], C],
        disconnect: Callable[[C], object] = methodcaller("close"),
        reusable: Callable[[C, BaseException], bool] | None = None,
    ) -> None:
        self._connect = connect
        self._disconnect = disconnect
        self._reusable = reusable
        # Only single list and dict operations touch this, so there is no lock for a fork to inherit.
        self._idle: dict[int, list[C]] = {}
        weakref.finalize(self, _close_idle, self._idle, disconnect).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Connections, (self._connect, self._disconnect, self._reusable)

    @contextmanager
    def borrow(self) -> Iterator[C]:
        pid = os.getpid()
        idle = self._idle.setdefault(pid, [])
        connection = _take(idle)
        if connection is None:
            connection = self._connect()
            _open[pid, id(connection)] = connection
        keep = False
        try:
            yield connection
            keep = True
        except BaseException as error:
            keep = self._reusable is not None and self._reusable(connection, error)
            raise
        finally:
            if keep:
                idle.append(connection)
            elif pid == os.getpid():
                _close(connection, self._disconnect)

    def close(self) -> None:
        """Close this process's connections that are not lent out. A later `borrow` opens another."""
        _close_idle(self._idle, self._disconnect)


def _take(idle: list[C]) -> C | None:
    try:
        return idle.pop()
    except IndexError:
        return None


def _close_idle(idle: dict[int, list[C]], disconnect: Callable[[C], object]) -> None:
    while (connection := _take(idle.get(os.getpid(), []))) is not None:
        _close(connection, disconnect)


def _close(connection: C, disconnect: Callable[[C], object]) -> None:
    with suppress(Exception):
        disconnect(connection)
    _open.pop((os.getpid(), id(connection)), None)
