"""What the calls so far, of every key, have shown about the sink."""

from __future__ import annotations

import math

from forebay.engine.core.failure import Failure
from forebay.engine.core.retry import WEAK_EVIDENCE_AFTER
from forebay.model.limits import Retry
from forebay.model.options import Options

FAILURES_TO_BLAME = 8
FAILURES_TO_BLAME_IF_FLAKY = 30
FLAKY_FOR_CALLS = 1000
REFUSALS_TO_HOLD = 100


class SinkHistory:
    """Owns what deliveries and suspects share. It needs the lock."""

    def __init__(self, options: Options, *, has_ledger: bool) -> None:
        self.has_ledger = has_ledger
        self.batch_limit = self._batch_size = options.batch_size
        """It is lowered when a batch is too large, and grows back by a tenth every ten batches."""
        self.calls = self.retries = self.splits = self.out_of_order = 0
        self.last_successful_call = self.last_failed_call = 0
        """Calls are numbered as they begin."""
        self.blamed_since_success = 0
        self.last_fatal_error: type | None = None
        """The class of the error of the last suspect that became a dead letter."""
        self.probes_paid_until = -math.inf
        """The time before this has been spent on earning probes, by any key."""
        self.full_since = math.inf
        """Since when suspects have filled the capacity."""
        self.holding_since = math.inf
        """Since when the destination has been refusing everything alike."""
        self._calls_before_mended = 0
        self._hold_expired = not options.hold_refusals
        self._may_hold = options.hold_refusals
        self._refusals: tuple[object, int] = (None, 0)
        self._flaky_until = 0
        self._fitted = 0

    @property
    def is_flaky(self) -> bool:
        return self.calls < self._flaky_until

    @property
    def failures_to_blame(self) -> int:
        return FAILURES_TO_BLAME_IF_FLAKY if self.is_flaky else FAILURES_TO_BLAME

    @property
    def refusing(self) -> bool:
        return self.holding_since < math.inf and not self._hold_expired

    def succeeded(self, count: int, call: int) -> None:
        if self.refusing:
            self._calls_before_mended = self.calls
        self.last_successful_call = max(self.last_successful_call, call)
        self.blamed_since_success, self._refusals = 0, (None, 0)
        self.holding_since = self.full_since = math.inf
        self._hold_expired = not self._may_hold
        if self.batch_limit <= count < self._batch_size:
            self._fitted += 1
            if self._fitted % 10 == 0:
                self.batch_limit = min(self.batch_limit + 1 + self.batch_limit // 10, self._batch_size)

    def failed(self, call: int) -> None:
        self.last_failed_call = max(self.last_failed_call, call)

    def too_large(self, count: int) -> None:
        self.batch_limit = min(self.batch_limit, (count + 1) // 2)
        self._fitted = 0

    def note_flaky(self) -> None:
        """A call failed with an unrecognised error, and all its items got in later."""
        self._flaky_until = self.calls + FLAKY_FOR_CALLS

    def holds_refusal(self, failure: Failure, limits: Retry, kept: bool, now: float) -> bool:
        """Count one refused item, and say whether to hold it. Once begun, a hold covers every refusal."""
        if self.holding_since == math.inf:
            kind, (last_kind, count) = (type(failure.error), failure.code), self._refusals
            self._refusals = kind, count + 1 if kind == last_kind else 1
            if self._refusals[1] < REFUSALS_TO_HOLD or not self._may_hold:
                return False
            self.holding_since = now
        self._hold_expired = now >= self.hold_ends(limits, kept)
        return not self._hold_expired

    def is_outdated(self, failure: Failure, call: int) -> bool:
        """Whether it is a refusal of a call that began before a destination that refused all was mended."""
        return failure.is_refusal and call <= self._calls_before_mended

    def hold_ends(self, limits: Retry, kept: bool) -> float:
        """A stream of bad items must not block for ever, unless its source keeps them."""
        no_limit = math.inf if kept else WEAK_EVIDENCE_AFTER
        return self.holding_since + (no_limit if limits.give_up_after is None else limits.give_up_after)
