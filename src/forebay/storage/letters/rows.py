"""A dead letter as a row of the store, and back. docs/internals/formats.md describes the columns."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from forebay.model.dead_letter import Cause, DeadLetter
from forebay.model.options import Codec
from forebay.storage.codec import Encoded, codec_name, decode, encode
from forebay.storage.letters import pickles
from forebay.storage.letters.pickles import safe_repr, standard_fields

_LONGEST_ERROR = 4000
_ROW_OVERHEAD = 100  # the numbers, SQLite's cell header, and the index entry
_CLASS_IN_REPR = re.compile(r'"<?(?:[\w.<>]+\.)?(\w+)(?:\(|: | object at )')

Form: TypeAlias = Literal["pickles", "item", "text", "bytes", "repr"]

_Content: TypeAlias = tuple[Form, str | None, bytes, str | None, bool]
"""The columns from `form` on."""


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
    form: Form
    codec: str | None
    data: bytes
    json: str | None
    has_repr: bool | None = None
    """None in a row of format 1."""
    key: bytes | None = None
    """The pickles of its batch's key, if that had one."""
    program: str | None = None

    @classmethod
    def of(
        cls, letter: DeadLetter, codec: Codec | None, hurry: bool = False, program: str | None = None
    ) -> Row:
        # Keyword arguments would take twice as long, and this runs for each item that is saved at shutdown.
        return cls(
            None,
            letter.cause,
            storable_error(letter.error),
            letter.time,
            letter.attempts,
            letter.maybe_written,
            letter.origin and storable(letter.origin),
            letter.stream,
            letter.number,
            letter.numbered,
            letter.maybe_written and letter.stream is not None and letter.number is not None,
            *_content(letter, codec, hurry),
            None if letter.key is None else _pickled_key(letter.key),
            program,
        )

    @property
    def size(self) -> int:
        """About how many bytes it takes in the file."""
        texts = (self.error, self.origin, self.stream, self.stream, self.codec, self.json, self.program)
        return (
            _ROW_OVERHEAD
            + len(self.data)
            + len(self.key or b"")
            + sum(len(text.encode()) for text in texts if text)
        )

    def preview(self) -> tuple[DeadLetter, bool]:
        """The letter with JSON text for its item, and whether that holds all of the item. No code is run."""
        if self.form == "pickles":
            try:
                text, whole = _as_json(pickles.load_fields(self.data))
            except Exception:
                return self._letter(self.data, replayable=False), False
            return self._letter(text, replayable=True), whole and not self.has_repr
        if self.form == "item":
            text = self.data.decode() if self.json is None else self.json
            has_repr = _repr_in_format_1(text, self.data) if self.has_repr is None else self.has_repr
            return self._letter(text, replayable=True), not has_repr
        raw = self.data if self.form == "bytes" else self.data.decode(errors="surrogatepass")
        # Bytes that have a codec are a spool record that could not be decoded.
        return self._letter(raw, replayable=False), self.form != "repr" and self.codec is None

    def letter(self, find_codec: Callable[[str], Codec | None], *, decode_records: bool) -> DeadLetter:
        """The letter with its item or, if that can no longer be decoded, with its bytes.

        Args:
            decode_records: Try again to decode a spool record that became a letter because that failed.
        """
        if self.codec is None or (self.form == "bytes" and not decode_records):
            return self.preview()[0]
        codec = find_codec(self.codec)
        try:
            is_pickled = self.form == "pickles"
            item = pickles.load_item(self.data) if is_pickled else decode(codec, self.data)
        except Exception as error:
            why = f"its item cannot be decoded ({type(error).__name__}: {error}); before that: {self.error}"
            return dataclasses.replace(self._letter(self.data, replayable=False), error=why)
        letter = self._letter(item, replayable=True)
        if self.key is not None:
            with suppress(Exception):  # A key whose class is gone stays in the standard types.
                return dataclasses.replace(letter, key=pickles.load_item(self.key))
        return letter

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
            key=self._standard_key(),
            replayable=replayable,
            program=self.program,
            id=self.id,
        )

    def _standard_key(self) -> Any:
        with suppress(Exception):  # Damage to the key must not hide the item.
            return self.key and pickles.load_fields(self.key)
        return None


def storable(text: str) -> str:
    """SQLite refuses lone surrogates. Their escapes happen to be valid JSON too."""
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=1)
def storable_error(error: str) -> str:
    return storable(error[:_LONGEST_ERROR])


def _content(letter: DeadLetter, codec: Codec | None, hurry: bool) -> _Content:
    item = letter.item
    if letter.replayable:
        try:
            if codec is not None:
                return _with_codec(item, codec, hurry)
            data, has_repr = (pickles.dump_in_a_hurry if hurry else pickles.dump)(item)
            return "pickles", "pickle", data, None, has_repr
        except Exception:
            text, whole = _item_as_json(item)
            if whole:  # The letter cannot be retried, but it can be exported.
                return "text", None, text.encode(), None, False
    elif isinstance(item, bytes | bytearray):
        return "bytes", item.codec if isinstance(item, Encoded) else None, bytes(item), None, False
    elif isinstance(item, str):
        return "text", None, item.encode(errors="surrogatepass"), None, False
    return "repr", None, safe_repr(item).encode(errors="surrogatepass"), None, True


def _pickled_key(key: Any) -> bytes:
    try:
        return pickles.dump(key)[0]
    except Exception:
        return pickles.dump(standard_fields(key)[0])[0]


def _with_codec(item: Any, codec: Codec, hurry: bool) -> _Content:
    """Only the codec can read its own bytes, so JSON is kept beside them, unless they are JSON."""
    data = encode(codec, item)
    text, whole = (json.dumps(pickles.class_only(item)), False) if hurry else _item_as_json(item)
    with suppress(ValueError, RecursionError):
        if json.loads(data.decode()) == json.loads(text) or hurry:
            return "item", codec_name(codec), data, None, not (whole or hurry)
    return "item", codec_name(codec), data, text, not whole


def _item_as_json(item: object) -> tuple[str, bool]:
    fields, has_repr = standard_fields(item)
    text, whole = _as_json(fields)
    return text, whole and not has_repr


def _as_json(fields: object) -> tuple[str, bool]:
    """JSON as the sinks write it, so that an export gives the same rows. False if it is only a `repr`."""
    from forebay.rows import plain, to_json  # here, so that `import forebay` loads no extension

    with suppress(Exception):
        return to_json(fields), True
    with suppress(Exception):  # NaN and lone surrogates are left for the user to repair.
        return storable(json.dumps(fields, ensure_ascii=False, default=plain)), True
    return json.dumps(safe_repr(fields)), False  # a cycle, or a key that JSON cannot spell


def _repr_in_format_1(text: str, data: bytes) -> bool:
    """Format 1 did not record that. A `repr` shows as a string that begins with a class in the pickle."""
    names = {name.encode() for name in _CLASS_IN_REPR.findall(text)}
    return any(len(name) < 256 and b"\x8c%c%b" % (len(name), name) in data for name in names)
