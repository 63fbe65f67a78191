import gc
import json
import logging
import os
import re
import shutil
import subprocess
import tempfile
import threading
import urllib.parse
from dataclasses import fields
from pathlib import Path

import pytest

from forebay import Batcher, BoundedExecutor, Closed, Full, Lagged, Stats, channels
from forebay.testing import ManualBatcher, RecordingSink
from tests import needs
from tests.integrations.support import Web, parse
from tests.servers.process import wait_until

client = needs.module("prometheus_client")
prometheus = needs.module("forebay.integrations.prometheus")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)


def exporting(*batchers, **named):
    registry = client.CollectorRegistry()
    prometheus.Collector(*batchers, registry=registry, **named)
    return registry


def scrape(registry):
    return parse(client.generate_latest(registry).decode())


def test_every_figure_of_stats_is_exported():
    sink = RecordingSink()
    sink.refuse(lambda item: item == 1)
    batcher = ManualBatcher(sink, batch_size=4, capacity=6, overflow="reject")
    registry = exporting(batcher)
    batcher.put_many(range(5))
    batcher.advance(1)
    sink.fail(ConnectionRefusedError("at secret-host"), times=None)
    with pytest.raises(Full):
        batcher.put_many(range(10, 20))
    batcher.advance(3)

    found, stats = scrape(registry), batcher.stats()
    for field in fields(Stats):
        if kind := field.metadata.get("kind"):
            unit = "_seconds" if field.name in ("oldest_age", "put_wait_max") else ""
            name = field.name + ("_total" if kind == "counter" else unit)
            assert found[name] == getattr(stats, field.name), name
    expected = {
        "dead_total": 1,
        "rejected_total": 1,
        "in_flight": 4,
        "queued": 2,
        "oldest_age_seconds": 3,
        "capacity": 6,
        "triggers_total size": 2,
        "triggers_total time": 1,
        "triggers_total close": 0,
        "health retrying": 1,
        "health ok": 0,
        "worker_alive": 1,
        "last_error ConnectionRefusedError": 1,
        "batch_size_bucket 1.0": 1,
        "batch_size_bucket 2.0": 1,
        "batch_size_bucket 5.0": 3,
        "batch_size_bucket +Inf": 3,
        "batch_size_sum": 9,
        "write_seconds_count": len(sink.calls),
        "put_wait_seconds_count": 0,
    }
    assert {name: found[name] for name in expected} == expected
    assert b"secret-host" not in client.generate_latest(registry)


def test_channels_and_executors_are_exported_without_being_kept_open():
    sender, receiver = channels.broadcast(1)
    with BoundedExecutor(1, 1) as executor:
        registry = exporting(prices=sender, thumbnails=executor)
        for value in range(3):
            sender.send(value)
        with pytest.raises(Lagged):
            receiver.recv()
        found = scrape(registry)
    assert (found["channel_missed_total"], found["channel_length"], found["executor_running"]) == (2, 1, 0)
    del sender
    assert receiver.recv() == 2
    with pytest.raises(Closed):
        receiver.recv(timeout=5)
    found = scrape(registry)
    assert found["channel_missed_total"] == 2
    assert "channel_length" not in found


def test_batchers_that_share_a_name_add_up_and_their_counts_outlast_them():
    registry = client.CollectorRegistry()
    collector = prometheus.Collector(registry=registry)
    for _ in range(3):
        with Batcher(RecordingSink()) as batcher:
            collector.add(batcher)
            collector.add(batcher)
            batcher.put_many(range(5))
    gc.collect()
    assert scrape(registry)["written_total"] == 15


def test_a_process_that_is_alone_needs_no_thread_and_no_folder(monkeypatch):
    def nowhere():
        raise FileNotFoundError("no usable temporary directory")

    monkeypatch.setattr(tempfile, "gettempdir", nowhere)
    threads, batcher = set(threading.enumerate()), ManualBatcher(RecordingSink())
    registry = exporting(batcher)
    batcher.put(1)
    assert scrape(registry)["pending"] == 1
    assert set(threading.enumerate()) <= threads


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_parent_reports_its_forked_children_and_nothing_twice():
    batcher, (sender, _receiver) = Batcher(RecordingSink()), channels.bounded(1, overflow="drop_newest")
    registry = exporting(batcher, jobs=sender)
    batcher.write(0)
    sender.send(1)
    sender.send(2)
    assert scrape(registry)["written_total"] == 1
    if not (pid := os.fork()):
        try:
            batcher.put_many(range(10))
            batcher.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    found = scrape(registry)
    batcher.close()
    assert (found["written_total"], found["channel_dropped_total"], found["channel_length"]) == (11, 1, 1)


