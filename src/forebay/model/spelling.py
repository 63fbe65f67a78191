"""Names an option in a message as its reader would give it: `create=True` in code, `--create` in a shell.

The choice is made as the message is written. By the time that a command shows the message, it is only text
in a log record, in `Stats.last_error` or in a dead letter, mixed with users' own text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Not a context variable, because workers write messages on threads of their own.
_speller: Callable[[str], str] = str


def spell(argument: str) -> str:
    """`argument`, such as `max_wait`, `key=` or `extra="ignore"`, or the running command's flag for it.

    Call it when the error is raised. A constant made at import would keep one spelling.
    """
    return _speller(argument)


@contextmanager
def spelled_by(speller: Callable[[str], str]) -> Iterator[None]:
    """Have `speller` answer for `spell`, on every thread."""
    global _speller
    before, _speller = _speller, speller
    try:
        yield
    finally:
        _speller = before
