"""Turns messages into items."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from forebay.model.parcel import Unreadable
from forebay.sources.brokers.source import Payload
from forebay.sources.files.decode import MAX_LINE, decode_lines


def decode_all(payloads: Sequence[Payload], decode: Callable[[bytes], Any] | None) -> list[Any]:
    """An item or an `Unreadable` for each. Without `decode`, a message is read as a line of a file is."""
    if decode is not None:
        return [_call(decode, each) if isinstance(each, bytes) else each for each in payloads]
    items = decode_lines([each if isinstance(each, bytes) else b"" for each in payloads])
    if Unreadable in map(type, items):
        for place, (item, payload) in enumerate(zip(items, payloads, strict=True)):
            if isinstance(item, Unreadable):
                items[place] = _as_message(item, payload) if isinstance(payload, bytes) else payload
    return items


def _call(decode: Callable[[bytes], Any], payload: bytes) -> Any:
    try:
        return decode(payload)
    except Exception as error:
        return Unreadable(payload, f"decode raised {type(error).__name__}: {error}")


def _as_message(line: Unreadable, payload: bytes) -> Unreadable:
    error = line.error.replace("the line", "the message").removesuffix("; convert it with iconv")
    kept = payload if len(payload) <= MAX_LINE else payload[: len(line.data)]
    return Unreadable(kept, error if payload else "the message is empty")
