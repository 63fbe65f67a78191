"""A batched function in Prometheus and OpenTelemetry."""

import gc

from forebay import batched
from tests import needs
from tests.batched.test_kinds import Scaler


def test_the_metrics_report_a_function_and_a_method():
    registry = needs.module("prometheus_client").CollectorRegistry()
    reader = needs.module("opentelemetry.sdk.metrics.export").InMemoryMetricReader()
    from opentelemetry.sdk.metrics import MeterProvider

    from forebay.integrations.otel import instrument
    from forebay.integrations.prometheus import Collector

    scaler, copies = Scaler(6), batched(list, name="copies")
    Collector(scaler.plain, copies, registry=registry)
    instrument(scaler.plain, copies, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    assert (scaler.plain(2), copies(1)) == (3, 1)
    gc.collect()
    for name in ("plain", "copies"):
        assert registry.get_sample_value("forebay_batch_size_count", {"batcher": name}) == 1
        assert f'"{name}"' in reader.get_metrics_data().to_json()
