import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import channels
from forebay.model.stats import SECONDS_BOUNDS, SIZE_BOUNDS, Histogram
from forebay.testing import ManualBatcher, RecordingSink
from tests import needs

sdk = needs.module("opentelemetry.sdk.metrics")
export = needs.module("opentelemetry.sdk.metrics.export")
otel = needs.module("forebay.integrations.otel")


@pytest.fixture
def reader():
    return export.InMemoryMetricReader()


@pytest.fixture
def provider(reader):
    provider = sdk.MeterProvider([reader], shutdown_on_exit=False)
    yield provider
    provider.shutdown()


def collect(reader):
    (resource,) = reader.get_metrics_data().resource_metrics
    return {metric.name: metric for scope in resource.scope_metrics for metric in scope.metrics}


def values(metric, attribute="batcher"):
    return {point.attributes[attribute]: point.value for point in metric.data.data_points}


def test_counters_and_gauges_of_sources_added_at_any_time(provider, reader):
    sink, (sender, _receiver) = RecordingSink("orders"), channels.bounded(5)
    sink.fail(times=None)
    orders, clicks = ManualBatcher(sink, batch_size=2), ManualBatcher(RecordingSink("clicks"))
    otel.instrument(orders, meter_provider=provider)
    otel.instrument(clicks, jobs=sender, meter_provider=provider)
    orders.put_many(range(3))
    orders.advance(4)
    clicks.write(1)
    sender.send(1)

    found = collect(reader)
    assert values(found["forebay.accepted"]) == {"orders": 3, "clicks": 1}
    assert found["forebay.accepted"].data.is_monotonic
    assert values(found["forebay.in_flight"]) == {"orders": 2, "clicks": 0}
    assert values(found["forebay.oldest_age"]) == {"orders": 4, "clicks": 0}
    assert found["forebay.oldest_age"].unit == "s"
    assert values(found["forebay.channel.length"], "channel") == {"jobs": 1}
    health = [dict(point.attributes) for point in found["forebay.health"].data.data_points if point.value]
    assert {"batcher": "orders", "state": "retrying", "process.pid": os.getpid()} in health

    sink.heal()
    orders.flush(timeout=60)
    assert values(collect(reader)["forebay.written"]) == {"orders": 3, "clicks": 1}


def test_histograms_match_the_batchers_own_at_every_collection(provider, reader):
    batcher = ManualBatcher(RecordingSink(), batch_size=20_000, capacity=20_000)
    otel.instrument(batcher, meter_provider=provider)
    for sizes in ([1, 7, 7, 300], [], [12_000, 2]):
        for size in sizes:
            batcher.put_many(range(size))
            batcher.flush()
        (point,), own = (
            collect(reader)["forebay.batch_size"].data.data_points,
            batcher.histograms().batch_size,
        )
        assert (list(point.explicit_bounds), list(point.bucket_counts)) == (list(own.bounds), own.counts)
        assert point.sum == pytest.approx(own.total)


@given(st.sampled_from([SIZE_BOUNDS, SECONDS_BOUNDS]), st.data())
def test_synthetic_values_keep_the_buckets_and_the_sum(bounds, data):
    real, replayed = Histogram(bounds), Histogram(bounds)
    for value in data.draw(st.lists(st.floats(0, 1e6) | st.floats(0, 1) | st.sampled_from(bounds))):
        real.observe(value)
    for value in otel.synthetic_values(bounds, real.counts, real.total):
        replayed.observe(value)
    assert replayed.counts == real.counts
    assert replayed.total == pytest.approx(real.total, rel=1e-6, abs=1e-6)


def test_the_global_provider_may_be_set_between_two_calls():
    script = """if True:
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider, export
        from forebay import Batcher
        from forebay.integrations.otel import instrument

        early, late = Batcher(len, name="early"), Batcher(len, name="late")
        reader = export.InMemoryMetricReader()
        instrument(early)
        metrics.set_meter_provider(MeterProvider([reader]))
        instrument(late)
        early.write(1), late.write(1)
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
            if metric.name in ("forebay.written", "forebay.batch_size"):
                print(*(point.attributes["batcher"] for point in metric.data.data_points))
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("early late\n" * 2, "")
