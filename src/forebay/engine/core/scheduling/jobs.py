"""What the scheduler can ask a worker to do. Each is done without the lock, and its result is reported."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from forebay.engine.core.pending.backlog import StreamBacklog
from forebay.engine.core.pending_batch import FailedItems
from forebay.engine.core.sending.delivery import Call
from forebay.model.dead_letter import Cause
from forebay.model.limits import RateRequest


class OpenSink:
    """Call the sink's `open`."""


@dataclass(slots=True)
class Send:
    call: Call
    floor: float
    """No item of the batch's stream that is in memory has a lower number."""


class AskRate(NamedTuple):
    """Ask the count of a shared rate whether the next call may begin."""

    request: RateRequest


class StoreDeadLetters(NamedTuple):
    failed: list[FailedItems]


class ForgetStreams(NamedTuple):
    streams: list[str]


class Load(NamedTuple):
    """Read items that are on disk alone."""

    backlog: StreamBacklog
    limit: int
    stored: int
    free_bytes: float


class LookForPeers(NamedTuple):
    """Find out whether an ended peer has left items, which go before this process's items `below`."""

    below: int
    again: bool


class CloseSink:
    """What the last worker does."""


class Loaded(NamedTuple):
    """One item that a `Load` read."""

    number: int
    item: Any
    key: Hashable = None
    size: int = 0
    estimate: int = 0
    error: str | None = None
    cause: Cause = "bad_item"


Job: TypeAlias = (
    OpenSink | AskRate | Send | StoreDeadLetters | ForgetStreams | Load | LookForPeers | CloseSink
)
