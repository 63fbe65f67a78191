"""Dead letters as messages in a broker, so that a worker needs no disk."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from forebay import sinks
from forebay.errors import BadItem, Broken, TooLarge
from forebay.model.dead_letter import DeadLetter
from forebay.model.url import URL
from forebay.rows import fields_of, to_json
from forebay.sources.brokers.urls import parse

_LONGEST_ERROR = 1000
_SMALLEST_PIECE = 256
_URL = re.compile(r"\b\w{1,20}://[^\s'\"]*[^\s'\":;,.)]")
_MARK = "dead_letter_in"


class BrokerLetters:
    """A `dead_letters` function that sends each letter to a broker, and returns once the broker has it.

    The message is one JSON object, which docs/scaling.md specifies.

    Args:
        to: A URL as for `from_url`, or a sink such as `Kafka(servers, topic, config=...)`.
    """

    def __init__(self, to: Any) -> None:
        if isinstance(to, str):
            address = parse(to)
            to = sinks.from_url(address.server, address.name)
        if not isinstance(to, sinks.NATS | sinks.RedisStream | sinks.Kafka):
            raise TypeError("give a broker's URL, or a NATS, RedisStream or Kafka sink")
        self._sink = to
        self.name: str = to.name

    def __repr__(self) -> str:
        return f"<BrokerLetters {self.name}>"

    def __call__(self, letter: DeadLetter) -> None:
        item = letter.item
        if isinstance(item, dict) and item.get(_MARK) == self.name:
            raise Broken(
                f"{self.name} is being read, so its dead letters would never end; send them elsewhere"
            )
        if isinstance(item, str) and not letter.replayable:  # a line that could not be read
            item = item.encode(errors="backslashreplace")
        with suppress(BadItem):  # any other item is sent as it is
            item = fields_of(item)
        head = {_MARK: self.name} | _letter_fields(letter)
        try:
            data = item if isinstance(item, bytes) else to_json(item).encode()
        except BadItem:
            data, head["replayable"] = ascii(item).encode(), False
        if not (head["replayable"] and not isinstance(item, bytes) and self._sent(head | {"item": item})):
            self._send_bytes(head | {"size": len(data)}, data, 0)

    def close(self) -> None:
        self._sink.close()

    def _send_bytes(self, head: dict[str, Any], data: bytes, offset: int) -> None:
        """A message that was as large as the broker allows makes a letter that is larger, so it is cut up."""
        if self._sent(head | {"offset": offset, "data": base64.b64encode(data).decode()}):
            return
        if len(data) <= _SMALLEST_PIECE:
            raise Broken(f"{self.name} refuses even a small dead letter; raise its limit on a message's size")
        half = len(data) // 2
        self._send_bytes(head, data[:half], offset)
        self._send_bytes(head, data[half:], offset + half)

    def _sent(self, row: dict[str, Any]) -> bool:
        try:
            (outcome,) = self._sink([row])
            if isinstance(outcome, Exception):
                raise outcome
        except (BadItem, TooLarge):
            return False
        return True


def _letter_fields(letter: DeadLetter) -> dict[str, Any]:
    values = {each.name: getattr(letter, each.name) for each in fields(letter)}
    del values["item"], values["id"]
    values["time"] = datetime.fromtimestamp(letter.time, UTC).isoformat()
    # A broker has more readers than a private store, and a client's error often quotes the URL it was given.
    error = _URL.sub(lambda url: URL(url[0], strict=False).name(), letter.error)
    values["error"] = error[:_LONGEST_ERROR]
    return {
        name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for name, value in values.items()
    }
