"""The one rule for text that leaves the process in logs, metrics, status files and names.

Such text holds nothing from an item, from a URL's credentials, from an HTTP URL's path or query, or from an
exception message that forebay did not write. Error classes, codes and column names may be shown.
`forebay.model.url` applies the rule to URLs.
"""

from __future__ import annotations

import errno
import os
import re
import traceback
from collections.abc import Iterator

from forebay.errors import Broken, ForebayError, SinkError
from forebay.recognition import databases, recognize
from forebay.recognition.attributes import message, wrapped

_LONGEST_TEXT = 2000
_MOST_CAUSES = 20
_CODE = re.compile(r"[\w.-]{1,40}")
_LIBRARY_FILE = re.compile(r"-packages/|/lib/python3|<frozen ")


def public_text(error: BaseException) -> str:
    """What a log may say of `error`. It begins with the error's class, and never raises.

    A message that forebay wrote is shown whole. Any other is replaced by where the error was raised and what
    is known of it, as in `ConnectionError at app.py:12: cannot connect, ECONNREFUSED (Connection refused)`.
    """
    name = type(error).__name__
    try:
        if _is_own(error):
            return f"{name}: {error}".removesuffix(": ")
        return f"{name}{_raised_at(error)}: {', '.join(dict.fromkeys(_facts(error)))}".removesuffix(": ")
    except Exception:
        return name


def _is_own(error: BaseException) -> bool:
    """Whether forebay wrote the message. Users raise forebay's classes too, and so do the test sinks."""
    module = error._created_in if isinstance(error, ForebayError) else ""
    return module.startswith("forebay.") and not module.startswith("forebay.testing")


def _raised_at(error: BaseException) -> str:
    """The last line of the application that the error passed through, or else the first of a library."""
    places = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not str(frame.f_globals.get("__name__")).startswith("forebay.")
    ]
    in_application = [place for place in places if not _LIBRARY_FILE.search(place)]
    return in_application[-1] if in_application else "".join(places[:1])


def _facts(error: BaseException) -> Iterator[str]:
    meaning = recognize(error)
    if meaning is not None and _is_own(meaning) and str(meaning):
        yield str(meaning)
    elif meaning is not None and meaning.code is not None and _CODE.fullmatch(str(meaning.code)):
        yield f"code {meaning.code}"
    causes = _causes(error)
    for cause in causes:
        if meaning is None and (code := databases.code_of(cause)):
            yield code.label
        if column := databases.column_of(cause):
            yield f'column "{column}"'
    root = causes[-1]
    number = root.errno if isinstance(root, OSError) and type(root).__module__ == "builtins" else None
    if number is not None and number in errno.errorcode:
        yield f"{errno.errorcode[number]} ({os.strerror(number)})"
    elif type(root).__name__ != type(error).__name__:
        yield f"caused by {type(root).__name__}"


def _causes(error: BaseException) -> list[BaseException]:
    """`error`, the error that it wraps, and so on."""
    chain = [error]
    while len(chain) < _MOST_CAUSES:
        last = chain[-1]
        members = last.exceptions if isinstance(last, BaseExceptionGroup) else ()
        inner = next(wrapped(last), members[0] if members else None)
        if inner is None:
            break
        chain.append(inner)
    return chain


def full_text(error: BaseException) -> str:
    """All that `error` says, even if its `__str__` is broken. Only for dead letters and `last_error`."""
    detail = error.detail if isinstance(error, SinkError) else ""
    if isinstance(error, BaseExceptionGroup):  # its own message only counts its members
        members = (cause for cause in _causes(error) if not isinstance(cause, BaseExceptionGroup))
        detail = next(map(full_text, members), "")
    text = message(error)
    # The message of a `Broken` is a sentence for the user, which the name of its class adds nothing to.
    name = "" if type(error) is Broken and text else type(error).__name__
    return ": ".join(str(part)[:_LONGEST_TEXT] for part in (name, text, detail) if part)
