"""What kind of failure an exception is."""

from __future__ import annotations

import math
import traceback
from collections.abc import Iterable

from forebay.engine.core.failure import Failure, Kind
from forebay.errors import BadItem, Broken, SinkError, TooLarge, Unavailable
from forebay.model.options import Classifier
from forebay.recognition import recognize
from forebay.redaction import full_text

_KINDS: dict[type[SinkError], Kind] = {
    Unavailable: "unavailable",
    Broken: "broken",
    TooLarge: "too_large",
    BadItem: "bad_item",
}
_GUESSES = (ValueError, TypeError, LookupError, ArithmeticError)
_REPLY_LOST = (TimeoutError, ConnectionResetError, ConnectionAbortedError, BrokenPipeError)


def classify(error: BaseException, classifiers: Iterable[Classifier | None] = ()) -> Failure:
    """Classify `error` by the first of `classifiers` to answer, or else by the default rules."""
    verdict: object = error if isinstance(error, SinkError) else None
    for rule in (*classifiers, recognize):
        if rule is not None and verdict is None:
            verdict = _ask(rule, error)
    kind: Kind = "guess" if isinstance(error, _GUESSES) else "unknown"
    for family, name in _KINDS.items():
        if verdict is family or isinstance(verdict, family):
            kind = name
    wait = getattr(verdict, "retry_after", None)
    return Failure(
        kind,
        error,
        full_text(error),
        _site(error),
        retry_after=wait if isinstance(wait, int | float) and 0 < wait < math.inf else 0,
        maybe_written=bool(getattr(verdict, "maybe_written", False)) or isinstance(error, _REPLY_LOST),
    )


def _ask(rule: Classifier, error: BaseException) -> object:
    try:
        verdict = rule(error)
    except BaseException:
        return None  # a faulty classifier has no opinion
    if isinstance(verdict, type) and issubclass(verdict, SinkError):
        return next((family for family in _KINDS if issubclass(verdict, family)), None)
    return verdict if isinstance(verdict, SinkError) else None


def _site(error: BaseException) -> str:
    site = type(error).__name__
    for frame, line in traceback.walk_tb(error.__traceback__):
        site = f"{type(error).__name__} at {frame.f_code.co_filename}:{line}"
    return site
