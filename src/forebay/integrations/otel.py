"""OpenTelemetry instruments. They are read at each collection, so they cost nothing per item."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

try:
    from opentelemetry.metrics import (
        CallbackOptions,
        Histogram,
        MeterProvider,
        Observation,
        get_meter_provider,
    )
except ModuleNotFoundError as error:
    raise ImportError("opentelemetry-api is missing; install forebay with its otel extra") from error

from forebay.base_batcher import BaseBatcher
from forebay.batched_calls import batcher_behind
from forebay.integrations.metrics.figures import (
    METRICS,
    Figures,
    Measured,
    Metric,
    distributions,
    increase_since,
    samples,
)
from forebay.integrations.metrics.registry import SourceRegistry
from forebay.model.per_process import PerProcess, this_process

__all__ = ["instrument"]

_instruments: WeakKeyDictionary[MeterProvider, _Instruments] = WeakKeyDictionary()
_global: list[_Instruments] = []
_registering = threading.Lock()


def instrument(*batchers: Measured, meter_provider: MeterProvider | None = None, **named: Measured) -> None:
    """Report batchers, and channels or executors given by keyword: `instrument(events, jobs=sender)`.

    Call it again to add more. Sources are held weakly, and those that share a name are added up. Each
    process reports its own figures, with the attribute `process.pid`.

    Args:
        meter_provider: The global one by default, even if that is set later.
    """
    with _registering:  # a meter ignores a second instrument of the same name, so each provider has one set
        instruments = _instruments_of(meter_provider or get_meter_provider())
    for name, source in [*((None, batcher) for batcher in batchers), *named.items()]:
        source = batcher_behind(source)
        if instruments.registry.add(source, name) and isinstance(source, BaseBatcher):
            # A batcher may be collected as soon as it is closed, so its last counts are read then.
            source.add_listener(instruments.registry.read)


def _instruments_of(provider: MeterProvider) -> _Instruments:
    # Until the global provider is set a proxy takes its place, and later passes it the instruments.
    is_global = provider is get_meter_provider()
    if provider not in _instruments:
        _instruments[provider] = _global[0] if is_global and _global else _Instruments(provider)
    if is_global and not _global:
        _global.append(_instruments[provider])
    return _instruments[provider]


@dataclass(slots=True)
class _ProcessState:
    lock: threading.Lock = field(default_factory=threading.Lock)
    figures: Figures = field(default_factory=dict)


class _Instruments:
    """Owns the instruments of one meter provider, and the sources that they report."""

    def __init__(self, provider: MeterProvider) -> None:
        self.registry = SourceRegistry()
        self._processes = PerProcess[_ProcessState]()
        self._histograms: list[tuple[Metric, Histogram]] = []
        meter = provider.get_meter("forebay")
        for metric in METRICS.values():
            name, unit = _name_and_unit(metric)
            if metric.kind == "histogram":
                histogram = meter.create_histogram(
                    name, unit, metric.help, explicit_bucket_boundaries_advisory=metric.bounds
                )
                self._histograms.append((metric, histogram))
            elif metric.kind == "counter":
                meter.create_observable_counter(name, [partial(self._observe, metric)], unit, metric.help)
            else:
                meter.create_observable_gauge(name, [partial(self._observe, metric)], unit, metric.help)

    def _observe(self, metric: Metric, options: CallbackOptions) -> list[Observation]:
        process = self._processes.get(_ProcessState)
        # Instruments are read in the order they were made. One snapshot serves all, so the sums agree.
        if metric is next(iter(METRICS.values())):
            self._refresh(process)
        return [Observation(value, _attributes(labels)) for labels, value in samples(process.figures, metric)]

    def _refresh(self, process: _ProcessState) -> None:
        with process.lock:
            earlier, process.figures = process.figures, self.registry.read()
            increase = increase_since(process.figures, earlier)
        for metric, histogram in self._histograms:
            for source, counts, total in distributions(increase, metric):
                attributes = _attributes({metric.subject: source})
                for value in synthetic_values(metric.bounds, counts, total):
                    histogram.record(value, attributes)


def synthetic_values(bounds: Sequence[float], counts: Sequence[float], total: float) -> Iterator[float]:
    """Values that fill the buckets as `counts` says and add up to `total`.

    OpenTelemetry has no observable histogram, and recording as it happens would slow every put that waits.
    """
    lows, highs = [0, *bounds], [*bounds, max(total, 2 * bounds[-1])]
    least = sum(count * low for count, low in zip(counts, lows, strict=True))
    most = sum(count * high for count, high in zip(counts, highs, strict=True))
    share = min(max((total - least) / (most - least), 1e-9), 1) if most else 0  # low bounds are exclusive
    for count, low, high in zip(counts, lows, highs, strict=True):
        yield from [min(low + share * (high - low), high)] * int(count)


def _name_and_unit(metric: Metric) -> tuple[str, str]:
    name = "forebay." + metric.name.replace(f"{metric.subject}_", f"{metric.subject}.")
    if name.endswith("_seconds"):
        return name.removesuffix("_seconds"), "s"
    return name, "By" if name.endswith("_bytes") else ""


def _attributes(labels: dict[str, str]) -> dict[str, str | int]:
    # Workers forked from one master share a resource, and their series would overwrite each other.
    return {**labels, "process.pid": this_process().pid}
