"""A dead letter as a row of the store, and back."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from forebay.errors import BadItem
from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.options import Codec
from forebay.storage.codec import Encoded, codec_name, decode, encode

LONGEST_ERROR = 4000
_ROW_OVERHEAD = 100  # the numbers, SQLite's cell header, and the index entry


class Row(NamedTuple):
    """The columns of the `letters` table, in order."""

    id: int | None
    cause: Cause
    error: str
    time: float
    attempts: int
    maybe_written: bool
    origin: str | None
    stream: str | None
    number: int | None
    numbered: bool
    pinned: bool
    form: str
    codec: str | None
    data: bytes
    json: str | None

    @classmethod
    def of(cls, letter: DeadLetter, codec: Codec | None) -> Row:
        form, data = _stored(letter, codec)
        spooled_by = letter.item.codec if isinstance(letter.item, Encoded) else None
        return cls(
            id=None,
            cause=letter.cause,
            error=storable(letter.error[:LONGEST_ERROR]),
            time=letter.time,
            attempts=letter.attempts,
            maybe_written=letter.maybe_written,
            origin=letter.origin and storable(letter.origin),
            stream=letter.stream,
            number=letter.number,
            numbered=letter.numbered,
            pinned=letter.maybe_written and letter.stream is not None and letter.number is not None,
            form=form,
            codec=codec_name(codec) if form == "item" else spooled_by,
            data=data,
            json=_as_json(letter.item) if form == "item" else None,
        )

    @property
    def size(self) -> int:
        texts = (self.error, self.origin, self.stream, self.stream, self.codec, self.json)
        return _ROW_OVERHEAD + len(self.data) + sum(len(text.encode()) for text in texts if text)

    def preview(self) -> DeadLetter:
        """The letter, with JSON text standing in for an item that would have to be decoded."""
        if self.form == "item":
            return self._letter(self.json, replayable=True)
        raw = self.data if self.form == "bytes" else self.data.decode(errors="surrogatepass")
        return self._letter(raw, replayable=False)

    def letter(self, find_codec: Callable[[str], Codec | None], *, revive: bool) -> DeadLetter:
        """The letter with its item or, if that can no longer be decoded, with its bytes.

        Args:
            revive: Try again to decode a spool record that was set aside because that failed.
        """
        if self.codec is None or not (self.form == "item" or revive):
            return self.preview()
        codec = find_codec(self.codec)
        try:
            return self._letter(decode(codec, self.data), replayable=True)
        except Exception as error:
            why = f"its item cannot be decoded ({type(error).__name__}: {error}); before that: {self.error}"
            return dataclasses.replace(self._letter(self.data, replayable=False), error=why)

    def _letter(self, item: Any, *, replayable: bool) -> DeadLetter:
        return DeadLetter(
            item=item,
            cause=self.cause,
            error=self.error,
            time=self.time,
            attempts=self.attempts,
            maybe_written=bool(self.maybe_written),
            origin=self.origin,
            stream=self.stream,
            number=self.number,
            numbered=bool(self.numbered),
            replayable=replayable,
            id=self.id,
        )


def storable(text: str) -> str:
    """SQLite refuses lone surrogates. Their escapes happen to be valid JSON too."""
    return text.encode(errors="backslashreplace").decode()


def _stored(letter: DeadLetter, codec: Codec | None) -> tuple[str, bytes]:
    item = letter.item
    if letter.replayable:
        with suppress(Exception):
            return "item", encode(codec, item)
    elif isinstance(item, bytes | bytearray):
        return "bytes", bytes(item)
    elif isinstance(item, str):
        return "text", item.encode(errors="surrogatepass")
    return "repr", _repr(item).encode(errors="surrogatepass")


def _repr(item: object) -> str:
    try:
        return repr(item)
    except Exception:
        return object.__repr__(item)


def _as_json(item: object) -> str:
    """As the sinks spell it, so that an export gives the same rows, and else in some form to repair."""
    from forebay.rows import plain, to_json  # here, so that `import forebay` loads no extension

    def plain_or_repr(value: object) -> object:
        try:
            return plain(value)
        except BadItem:
            return _repr(value)

    with suppress(Exception):
        return to_json(item)
    with suppress(Exception):
        return storable(json.dumps(item, ensure_ascii=False, default=plain_or_repr))
    return json.dumps(_repr(item))  # a cycle, or a key that JSON cannot spell
