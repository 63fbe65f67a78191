"""What came of a sink call, as the core sees it. `engine.classify` makes a `Failure` from an exception."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["unavailable", "broken", "too_large", "refusal", "bad_item", "unrecognised"]


@dataclass(frozen=True, slots=True)
class Failure:
    kind: Kind
    error: BaseException
    text: str
    """All that the error says. It may quote an item, so it is never logged."""
    summary: str
    """What may be logged of it."""
    code: str | None = None
    retry_after: float = 0
    maybe_written: bool = False
    reply_lost: bool = False
    """The write may still land, so only the batch's unchanged id keeps a resend from doubling it."""
    server_error: bool = False
    """It is a 409, a 5xx other than 503, or a timeout after the request left."""
    timed_out: bool = False
    over_limit: bool = False
    """The destination stopped the write at a limit of time or memory, which a smaller batch may be within."""
    typical_of_bad_item: bool = False
    """It is unrecognised, but of a class that bad input usually raises, such as `ValueError`."""

    @staticmethod
    def longest(outages: Sequence[Failure]) -> Failure:
        """One outage that stands for several."""
        longest = max(outages, key=lambda each: each.retry_after)
        return replace(longest, maybe_written=any(each.maybe_written for each in outages))

    def prefixed(self, what: str) -> Failure:
        return replace(self, text=f"{what}: {self.text}", summary=f"{what}: {self.summary}")

    @property
    def is_outage(self) -> bool:
        return self.kind in ("unavailable", "broken")

    @property
    def pushes_back(self) -> bool:
        """The destination turned the call away, as with a 429 or a 503, or gave no reply in time."""
        return self.kind == "unavailable" and (
            self.timed_out or not (self.maybe_written or self.server_error)
        )

    @property
    def is_refusal(self) -> bool:
        """Ask only of a call with one item."""
        return self.kind in ("refusal", "too_large")

    @property
    def may_be_too_large(self) -> bool:
        return self.kind == "too_large" or self.timed_out


class Answer(NamedTuple):
    """With neither `failure` nor `failures`, every item was written."""

    failure: Failure | None = None
    """What the call raised."""
    results: Sequence[Any] | None = None
    failures: Mapping[int, Failure] | None = None
    """The results that are errors, by index."""
    partition_values: frozenset[Hashable] = frozenset()
    """What `partition_by` gives for the items, if the call failed or was a probe."""

    def whole_failure(self, count: int) -> Failure | None:
        """What the call raised, or the outage that is the result of each of its `count` items."""
        failures = list(self.failures.values()) if self.failures else []
        if len(failures) == count and all(each.is_outage for each in failures):
            return Failure.longest(failures)
        return self.failure
