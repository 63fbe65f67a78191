"""Turns what a sink call raised or returned into an `Answer` for the core. It runs users' classifiers."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from forebay.engine.core.sending.failure import Answer, Failure, Kind
from forebay.errors import (
    BadItem,
    Broken,
    Closed,
    ForebayError,
    Full,
    PartlyWritten,
    Refusal,
    ServerError,
    SinkError,
    TooLarge,
    Unavailable,
)
from forebay.model.batch import Results, WrongLength
from forebay.model.options import Classifier
from forebay.model.traits import SinkTraits
from forebay.recognition import recognize
from forebay.redaction import full_text, public_text

Classifiers: TypeAlias = Iterable[Classifier | None]

_KINDS: dict[type[SinkError], Kind] = {
    Refusal: "refusal",
    BadItem: "bad_item",
    TooLarge: "too_large",
    Broken: "broken",
    Unavailable: "unavailable",
}
_ALL_WRITTEN = Answer()
_TYPICAL_OF_BAD_ITEM = (ValueError, TypeError, LookupError, ArithmeticError)


def classify(error: BaseException, classifiers: Classifiers = ()) -> Failure:
    """Classify `error` by the first of `classifiers` to answer, or else by recognition."""
    # An error of a built-in sink's that is not final can be overruled. Any other of forebay's classes stands.
    stands = isinstance(error, SinkError) and not isinstance(error, Refusal)
    recognized = recognize(error)
    answers = () if stands else (_ask(rule, error) for rule in classifiers)
    verdict = next((each for each in answers if each is not None), recognized)
    kind: Kind = next(
        (name for family, name in _KINDS.items() if isinstance(verdict, family)), "unrecognised"
    )
    wait = getattr(verdict, "retry_after", None)
    if wait is None and kind == "unavailable":
        wait = getattr(recognized, "retry_after", None)
    # A reply that is not JSON, such as a proxy's error page, says nothing of the items.
    about_json = any("JSONDecode" in family.__name__ for family in type(error).__mro__)
    code = str(verdict.code) if verdict is not None and verdict.code is not None else None
    maybe_written = any(each is not None and each.maybe_written for each in (verdict, recognized))
    is_reply = isinstance(verdict, ServerError)
    timed_out = isinstance(verdict, Unavailable) and (verdict.timed_out or (is_reply and code == "504"))
    return Failure(
        kind,
        error,
        full_text(error),
        public_text(error),
        code=code,
        retry_after=wait if isinstance(wait, int | float) and 0 < wait < math.inf else 0,
        maybe_written=maybe_written,
        # Any error reply but a gateway's timeout shows that the server is done with the request.
        reply_lost=kind == "unavailable"
        and maybe_written
        and (timed_out or not isinstance(recognized, ServerError)),
        server_error=timed_out or (is_reply and code != "503"),
        timed_out=timed_out,
        over_limit=isinstance(verdict, Unavailable) and verdict.over_limit,
        typical_of_bad_item=kind == "unrecognised"
        and isinstance(error, _TYPICAL_OF_BAD_ITEM)
        and not about_json,
    )


def read_error(error: BaseException, sink: SinkTraits, count: int, classifiers: Classifiers) -> Answer:
    failure = classify(error, classifiers)
    if isinstance(error, PartlyWritten):
        return Answer(results=[None] * count, failures=dict.fromkeys(range(count), failure))
    if not (isinstance(error, Full | Closed) and error.accepted):
        return Answer(failure)
    # Another batcher took some items. Only if its `put_many` is the sink itself is it known which.
    if sink.counts_accepted and error.accepted < count:
        return Answer(results=[None] * count, failures=dict.fromkeys(range(error.accepted, count), failure))
    return Answer(replace(failure, maybe_written=True, reply_lost=True))


def read_return_value(returned: object, count: int, classifiers: Classifiers) -> Answer:
    if returned is None:
        return _ALL_WRITTEN
    results = _entries_of(returned)
    if len(results) != count and not isinstance(returned, Results):
        if not results or isinstance(returned, tuple):  # a tuple is often a summary, such as (sent, errors)
            return _ALL_WRITTEN
        return Answer(results=[WrongLength(len(results), count)] * count)
    if len(results) != count:
        # These `Results` do not say which items were written, so no item can safely be sent again.
        error = BadItem(f"the sink gave {len(results)} results for {count} items; it must give one each")
        failure = replace(classify(error), maybe_written=True)
        return Answer(results=[None] * count, failures=dict.fromkeys(range(count), failure))
    if not any(issubclass(kind, BaseException) for kind in set(map(type, results))):
        return Answer(results=results)
    failures = {}
    for index, result in enumerate(results):
        if isinstance(result, BaseException):
            failure = classify(result, classifiers)
            failures[index] = failure if failure.is_outage else replace(failure, kind="bad_item")
    return Answer(results=results, failures=failures)


def read_answers(returned: Any, count: int, classifiers: Classifiers) -> Answer:
    """For `batched`: any sequence will do, nothing else will, and an entry that is an error is final."""
    is_sequence = _is_sequence(returned)
    results = list(returned) if is_sequence else _entries_of(returned)
    if len(results) != count:
        what = f"{len(results)} results"
        if not (results or is_sequence):
            length = (
                f" of length {len(returned)}" if isinstance(returned, Mapping | Set | str | bytes) else ""
            )
            what = f"a {type(returned).__name__}{length}, so {what},"
        message = f"the batched function gave {what} for {count} inputs; return a sequence with one for each"
        results = [ForebayError(message)] * count
    answer = read_return_value(results, count, classifiers)
    failures = {index: replace(each, kind="bad_item") for index, each in (answer.failures or {}).items()}
    return answer._replace(failures=failures) if failures else answer


def _is_sequence(returned: object) -> bool:
    """A library's own container is often not registered as a `Sequence`. `_entries_of` judges arrays."""
    kind = type(returned)
    if isinstance(returned, Sequence):
        return not isinstance(returned, str | bytes | bytearray)
    has_entries = all(hasattr(kind, name) for name in ("__len__", "__getitem__", "__iter__"))
    return has_entries and not any(hasattr(kind, name) for name in ("keys", "columns", "__array__"))


def _entries_of(returned: Any) -> list[Any]:
    """The entries of a list, tuple or array. A named tuple is one record, and a data frame yields columns."""
    if isinstance(returned, list | tuple | array):
        return [] if hasattr(returned, "_fields") else list(returned)
    if hasattr(type(returned), "__array__") and not hasattr(type(returned), "columns"):
        with suppress(Exception):  # an array with no dimensions has no entries, and the batch is written
            return list(returned)
    return []


def _ask(rule: Classifier | None, error: BaseException) -> SinkError | None:
    try:
        verdict = None if rule is None else rule(error)
    except BaseException:
        return None  # a faulty classifier has no opinion
    if isinstance(verdict, type) and issubclass(verdict, SinkError):
        found = next((family() for family in _KINDS if issubclass(verdict, family)), None)
        if found is not None:
            found.maybe_written = verdict.maybe_written
        return found
    return verdict if isinstance(verdict, SinkError) else None
