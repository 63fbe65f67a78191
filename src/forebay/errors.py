"""Every exception that forebay raises, and the four that a sink raises to say what went wrong.

Items ride on errors as attributes and stay out of their messages, which end up in logs.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Sequence
from typing import Any, Protocol, Self

from forebay.model.stats import Stats


class ReceiptLike(Protocol):
    """A `Receipt`, as an error holds it. The class itself raises these errors, so it cannot be named here."""

    item: Any

    def done(self) -> bool: ...
    def result(self, timeout: float | None = ...) -> Any: ...
    def __await__(self) -> Generator[Any, None, Any]: ...


class ForebayError(Exception):
    """The base of every forebay error."""

    _created_in = ""
    """The module that made the error. Only a message that forebay wrote may be logged."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        error = super().__new__(cls, *args)
        error._created_in = str(sys._getframe(1).f_globals.get("__name__"))
        return error


class _ItemError(ForebayError):
    item: Any
    accepted: int = 0
    """How many items `put_many` had taken before this one."""

    def __init__(self, message: str = "", item: Any = None) -> None:
        super().__init__(message)
        self.item = item


class Full(_ItemError):
    """There is no room. `item` was not accepted."""


class PutTimeout(Full):
    """No room came in time. `item` was not accepted."""


class NoRoomInTime(PutTimeout, TimeoutError):
    """A call of a batched function found no room in time to get a result within its timeout."""


class Closed(_ItemError):
    """The batcher, channel or executor has been closed. `item`, if any, was not accepted."""


class Rejected(_ItemError):
    """`item` was accepted, then became a dead letter or was dropped. `__cause__` is the sink's error."""


class StillPending(ForebayError):
    """Time ran out before the items were written. They are still held, and may yet be written."""

    def __init__(
        self, message: str = "", receipt: ReceiptLike | None = None, stats: Stats | None = None
    ) -> None:
        super().__init__(message)
        self.receipt = receipt
        self.stats = stats


class Unwritten(ForebayError):
    """`close` had to leave `items` unwritten. The message says where they were saved."""

    def __init__(self, message: str = "", items: Sequence[Any] = (), stats: Stats | None = None) -> None:
        super().__init__(message)
        self.items = list(items)
        self.stats = stats


class Empty(ForebayError):
    """The channel holds nothing to receive."""


class Lagged(ForebayError):
    """A broadcast receiver fell behind, and `missed` values were overwritten."""

    def __init__(self, missed: int = 0) -> None:
        super().__init__(missed)
        self.missed = missed

    def __str__(self) -> str:
        return f"missed {self.missed} values; receive again for the oldest one kept"


class StorageError(ForebayError):
    """A spool or dead-letter store cannot be used. The message names the cause and the way out."""


class SinkError(ForebayError):
    """The base of the four ways in which a write can fail.

    Args:
        code: The destination's code for the failure, such as a SQLSTATE or an HTTP status. Logs show it.
        detail: The destination's own words. They may quote an item, so they are kept out of the message and
            out of logs, and go only to the dead letter and `Stats.last_error`.
        column: The column at fault, if the message names one.
    """

    maybe_written: bool = False
    """The write may have gone through. A dead letter that comes of it says so."""
    code: str | None = None
    detail: str = ""
    column: str | None = None
    denied: bool = False
    """The database refused for lack of a privilege, so a grant would mend it."""

    def __init__(
        self, *args: object, code: str | None = None, detail: str = "", column: str | None = None
    ) -> None:
        super().__init__(*args)
        if code is not None:  # a subclass may have set its own
            self.code = code
        if detail:
            self.detail = detail
        if column is not None:
            self.column = column


class Unavailable(SinkError):
    """The destination is down or busy: the batch is kept whole and sent again.

    Args:
        retry_after: The least time to wait, in seconds. A number given in place of `message` means this.
        maybe_written: The write may have gone through, as when the reply to a commit is lost.
    """

    timed_out: bool = False
    """The request left, and no reply came in time. If that lasts, the batch may be the cause."""
    over_limit: bool = False
    """The destination stopped the write at a limit of time or size. The third time, it means `TooLarge`."""

    def __init__(
        self,
        message: str | float | None = "",
        retry_after: float | None = None,
        maybe_written: bool = False,
        *,
        code: str | None = None,
        detail: str = "",
    ) -> None:
        if isinstance(message, int | float):
            retry_after, message = float(message), None
        super().__init__(message or "", code=code, detail=detail)
        self.retry_after = retry_after
        self.maybe_written = maybe_written


class ServerError(Unavailable):
    """A 409 or a 5xx reply. If any but 503 lasts, one item may be the cause."""


class BadItem(SinkError):
    """Some item can never be written: the batch is split until it stands alone."""


class Refusal(BadItem):
    """The destination turned some item down. The built-in sinks raise this for all but a duplicate key.

    Unlike a plain `BadItem` it is not final. If every item is refused with the same `code`, the destination
    has changed, and the items are held until it is mended.
    """


class PartlyWritten(BadItem):
    """Some of the batch may be stored, and sending any of it again could double that.

    The batch is not split: every item becomes a dead letter marked `maybe_written`.
    """

    maybe_written = True


class TooLarge(SinkError):
    """The batch is too big: it is split, and later batches are smaller."""


class Broken(SinkError):
    """No item is at fault, and someone must mend the destination: the batch is kept and sent again."""
