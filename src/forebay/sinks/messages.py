"""Rows as messages: one JSON object each, with an identity, and an outcome of its own."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from forebay.errors import BadItem, Refusal
from forebay.model.batch import Batch, Results
from forebay.rows import as_mapping, to_json

M = TypeVar("M")

TIMEOUT = 20.0
"""Short enough for a hung call to fail, and say why, before a closing batcher abandons it."""

_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # to `str.splitlines`, though not to JSON


def encode(row: Any) -> bytes:
    """`row` as one line of JSON, in UTF-8. Raises `BadItem` if it cannot be."""
    text = to_json(as_mapping(row))
    if not text.isascii():
        text = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode()


def as_batch(rows: Sequence[Any]) -> Batch[Any]:
    """A plain list gets a new id, so it is never taken for one sent before."""
    return rows if isinstance(rows, Batch) else Batch(rows)


def identities(batch: Batch[Any]) -> list[tuple[str, int]]:
    """Each item's identity, or failing that its place in this batch."""
    return batch.identities() or [(batch.id, place) for place in range(len(batch))]


def labels(batch: Batch[Any]) -> list[str]:
    """Each item's identity as text."""
    return [f"{stream}:{number}" for stream, number in identities(batch)]


def deliver(
    items: Iterable[Any], pack: Callable[[Any], M], send: Callable[[list[M]], Sequence[Any]]
) -> Results:
    """Pack every item before any I/O, then `send` those that are not bad, for an outcome each.

    Raises:
        Refusal: Every item was refused. In `Results` that would be final, but it may mean that the
            destination has changed, which only the engine can tell.
    """
    outcomes = Results()
    messages, places = [], []
    for item in items:
        try:
            messages.append(pack(item))
        except BadItem as error:
            outcomes.append(error)
        else:
            places.append(len(outcomes))
            outcomes.append(None)
    if messages:
        for place, outcome in zip(places, send(messages), strict=True):
            outcomes[place] = outcome
    if outcomes and all(isinstance(outcome, Refusal) for outcome in outcomes):
        raise outcomes[0]
    return outcomes


def in_doubt(message: str) -> BadItem:
    """The outcome of an item that may be in the destination, and that a resend would double."""
    outcome = BadItem(message)
    outcome.maybe_written = True
    return outcome


def check_timeout(value: float, option: str = "timeout") -> float:
    """`value`, which unlike a batcher's timeouts may be neither 0 nor infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{option} must be a number of seconds above 0, not {value!r}")
    return value
