"""Real batchers in each state of failure, as Prometheus, OpenTelemetry, `top` and the log report them."""

import json
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from forebay import Batcher, Retry
from forebay.cli import main
from forebay.sinks import SQLite
from forebay.storage import status
from forebay.testing import RecordingSink
from tests import needs
from tests.integrations.support import parse
from tests.servers.process import wait_until

client = needs.module("prometheus_client")
prometheus = needs.module("forebay.integrations.prometheus")
sdk = needs.module("opentelemetry.sdk.metrics")
export = needs.module("opentelemetry.sdk.metrics.export")
otel = needs.module("forebay.integrations.otel")

QUICK = Retry(initial=0.01, max_delay=0.05)


@pytest.fixture(autouse=True)
def top_without_rates(monkeypatch):
    monkeypatch.setattr("forebay.cli.top.SILENT_SECONDS", 0)


def otel_values(batcher):
    reader = export.InMemoryMetricReader()
    provider = sdk.MeterProvider([reader], shutdown_on_exit=False)
    otel.instrument(batcher, meter_provider=provider)
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    provider.shutdown()
    return {
        f"{metric.name.removeprefix('forebay.')} {point.attributes.get('state', '')}".strip(): point.value
        for metric in metrics
        for point in metric.data.data_points
        if hasattr(point, "value")
    }


def reported(batcher, folder, figure):
    """Waits until both exporters and the status file show `figure`, and returns what `top` then says."""

    def in_status(stats):
        name, _, state = figure.partition(" ")
        return stats.health == state if state else getattr(stats, name)

    collector = prometheus.Collector(batcher, registry=None)
    name = "out_of_order_total" if figure == "out_of_order" else figure
    wait_until(lambda: parse(client.generate_latest(collector).decode())[name], f"{name} in Prometheus")
    wait_until(lambda: otel_values(batcher)[figure], f"{figure} in OpenTelemetry")
    wait_until(lambda: any(in_status(each.stats) for each in status.read_all(folder)), "the status file")
    return json.loads(CliRunner().invoke(main, ["top", str(folder), "--json"]).stdout)


def test_a_stalled_call(tmp_path, monkeypatch, caplog):
    for module in "core.figures", "stall_watch":
        monkeypatch.setattr(f"forebay.engine.{module}.STALLED_AFTER", 0.2)
    sink = RecordingSink()
    with Batcher(sink, dir=tmp_path, max_wait=0) as batcher, sink.stall(timeout=120):
        batcher.put(1)
        assert "A sink call has stalled" in reported(batcher, tmp_path, "health stalled")["diagnosis"]
        wait_until(lambda: "has stalled" in caplog.text)


def test_a_destination_that_refuses_everything(tmp_path, caplog):
    path, folder = tmp_path / "app.db", tmp_path / "spool"
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE events (n, plan NOT NULL)")
        with Batcher(SQLite(path, "events"), dir=folder, batch_size=150, max_wait=60, retry=QUICK) as batcher:
            batcher.put_many({"n": n} for n in range(150))
            top = reported(batcher, folder, "refusing")
            database.execute("ALTER TABLE events DROP COLUMN plan")
    assert "refuses every item" in top["diagnosis"]
    assert top["processes"][0]["health"] == "broken"
    assert "NOT NULL" in top["processes"][0]["error_summary"]
    assert "refuses every item" in caplog.text
    assert (batcher.stats().written, batcher.stats().refusing) == (150, 0)


def test_suspects_and_an_item_out_of_order(tmp_path, caplog):
    def sink(batch):
        if "probe" in batch:
            written.append("probe")
        elif not written:
            raise RuntimeError

    written = []
    with Batcher(sink, dir=tmp_path, name="events", max_wait=0, retry=QUICK) as batcher:
        batcher.put("first")
        top = reported(batcher, tmp_path, "suspects")
        assert (top["suspects"], top["out_of_order"]) == (1, 0)
        assert "held as suspects" in top["diagnosis"]
        batcher.put("probe")
        assert reported(batcher, tmp_path, "out_of_order")["out_of_order"] == 1
    assert "out of order" in caplog.text
    assert batcher.stats().written == 2
