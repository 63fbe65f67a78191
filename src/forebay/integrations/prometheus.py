"""Metrics for prometheus-client. They are worked out at each scrape, so they cost nothing per item."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric, registry
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ImportError("prometheus-client is missing; install forebay with its prometheus extra") from error

from forebay.integrations.metrics import figures as metric_figures
from forebay.integrations.metrics.figures import METRICS, Figures, Measured, distributions, samples
from forebay.integrations.metrics.sharing import SharedMetrics

__all__ = ["ALERT_RULES", "Collector"]

ALERT_RULES = Path(__file__).with_name("alerts.yml")

_UP = metric_figures.Metric(
    "metrics_up", "gauge", "0 if the workers cannot share their figures, and none is shown"
)


class Collector(registry.Collector):
    """Reports batchers, and channels or executors given by keyword: `Collector(events, jobs=sender)`.

    Under gunicorn, uWSGI or `uvicorn --workers`, and in forked children, every process reports the figures of
    all. Sources are held weakly, and those that share a name are added up.

    Args:
        registry: Where it registers itself, or None.
        folder: Where processes share their figures. By default it is within `PROMETHEUS_MULTIPROC_DIR`, or
            else a private temporary one.
    """

    def __init__(
        self,
        *batchers: Measured,
        registry: CollectorRegistry | None = REGISTRY,
        folder: str | os.PathLike[str] | None = None,
        **named: Measured,
    ) -> None:
        if folder is None and (multiprocess := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
            folder = Path(multiprocess, "forebay")
        names = sorted([*(str(getattr(batcher, "name", "")) for batcher in batchers), *named])
        group = hashlib.sha256(ascii(names).encode()).hexdigest()[:16]
        self._shared = SharedMetrics(group, None if folder is None else Path(folder).expanduser().absolute())
        for batcher in batchers:
            self.add(batcher)
        for name, source in named.items():
            self.add(source, name)
        if registry is not None:
            registry.register(self)

    def add(self, source: Measured, name: str | None = None) -> None:
        """Report one more source. Only a batcher has a name of its own."""
        self._shared.add(source, name)

    def describe(self) -> list[Metric]:
        return [_family(metric) for metric in (_UP, *METRICS.values())]

    def collect(self) -> Iterator[Metric]:
        # Part of the figures would make counters go backwards, so it is all or nothing.
        figures = self._shared.total()
        up = _family(_UP)
        up.add_sample(up.name, {}, int(figures is not None))
        yield up
        for metric in METRICS.values():
            if (family := _family_with_samples(metric, figures or {})).samples:
                yield family


def _family(metric: metric_figures.Metric) -> Metric:
    return Metric(f"forebay_{metric.name}", metric.help, metric.kind)


def _family_with_samples(metric: metric_figures.Metric, figures: Figures) -> Metric:
    family = _family(metric)
    if metric.kind != "histogram":
        for labels, value in samples(figures, metric):
            family.add_sample(family.name + ("_total" if metric.kind == "counter" else ""), labels, value)
        return family
    bounds = [*map(floatToGoString, metric.bounds), "+Inf"]
    for source, counts, total in distributions(figures, metric):
        labels = {metric.subject: source}
        for bound, count in zip(bounds, accumulate(counts), strict=True):
            family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{family.name}_count", labels, sum(counts))
        family.add_sample(f"{family.name}_sum", labels, total)
    return family