def test_any_name_stays_text():
    name = 'a"} 1\nforged{x="\\ \udcff'
    batcher = ManualBatcher(RecordingSink(), name=name)
    text = client.generate_latest(exporting(batcher)).decode()
    families = needs.module("prometheus_client.parser").text_string_to_metric_families(text)
    names = {sample.labels.get("batcher") for family in families for sample in family.samples}
    assert names == {None, name[:-1] + "\\udcff"}


def test_bad_sources_are_refused(tmp_path):
    sender, _receiver = channels.bounded(1)
    with pytest.raises(ValueError, match="needs a name"):
        exporting(sender)
    with pytest.raises(ValueError, match="has no stats"):
        exporting(jobs=[])
    first = exporting(jobs=sender, folder=tmp_path)
    with pytest.raises(ValueError, match="counted twice"):
        exporting(jobs=sender, folder=tmp_path)
    assert scrape(first)["channel_senders"] == 1


def test_a_folder_that_cannot_be_used_is_reported_and_recovered_from(tmp_path, caplog):
    folder, batcher = tmp_path / "shared", ManualBatcher(RecordingSink())
    folder.write_text("in the way")
    registry = exporting(batcher, folder=folder)
    batcher.put(1)
    assert scrape(registry) == scrape(registry) == {"metrics_up": 0}
    assert [record.levelno for record in caplog.records] == [logging.ERROR]
    folder.unlink()
    assert scrape(registry)["accepted_total"] == 1
    folder.rename(tmp_path / "cleaned away")
    assert scrape(registry)["accepted_total"] == 1


def test_a_compaction_that_is_cut_short_counts_nothing_twice(tmp_path):
    folder, batcher = tmp_path / "shared", ManualBatcher(RecordingSink())
    registry = exporting(batcher, folder=folder)
    (place,) = folder.iterdir()
    ended = {"figures": [["written", "recording", "", 7], ["queued", "recording", "", 3]], "ids": []}
    (place / "emptied.json").touch()
    for _ in range(2):
        (place / "ended.json").write_text(json.dumps(ended))
        found = scrape(registry)
        assert (found["written_total"], found["queued"]) == (7, 0)
    assert len(list(place.glob("*.json"))) == 1


def test_the_alert_rules_pass_their_promtool_tests(tmp_path):
    shutil.copy(prometheus.ALERT_RULES, tmp_path)
    tests = shutil.copy(Path(__file__).with_name("alerts_test.yml"), tmp_path)
    done = subprocess.run([needs.program("promtool"), "test", "rules", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_rules_name_only_metrics_that_exist_and_promtool_likes_them():
    batcher, (sender, _receiver) = ManualBatcher(RecordingSink()), channels.broadcast(1)
    with BoundedExecutor(1, 1) as executor:
        text = client.generate_latest(exporting(batcher, prices=sender, jobs=executor)).decode()
    used = set(re.findall(r"forebay_(\w+)", prometheus.ALERT_RULES.read_text()))
    assert used <= {name.split()[0] for name in parse(text)}
    lint = subprocess.run(
        [needs.program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert lint.returncode == 0, lint.stdout + lint.stderr


class Prometheus(Web):
    def __init__(self, target):
        # Debian's build would otherwise use the machine's own configuration and data.
        own = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        super().__init__(needs.program("prometheus"), *own, "--web.listen-address=127.0.0.1:{port}")
        self.target = target

    def prepare(self):
        job = {"job_name": "app", "scrape_interval": "200ms", "static_configs": [{"targets": [self.target]}]}
        settings = {"scrape_configs": [job], "rule_files": [str(prometheus.ALERT_RULES)]}
        (self.folder / "prometheus.yml").write_text(json.dumps(settings))

    def ready(self):
        return super().ready() and self.request("/-/ready")[0] == 200

    def values(self, query):
        answer = json.loads(self.get(f"/api/v1/query?query={urllib.parse.quote(query)}"))
        return [float(series["value"][1]) for series in answer["data"]["result"]]


def test_a_real_prometheus_sees_the_items_in_flight_in_a_stalled_batcher_and_their_age():
    sink = RecordingSink("orders")
    with Batcher(sink, batch_size=300, max_wait=60) as batcher, sink.stall(timeout=120):
        http, _ = client.start_http_server(0, "127.0.0.1", exporting(batcher))
        batcher.put_many(range(300))
        sink.wait_for(calls=1)
        try:
            with Prometheus(f"127.0.0.1:{http.server_port}") as server:
                (age,) = wait_until(lambda: server.values('forebay_oldest_age_seconds{batcher="orders"} > 1'))
                assert age <= batcher.stats().oldest_age
                assert server.values("forebay_in_flight") == [300]
                assert server.values("forebay_queued") == [0]
                sink.resume()
                wait_until(lambda: server.values("forebay_written_total") == [300])
                assert server.values("forebay_in_flight + forebay_oldest_age_seconds") == [0]
        finally:
            http.shutdown()
            http.server_close()
