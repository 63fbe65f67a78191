"""`check_sink` passes sound sinks, and names the fault in each of these others."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from uuid import uuid4

import pytest

from forebay.errors import BadItem, Refusal, Unavailable
from forebay.testing import check_sink
from tests.sinks.trials import PASSWORD


class Store:
    def __init__(self):
        self.rows, self.seen, self.up = [], set(), True

    @contextmanager
    def outage(self):
        self.up = False
        yield
        self.up = True


class Sound:
    name = "store"
    snapshot = dict

    def __init__(self, store):
        self.store = store

    def __call__(self, batch):
        if not self.store.up:
            return self.on_outage()
        self.check(batch)
        for row, identity in zip(batch, self.identify(batch), strict=True):
            if identity not in self.store.seen:
                self.store.seen.add(identity)
                self.add(row)
        return None

    def on_outage(self):
        raise Unavailable("down")

    def check(self, batch):
        if not all(isinstance(row["text"], str) for row in batch):
            raise BadItem("not text")

    def identify(self, batch):
        return batch.identities()

    def add(self, row):
        self.store.rows.append(row)


class SoundAndAsync(Sound):
    async def __call__(self, batch):
        return super().__call__(batch)


class LeavesErrorsUnrecognised(Sound):
    def on_outage(self):
        raise ValueError("down")

    def check(self, batch):
        for row in batch:
            row["text"].strip()


class DropsARow(Sound):
    def add(self, row):
        if row["id"] != 7:
            super().add(row)


class Strips(Sound):
    def add(self, row):
        super().add(row | {"text": row["text"].strip()})


class Reverses(Sound):
    def add(self, row):
        self.store.rows.insert(0, row)


class CommitsAtClose(Sound):
    def open(self):
        self.held = []

    def add(self, row):
        self.held.append(row)

    def close(self):
        self.store.rows += self.held


class NotAtomic(Sound):
    def check(self, batch):
        try:
            super().check(batch)
        except BadItem:
            self.store.rows += [row for row in batch[:1] if isinstance(row["text"], str)]
            raise


class TakesAnything(Sound):
    def check(self, batch):
        pass


class CopiesNothing(Sound):
    snapshot = staticmethod(lambda row: row)


class OneThreadOnly(Sound):
    def open(self):
        self.busy, self.clashed = threading.Lock(), threading.Event()

    def __call__(self, batch):
        if not self.busy.acquire(blocking=False):
            return self.clashed.set()
        try:
            if batch[0]["id"] > 80 and batch[-1]["id"] <= 320:  # the rows of that check
                self.clashed.wait(30)
            return super().__call__(batch)
        finally:
            self.busy.release()


class Forgets(Sound):
    def identify(self, batch):
        return [uuid4() for _ in batch]


class KnowsOnlyBatches(Sound):
    def identify(self, batch):
        return [(batch.id, place) for place in range(len(batch))]


class SwallowsOutages(Sound):
    def on_outage(self):
        pass


class BlamesRowsForOutages(Sound):
    def on_outage(self):
        raise BadItem("down")


class RefusesRowsInOutages(Sound):
    max_wait = 60

    def on_outage(self):
        raise Refusal("down")


class LeaksInErrors(Sound):
    def on_outage(self):
        raise Unavailable(f"cannot log in with {PASSWORD}")


class LeaksInName(Sound):
    name = f"me:{PASSWORD}@store"


class Restless(Sound):
    def __init__(self, store):
        self.store, self.name = store, uuid4().hex


class NeverRecovers(Sound):
    def on_outage(self):
        self.store = Store()
        self.store.up = False
        raise Unavailable("down")


class ParentOnly(Sound):
    pid = os.getpid()

    def check(self, batch):
        if os.getpid() != self.pid:
            raise BadItem("not my connection")
        super().check(batch)


def check(kind, **options):
    store = Store()
    options = {
        "outage": store.outage,
        "deduplicates": "items",
        "fork": False,
        "secrets": [PASSWORD],
    } | options
    check_sink(lambda: kind(store), lambda: list(store.rows), **options)
    return store


@pytest.mark.parametrize("kind", [Sound, SoundAndAsync, LeavesErrorsUnrecognised])
def test_a_sound_sink_passes(kind):
    assert len(check(kind).rows) == 410


@pytest.mark.parametrize(
    ("kind", "options", "fault"),
    [
        (DropsARow, {}, "rows: 1 of 45 rows are not in"),
        (Strips, {}, "rows: '  spaces  ' was stored as 'spaces'"),
        (Reverses, {}, "rows: the rows are out of order"),
        (CommitsAtClose, {}, "rows: 45 of 45 rows are not in"),
        (NotAtomic, {}, "bad row: .* more than once"),
        (TakesAnything, {}, "bad row: one bad row made 0 dead letters"),
        (CopiesNothing, {}, "reused row: 4 of 5"),
        (OneThreadOnly, {}, "concurrency: .* are not in"),
        (Forgets, {}, "lost reply: 30 of 30 rows were written more than once"),
        (KnowsOnlyBatches, {}, "redelivery: 12 of 30"),
        (SwallowsOutages, {}, "outage: it reported rows as written"),
        (BlamesRowsForOutages, {}, "outage: 25 good rows became dead letters"),
        (RefusesRowsInOutages, {}, "outage: 25 good rows became dead letters"),
        (NeverRecovers, {"timeout": 1}, "outage: rows were still unwritten"),
        (LeaksInErrors, {}, "outage: a secret shows"),
        (LeaksInName, {}, "name: a secret shows"),
        (Restless, {}, "name: .* different names"),
        (ParentOnly, {"fork": True}, "fork: the child could not write"),
    ],
)
def test_a_faulty_sink_fails(kind, options, fault):
    with pytest.raises(AssertionError, match=fault):
        check(kind, **options)


def test_the_fork_check_does_not_collect_the_parents_garbage(tmp_path):
    """The destructor of a gRPC or Kafka client waits for threads that a child does not have."""
    code = """
