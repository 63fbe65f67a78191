"""Groups dead letters by the kind of their error, which is its text without the values that it quotes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from forebay.model.dead_letter import Cause

MOST_KINDS_PER_CLASS = 10
"""Past this, the errors of one class must hold values that `_VALUE` misses, and they are one group."""

_VALUE = re.compile(
    r"""
    (?P<kept>\b(?:column|constraint|table|relation|field)\ ["'`][\w.]+["'`]|\b(?:SQLSTATE|answered)\ \w+)
    | ["'`(\[{].*     # A value can hold any quote or bracket, so nothing after the first is trusted.
    | \S*[\d@/]\S*
    """,
    re.VERBOSE,
)
_LONGEST_KIND = 300

_Key = tuple[Cause, str, str]
"""A cause, an error's class, and its kind."""


class Group(NamedTuple):
    """Letters that share a cause and a kind of error. The times are seconds since the epoch.

    Attributes:
        error: That of its oldest letter.
    """

    cause: Cause
    error: str
    letters: int
    first_time: float
    last_time: float


Summary = tuple[int, Cause, str, float]
"""A letter's id, cause, error and time."""


def group_letters(read: Callable[[], Iterable[Summary]], examples: int = 0) -> list[tuple[Group, list[int]]]:
    """The groups, commonest first, each with the ids of its first `examples` letters.

    Args:
        read: Gives the letters, oldest first. It is called twice, so that they need not be held in memory.
    """
    kinds: set[_Key] = set()
    per_class = Counter[tuple[str, str]]()
    for key, _ in _keyed(read()):
        if key not in kinds and per_class[key[:2]] <= MOST_KINDS_PER_CLASS:
            kinds.add(key)
            per_class[key[:2]] += 1

    groups: dict[_Key, tuple[Group, list[int]]] = {}
    for key, (letter_id, cause, error, time) in _keyed(read()):
        if per_class[key[:2]] > MOST_KINDS_PER_CLASS:
            key = (cause, key[1], "")
        old, ids = groups.get(key) or (Group(cause, error, 0, time, time), [])
        if len(ids) < examples:
            ids.append(letter_id)
        times = min(old.first_time, time), max(old.last_time, time)
        groups[key] = Group(cause, old.error, old.letters + 1, *times), ids
    return sorted(groups.values(), key=lambda each: -each[0].letters)


def _keyed(letters: Iterable[Summary]) -> Iterator[tuple[_Key, Summary]]:
    return (((letter[1], *_class_and_kind(letter[2])), letter) for letter in letters)


@lru_cache(maxsize=64)
def _class_and_kind(error: str) -> tuple[str, str]:
    """An error's text begins with its class, unless forebay wrote it for input that it could not read."""
    first_line = error[:_LONGEST_KIND].partition("\n")[0]
    kind = _VALUE.sub(lambda found: found["kept"] or "?", first_line)
    head = kind.partition(":")[0]
    return head if head.isidentifier() else "", kind
