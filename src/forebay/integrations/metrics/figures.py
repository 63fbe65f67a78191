"""The metrics of batchers, channels and executors as plain numbers that can be added up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, get_args

from forebay.base_batcher import BaseBatcher
from forebay.channels import BroadcastStats, ChannelStats, ExecutorStats
from forebay.model.batch import Trigger
from forebay.model.stats import Histograms, Stats

HEALTH = ("closed", "ok", "retrying", "stalled", "broken")
"""From best to worst. A figure is an index into it, so that the greatest is the worst."""
SUM = "sum"

_SECONDS = ("oldest_age", "put_wait_max", "send_wait_max")
_MAXIMA = (*_SECONDS, "high_watermark", "refusing")


class Measured(Protocol):
    """A batcher, a channel's handle, an executor or a task group."""

    def stats(self) -> Stats | ChannelStats | ExecutorStats: ...


class Metric(NamedTuple):
    """`subject` is the label that holds a source's name, and `detail` any further label."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    subject: str = "batcher"
    detail: str | None = None
    use_max: bool = False
    """Several sources give the greatest of their figures, not the sum."""
    bounds: tuple[float, ...] = ()


class Key(NamedTuple):
    """A histogram's `detail` is the bound of one bucket, "inf" or `SUM`."""

    metric: str
    source: str
    detail: str = ""


Figures: TypeAlias = dict[Key, float]


def _numeric(stats: Any, subject: str) -> Iterator[tuple[str, Metric]]:
    prefix = "" if subject == "batcher" else f"{subject}_"
    for field in fields(stats):
        if "kind" in (about := field.metadata):
            name = prefix + field.name + ("_seconds" if field.name in _SECONDS else "")
            yield (
                field.name,
                Metric(name, about["kind"], about["help"], subject, use_max=field.name in _MAXIMA),
            )


_FIELDS = {
    kind: dict(_numeric(kind, subject))
    for kind, subject in [
        (Stats, "batcher"),
        (ChannelStats, "channel"),
        (BroadcastStats, "channel"),
        (ExecutorStats, "executor"),
    ]
}
_HISTOGRAMS = {
    "batch_size": "Items per batch cut",
    "write_seconds": "Seconds per sink call",
    "put_wait_seconds": "Seconds per put that had to wait for room",
}

METRICS = {
    metric.name: metric
    for metric in [
        *(metric for each in _FIELDS.values() for metric in each.values()),
        Metric("triggers", "counter", "Batches cut, by cause", detail="trigger"),
        Metric("capacity", "gauge", "Most items that one process may hold in memory", use_max=True),
        Metric("stored_dead_letters", "gauge", "Dead letters in the store, from any run", use_max=True),
        Metric("worker_alive", "gauge", "Processes in which a worker runs"),
        Metric("unattended", "gauge", "Items pending in a process that has no worker"),
        Metric(
            "health", "gauge", "1 for the worst state that any process is in", detail="state", use_max=True
        ),
        Metric("last_error", "gauge", "1 for the class of each last error", detail="error", use_max=True),
        *(
            Metric(name, "histogram", help, bounds=getattr(Histograms(), name).bounds)
            for name, help in _HISTOGRAMS.items()
        ),
    ]
}


def read(source: Measured, name: str) -> Figures:
    """The figures of one source in this process."""
    stats = source.stats()
    figures = {
        Key(metric.name, name): getattr(stats, field) for field, metric in _FIELDS[type(stats)].items()
    }
    if isinstance(source, BaseBatcher) and isinstance(stats, Stats):
        for metric, detail, value in _batcher_extras(source, stats):
            figures[Key(metric, name, detail)] = value
    return figures


def _batcher_extras(batcher: BaseBatcher[Any], stats: Stats) -> Iterator[tuple[str, str, float]]:
    yield "capacity", "", batcher.options.capacity
    yield "stored_dead_letters", "", batcher.stored_dead_letters()
    yield "worker_alive", "", int(stats.worker_alive)
    yield "unattended", "", 0 if stats.worker_alive else stats.pending
    yield "health", "", HEALTH.index(stats.health)
    if stats.error_class:
        yield "last_error", stats.error_class, 1
    for trigger in get_args(Trigger):
        yield "triggers", trigger, stats.triggers.get(trigger, 0)
    histograms = batcher.histograms()
    for metric in _HISTOGRAMS:
        histogram = getattr(histograms, metric)
        yield metric, SUM, histogram.total
        for bucket, count in zip(_buckets(metric), histogram.counts, strict=True):
            yield metric, bucket, count


def _buckets(metric: str) -> list[str]:
    return [*map(str, METRICS[metric].bounds), "inf"]


def combine(many: Iterable[Figures]) -> Figures:
    total: Figures = {}
    for figures in many:
        for key, value in figures.items():
            so_far = total.get(key, 0)
            total[key] = max(so_far, value) if METRICS[key.metric].use_max else so_far + value
    return total


def without_gauges(figures: Figures) -> Figures:
    """What is still reported of a source that no longer exists: its counters and histograms."""
    return {key: value for key, value in figures.items() if METRICS[key.metric].kind != "gauge"}


def increase_since(figures: Figures, earlier: Figures) -> Figures:
    return {key: value - earlier.get(key, 0) for key, value in figures.items()}


def samples(figures: Figures, metric: Metric) -> Iterator[tuple[dict[str, str], float]]:
    """The labels and value of each series of a counter or gauge."""
    for key, value in figures.items():
        if key.metric != metric.name:
            continue
        labels = {metric.subject: key.source}
        if metric.name == "health":
            for rank, state in enumerate(HEALTH):
                yield {**labels, "state": state}, int(rank == value)
        else:
            yield ({**labels, metric.detail: key.detail} if metric.detail else labels), value


def distributions(figures: Figures, metric: Metric) -> Iterator[tuple[str, list[float], float]]:
    """The source, the count in each bucket, and the sum of each series of a histogram."""
    for key, total in figures.items():
        if key.metric == metric.name and key.detail == SUM:
            counts = [figures.get(key._replace(detail=bucket), 0) for bucket in _buckets(metric.name)]
            yield key.source, counts, total
