"""An item that was set aside."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Cause: TypeAlias = Literal["bad_item", "crashed", "gave_up", "overtaken", "shutdown"]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadLetter:
    """An accepted item that was not written, and why.

    Attributes:
        error: The last error, as text.
        time: When it was set aside, in seconds since the epoch.
        attempts: How many sink calls carried it.
        maybe_written: A call that carried it may have gone through.
        origin: Where it was read, such as `events.jsonl:350`.
        stream: The stream that it came from, as in `Span`.
        number: Its number in that stream.
        numbered: Its identity comes from its source, such as a file or a partition, which may send it again.
        key: What the batcher's `key` gave for it, or None. A retry sends it in a batch with this key.
        replayable: False if `item` is only a record of what came: the text or bytes that could not be
            read, or the `repr` of an item that could not be encoded.
        program: If its batcher had neither `dir` nor a name, the file that defines the sink. Such batchers
            share a store if their functions have the same name.
        id: Its number in the store that holds it.
    """

    item: Any = field(repr=False)
    cause: Cause
    error: str
    time: float
    attempts: int = 0
    maybe_written: bool = False
    origin: str | None = None
    stream: str | None = None
    number: int | None = None
    numbered: bool = False
    key: Any = field(default=None, repr=False)
    replayable: bool = True
    program: str | None = None
    id: int | None = None
