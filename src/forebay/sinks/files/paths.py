"""Where a batch's object goes: the folder that a template gives it, and its own name."""

from __future__ import annotations

import glob
import hashlib
import string
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from forebay.model.batch import Batch, spans_of
from forebay.sinks import messages

_BATCHES_REMEMBERED = 4096
_LONGEST_KEY = 120


class ObjectPaths:
    """Gives each batch a path, the same at every attempt. It owns the time of each recent batch's first.

    Args:
        template: A folder, which may hold `{key}`, `{date}` and such as `{date:%Y/%m/%d/%H}`.
    """

    def __init__(self, template: str, extension: str) -> None:
        try:
            self._pieces = list(string.Formatter().parse(template.rstrip("/")))
        except ValueError:
            raise ValueError("the path has a lone { or }; write it twice") from None
        for _, field, spec, conversion in self._pieces:
            if field not in (None, "date", "key") or conversion or (spec and field != "date"):
                raise ValueError("the path may hold only {key}, {date}, and such as {date:%Y/%m/%d/%H}")
        self._extension = extension
        self._first_attempts: dict[str, datetime] = {}

    def of(self, batch: Batch[Any]) -> str:
        name = _object_name(batch)
        # A retry after midnight must overwrite the same object.
        when = self._first_attempts.setdefault(name, datetime.now(UTC))
        if len(self._first_attempts) > 2 * _BATCHES_REMEMBERED:
            for old in list(self._first_attempts)[:-_BATCHES_REMEMBERED]:
                self._first_attempts.pop(old, None)
        folder = ""
        for literal, field, spec, _ in self._pieces:
            folder += literal
            if field is not None:
                folder += _key_text(batch.key) if field == "key" else when.strftime(spec or "%Y-%m-%d")
        return f"{folder}/{name}.{self._extension}"

    def pattern(self) -> tuple[str, list[str]]:
        """The folder that holds every object, and an `fnmatch` pattern for each level below it."""
        marked = "".join(
            literal + ("" if field is None else "/".join(["\0"] * ((spec or "").count("/") + 1)))
            for literal, field, spec, _ in self._pieces
        )
        levels = f"{marked}/\0.{self._extension}".split("/")
        fixed = next(depth for depth, level in enumerate(levels) if "\0" in level)
        return "/".join(levels[:fixed]), [glob.escape(level).replace("\0", "*") for level in levels[fixed:]]


def _object_name(batch: Batch[Any]) -> str:
    """Depends only on the items' identities, so a replay of the same batch overwrites its object too.

    The names of one stream's objects sort in the order of their items.
    """
    spans = spans_of(messages.identities(batch))
    stream, first, _ = spans[0]
    return f"{_digest(stream, 8)}-{first:012d}-{_digest(repr([tuple(span) for span in spans]), 20)}"


def _key_text(key: Any) -> str:
    """A batch's key as one level of a path. It comes from an item, so it must not reach another folder."""
    parts = key if isinstance(key, tuple) else [key]
    words = ("" if part is None else str(part) for part in parts)
    text = ",".join(quote(word, safe="", errors="surrogatepass") for word in words) or "null"
    if text.startswith((".", "_")):  # besides "..", readers of a dataset skip such folders
        text = f"%{ord(text[0]):02X}{text[1:]}"
    return text if len(text) <= _LONGEST_KEY else f"{text[: _LONGEST_KEY - 13]}~{_digest(text, 12)}"


def _digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]
