"""Turns messages into items."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from forebay.model.parcel import Unreadable
from forebay.redaction import full_text
from forebay.sources.brokers.source import Envelope, Fetched, Payload
from forebay.sources.files.decode import MAX_LINE, decode_lines

SKIP: Any = object()
"""In place of an item: acknowledge the message, and write nothing."""


class Decoder(Protocol):
    def items(self, fetched: Fetched) -> list[Any]:
        """An item, an `Unreadable` or `SKIP` for each message."""


class JSONDecoder:
    """Reads each message as a line of a JSON Lines file is read.

    Args:
        exact: A number that a float would change becomes a `Decimal`.
        transform: Gives a list as long as the one of rows that it is given, with None for a row to skip.
    """

    def __init__(
        self, exact: bool = False, transform: Callable[[list[Any]], list[Any]] | None = None
    ) -> None:
        self._exact, self._transform = exact, transform

    def items(self, fetched: Fetched) -> list[Any]:
        payloads = fetched.payloads
        items: list[Any] = decode_lines(
            [each if isinstance(each, bytes) else b"" for each in payloads], self._exact
        )
        if Unreadable in map(type, items):
            for place, (item, payload) in enumerate(zip(items, payloads, strict=True)):
                if isinstance(item, Unreadable):
                    items[place] = (
                        _as_message(item, payload) if isinstance(payload, bytes) else payload or SKIP
                    )
        if self._transform is not None:
            places = [place for place, item in enumerate(items) if type(item) is dict]
            for place, row in zip(places, self._transform([items[place] for place in places]), strict=True):
                items[place] = SKIP if row is None else row
        return items


class FunctionDecoder:
    """Calls the user's `decode`, with `key` and `headers` if it has required parameters of those names.

    A parameter with a default is left alone, since it may mean something else, such as a cipher's key.
    """

    def __init__(self, decode: Callable[..., Any]) -> None:
        if not callable(decode):
            raise TypeError("decode is not callable; give a function of bytes")
        self._decode = decode
        try:
            parameters = list(inspect.signature(decode).parameters.values())[1:]
        except ValueError:  # many built-in functions have no signature
            parameters = []
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self._wanted = [
            each.name for each in parameters if each.default is each.empty and each.kind not in variadic
        ]
        if unknown := set(self._wanted) - set(Envelope._fields):
            raise TypeError(
                f"decode has a parameter {min(unknown)}; after the bytes it may take key and headers"
            )

    def items(self, fetched: Fetched) -> list[Any]:
        envelopes, nothing = dict(fetched.envelopes) if self._wanted else {}, Envelope(None, {})
        messages = zip(fetched.payloads, fetched.positions, strict=True)
        return [self._item(payload, envelopes.get(position, nothing)) for payload, position in messages]

    def _item(self, payload: Payload, envelope: Envelope) -> Any:
        if isinstance(payload, Unreadable):
            return payload
        if payload is None and "key" not in self._wanted:
            return SKIP
        try:
            item = self._decode(payload, **{name: getattr(envelope, name) for name in self._wanted})
        except Exception as error:
            if payload is None:
                return Unreadable(
                    envelope.key or b"", f"for the tombstone of this key, decode raised {full_text(error)}"
                )
            return Unreadable(payload, f"decode raised {full_text(error)}")
        return SKIP if payload is None and item is None else item


def _as_message(line: Unreadable, payload: bytes) -> Unreadable:
    """The letter keeps the message's own bytes, and has no advice that is for files."""
    if not payload:
        return Unreadable(payload, "the message is empty")
    if len(payload) > MAX_LINE:
        return Unreadable(payload[: len(line.data)], line.error)
    is_text = isinstance(line.data, str)
    return Unreadable(payload, line.error if is_text else "the message is not UTF-8")