import gc, json, os, pathlib
from forebay.sinks import JSONLines
from forebay.testing import check_sink

class Garbage:
    def __init__(self):
        self.cycle, self.pid = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.pid:
            os._exit(1)

gc.set_threshold(0)
os.register_at_fork(before=Garbage, after_in_child=lambda: gc.set_threshold(1))
(path := pathlib.Path("rows.jsonl")).touch()
check_sink(lambda: JSONLines(path), lambda: map(json.loads, path.read_bytes().splitlines()))
assert gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_destination_that_is_not_empty_is_refused():
    with pytest.raises(ValueError, match="empty"):
        check_sink(lambda: print, lambda: [{"id": 1, "text": ""}])


@pytest.mark.parametrize(
    ("call", "module", "extra"),
    [
        ("HTTP('http://127.0.0.1')", "urllib3", "http"),
        ("Elasticsearch('http://127.0.0.1', 't')", "urllib3", "http"),
        ("Files('out')", "fsspec", "files"),
        ("Files('out', format='parquet')", "pyarrow", "files"),
        ("Files('s3://bucket')", "s3fs", "s3"),
        ("ClickHouse('clickhouse://127.0.0.1', 't')", "clickhouse_connect", "clickhouse"),
        ("RedisStream('redis://127.0.0.1', 't')", "redis", "redis"),
        ("NATS('nats://127.0.0.1', 't')", "nats", "nats"),
        ("Kafka('127.0.0.1:9092', 't')", "confluent_kafka", "kafka"),
    ],
)
def test_a_missing_driver_names_its_extra(call, module, extra):
    code = f"import sys; sys.modules[{module!r}] = None; import forebay.sinks as sinks; sinks.{call}"
    assert (
        f'".[{extra}]"' in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
