"""Figures that say where every accepted item is."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Health: TypeAlias = Literal["ok", "retrying", "stalled", "broken", "closed"]

SIZE_BOUNDS = (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 10_000)
SECONDS_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def counter(help: str) -> int:
    return field(default=0, metadata={"kind": "counter", "help": help})


def gauge(help: str) -> int:
    return field(default=0, metadata={"kind": "gauge", "help": help})


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """One consistent snapshot of a batcher in this process.

    Always, `accepted + recovered == written + dead + dropped + pending` and
    `pending == queued + in_flight + on_disk`. The fields are listed in docs/options.md.
    """

    accepted: int = counter("Items accepted from producers")
    recovered: int = counter("Items taken over from the spool of a process that ended")
    written: int = counter("Items that the sink committed")
    dead: int = counter("Items set aside as dead letters")
    dropped: int = counter("Items dropped by the overflow policy")
    rejected: int = counter("Puts refused at once with Full")
    timed_out: int = counter("Puts refused with PutTimeout")
    spilled: int = counter("Items accepted onto disk alone")
    retries: int = counter("Times a batch backed off to be sent again")
    splits: int = counter("Times a batch was split")
    out_of_order: int = counter("Items written ahead of earlier ones, to test whether the sink was back")
    batches: int = counter("Batches cut, not counting retries and halves")

    pending: int = gauge("Items accepted and not yet settled")
    queued: int = gauge("Items in memory that wait for the sink")
    in_flight: int = gauge("Items in a batch that is being written or retried")
    on_disk: int = gauge("Items held on disk alone")
    suspects: int = gauge("Items in flight that failed alone, held until it is clear whether they are bad")
    refusing: int = gauge("1 while the destination refuses every item alike, and the items are held")
    concurrency_limit: int = gauge("Most sink calls at once for now. It falls while the sink is busy")
    disk_bytes: int = gauge("Size of this process's spool files")
    blocked_producers: int = gauge("Producers that wait for room")
    high_watermark: int = gauge("Most items ever held in memory")
    oldest_age: float = gauge("Seconds that the oldest pending item has waited")
    put_wait_max: float = gauge("Longest wait for room, in seconds")

    triggers: dict[str, int] = field(
        default_factory=dict, metadata={"help": "Batches by cause: size, bytes, time, flush or close"}
    )
    worker_alive: bool = field(default=False, metadata={"help": "Whether a worker runs"})
    last_error: str | None = field(
        default=None, metadata={"help": "The last failure in full. It may quote an item, so do not log it"}
    )
    error_summary: str | None = field(
        default=None, metadata={"help": "Its class, code and place, which are safe to show"}
    )
    error_class: str | None = field(default=None, metadata={"help": "The name of its class alone"})
    holding: str | None = field(
        default=None, metadata={"help": "Which items are suspects, why, and until when. It is safe to show"}
    )
    health: Health = field(default="ok", metadata={"help": "ok, retrying, stalled, broken or closed"})


@dataclass(slots=True)
class Histogram:
    """`counts[i]` observations were at most `bounds[i]` and above the bound before; the last is the rest."""

    bounds: tuple[float, ...]
    counts: list[int] = field(default_factory=list)
    total: float = 0

    def __post_init__(self) -> None:
        self.counts = list(self.counts) or [0] * (len(self.bounds) + 1)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(frozen=True, slots=True)
class Histograms:
    """Items per batch cut, seconds per sink call, and seconds per put that had to wait."""

    batch_size: Histogram = field(default_factory=lambda: Histogram(SIZE_BOUNDS))
    write_seconds: Histogram = field(default_factory=lambda: Histogram(SECONDS_BOUNDS))
    put_wait_seconds: Histogram = field(default_factory=lambda: Histogram(SECONDS_BOUNDS))
