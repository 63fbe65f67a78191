"""Parsing a URL so that no password can pass for another part of it, and taking secrets out of text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import SplitResult, unquote, unquote_plus, urlsplit

URL_REMEDY = (
    "write scheme://user:password@host:port/path, and percent-encode the user, the password and any other @ "
    "or #: / is %2F, ? is %3F, # is %23, @ is %40, & is %26 and % is %25"
)

_HOSTS = re.compile(r"(?:(?:\[[^\]]*\]|[^:,\[\]]*)(?::\d*)?(?:,|$))*")
SECRET_NAME = re.compile(r"pass|pwd|secret|token|key|auth|credential|sig", re.IGNORECASE)
_AFTER_PASSWORD = re.compile(r"(?:pass|pwd|secret)[^&=]*=[^&]*&(.*)", re.IGNORECASE)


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
