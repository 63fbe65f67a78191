"""Groups dead letters by the kind of their error, which is its text without the values that it quotes.

A value that is a bare word, as in "user alice is unknown", cannot be told from the text around it. It shows
only as a class of error with very many kinds. Such a class is grouped by the first words of its errors, using
as many words as keep the groups few.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

from forebay.model.dead_letter import Cause

MOST_KINDS_PER_CLASS = 10

_VALUE = re.compile(
    r"""
    (?P<kept>
        \b(?:column|constraint|table|relation|field)\ ["'`][\w.]+["'`]
        | \b(?:SQLSTATE|answered)\ \w+
        | (?<=\w\w)'[st]\b  # The apostrophe of "column's" or "can't" opens no quote.
        # A SQL sink puts the database's code in brackets, and may follow it with a constraint's name.
        | \((?:SQLSTATE\ \w+|error\ \d+|SQLITE_\w+)\)(?::\ "\w+":)?
    )
    | ["'`(\[{].*     # A value can hold any quote or bracket, so nothing after the first is trusted.
    | \S*[\d@/]\S*
    """,
    re.VERBOSE,
)
_LONGEST_KIND = 300

_WORDS_COMPARED = (_LONGEST_KIND, 4, 3, 2, 1, 0)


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
    compared = _words_to_compare(read())
    groups: dict[object, tuple[Group, list[int]]] = {}
    for letter_id, cause, error, time in read():
        name, words = _class_and_words(error)
        key = cause, name, words[: compared.get((cause, name))]
        old, ids = groups.get(key) or (Group(cause, error, 0, time, time), [])
        if len(ids) < examples:
            ids.append(letter_id)
        times = min(old.first_time, time), max(old.last_time, time)
        groups[key] = Group(cause, old.error, old.letters + 1, *times), ids
    return sorted(groups.values(), key=lambda each: -each[0].letters)


def _words_to_compare(letters: Iterable[Summary]) -> dict[tuple[Cause, str], int]:
    """For each cause and class of error, the most leading words that give few enough kinds."""
    kinds = defaultdict[tuple[Cause, str, int], set[tuple[str, ...]]](set)
    for _, cause, error, _ in letters:
        name, words = _class_and_words(error)
        for count in _WORDS_COMPARED:
            if len(seen := kinds[cause, name, count]) <= MOST_KINDS_PER_CLASS:
                seen.add(words[:count])
    compared: dict[tuple[Cause, str], int] = {}
    for (cause, name, count), seen in kinds.items():
        if len(seen) <= MOST_KINDS_PER_CLASS:
            compared.setdefault((cause, name), count)
    return compared


@lru_cache(maxsize=64)
def _class_and_words(error: str) -> tuple[str, tuple[str, ...]]:
    """An error's text begins with its class, unless forebay wrote it for input that it could not read."""
    first_line = error[:_LONGEST_KIND].partition("\n")[0]
    kind = _VALUE.sub(lambda found: found["kept"] or "?", first_line)
    name, _, rest = kind.partition(":")
    return (name, tuple(rest.split())) if name.isidentifier() else ("", tuple(kind.split()))
