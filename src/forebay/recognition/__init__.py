"""What other libraries' errors mean. The engine and the built-in sinks read them by the same rules.

No library is imported for this. The rules use what errors have in common: a status or code in a usual
attribute, an errno, and the names of their classes. They are applied to the error and to those that it wraps.

An error is left unrecognised when the signs are unclear. That is always safe, because the engine then finds
out by experiment, while a wrong answer either blames good items or lets a bad one block the rest.
"""

from __future__ import annotations

from forebay.errors import BadItem, Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.recognition import databases, outages, replies
from forebay.recognition.attributes import wrapped

_MAX_DEPTH = 20
_MAX_ERRORS = 10_000


def recognize(error: BaseException) -> SinkError | None:
    """What `error` means, as one of forebay's classes, or None if it is not recognised. It never raises."""
    try:
        return _Search().meaning(error, 0)
    except Exception:
        return None


class _Search:
    """Owns the errors seen in one search, which must end even if they wrap each other in a cycle."""

    def __init__(self) -> None:
        self._seen: dict[int, BaseException] = {}  # holds each, so that its id is not reused
        self._meanings: dict[int, SinkError | None] = {}

    def meaning(self, error: BaseException, depth: int) -> SinkError | None:
        if id(error) not in self._seen and depth < _MAX_DEPTH and len(self._seen) < _MAX_ERRORS:
            self._seen[id(error)] = error
            self._meanings[id(error)] = self._decide(error, depth + 1)
        return self._meanings.get(id(error))

    def _decide(self, error: BaseException, depth: int) -> SinkError | None:
        if isinstance(error, SinkError):
            return error
        if isinstance(error, BaseExceptionGroup):
            return _of_group([self.meaning(member, depth) for member in error.exceptions])
        if (code := databases.code_of(error)) is not None:
            return code.meaning
        if databases.is_driver_error(error):
            # An ORM picks its class from the driver's, which says less than the driver's code.
            for inner in wrapped(error):
                if databases.is_driver_error(inner) or databases.code_of(inner):
                    return self.meaning(inner, depth)
        own = replies.meaning(error) or databases.refusal(error) or outages.before_sending(error)
        if own is not None:
            return own
        outage = outages.at_any_time(error)
        for inner in wrapped(error):
            found = self.meaning(inner, depth)
            if isinstance(found, Unavailable) or (found is not None and outage is None):
                return found
        # The error that was being handled may be unrelated to this one, so it never blames an item.
        if (handled := _being_handled(error)) is not None:
            found = self.meaning(handled, depth)
            if isinstance(found, Unavailable):
                return found
        return outage


def _being_handled(error: BaseException) -> BaseException | None:
    """The error in whose `except` block this one was raised, if this one looks like a wrapper for it."""
    kind = type(error)
    if kind.__module__ == "builtins":
        is_wrapper = kind in (Exception, RuntimeError, ConnectionError)
    else:
        is_wrapper = not isinstance(error, ValueError | TypeError | LookupError)
    return error.__context__ if is_wrapper and not error.__suppress_context__ else None


def _of_group(meanings: list[SinkError | None]) -> SinkError | None:
    """The meaning that blames least. Items are blamed only if every error in the group blames them."""
    if down := [each for each in meanings if isinstance(each, Unavailable)]:
        first = min(down, key=lambda each: type(each) is not Unavailable)
        waits = [each.retry_after for each in down if each.retry_after is not None]
        retry_after, maybe_written = max(waits, default=None), any(each.maybe_written for each in down)
        if (first.retry_after, first.maybe_written) == (retry_after, maybe_written):
            return first
        return Unavailable("several calls failed", retry_after, maybe_written, code=first.code)
    for kind in (Broken, type(None), TooLarge, Refusal, BadItem):
        for each in meanings:
            if isinstance(each, kind):
                return each
    return None
