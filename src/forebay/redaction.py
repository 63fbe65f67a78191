"""The one rule for text that leaves the process in logs, metrics, status files and names.

Such text holds nothing from an item, from a URL's credentials, from an HTTP URL's path or query, or from an
exception message that forebay did not write. Error classes, codes and column names may be shown.
"""

from __future__ import annotations

import hashlib
import re
import traceback

from forebay.errors import ForebayError, SinkError

_LONGEST_TEXT = 2000

_URL = re.compile(
    r"(?P<scheme>[\w+.:-]+)://(?:(?P<login>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<path>[^?#]*)\??(?P<query>.*)", re.S
)
# Parameters that say who connects to a database, or how, and not which database it is.
_LOGIN_OR_TUNING = re.compile(
    r"user|pass|pwd|secret|token|key|auth|cred|sig|ssl|tls|timeout|keepalive|application_name|charset", re.I
)


def public_url(url: str, *, database: bool = False) -> str:
    """`url` as a name that is safe to show, such as `https://host/~3f2a9c0b71de`.

    The login and the query are left out, and so is the path of an HTTP URL. A hash of them takes their
    place, so that two endpoints never share a name. It never covers the login's password, which could be
    guessed from it. For a database it covers no part of the login, since that changes while the
    destination stays the same.

    Args:
        database: An HTTP URL leads to a database. Any other scheme is always taken for one.
    """
    parts = _URL.fullmatch(url)
    if parts is None:
        return _hash(url)
    scheme, login, host, path, query = parts.groups("")
    scheme = scheme.lower()
    if host and "@" in path + query:  # An unescaped / ? or # in a password makes part of it look like a host.
        return f"{scheme}://{_hash(url)}"
    is_http = scheme.rpartition(":")[2] in ("http", "https")
    user = login.partition(":")[0]  # Many HTTP services choose the account by it.
    if database or not is_http:
        kept = [pair for pair in query.split("&") if not _LOGIN_OR_TUNING.search(pair.partition("=")[0])]
        user, query = "", "&".join(sorted(kept))
    if is_http and (user or query or path not in ("", "/")):
        return f"{scheme}://{host}/{_hash(f'{user}@{path}?{query}')}"
    return f"{scheme}://{host}{path}?{_hash(query)}" if query else f"{scheme}://{host}{path}"


def _hash(text: str) -> str:
    return "~" + hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]


def public_text(error: BaseException) -> str:
    """What a log may say of `error`: forebay's own message, or else the class and where it was raised."""
    name, frames = type(error).__name__, list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return name
    frame, line = frames[-1]
    module = str(frame.f_globals.get("__name__"))
    if isinstance(error, ForebayError) and module.startswith("forebay.") and ".testing." not in module:
        return f"{name}: {error}"
    return f"{name} at {frame.f_code.co_filename}:{line}"


def full_text(error: BaseException) -> str:
    """All that `error` says, even if its `__str__` is broken. Only for dead letters and `last_error`."""
    try:
        message = str(error)
    except Exception:
        message = ""
    detail = error.detail if isinstance(error, SinkError) else ""
    return ": ".join(str(part)[:_LONGEST_TEXT] for part in (type(error).__name__, message, detail) if part)
