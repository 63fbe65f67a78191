"""`forebay pipe` with a broker as its SOURCE."""

import json
import threading
import time
from base64 import b64encode
from decimal import Decimal

import pytest

from forebay import Batcher
from forebay.cli.broker import open_broker
from tests.peak_memory import peak_mib
from tests.servers.postgres import PostgresServer
from tests.servers.process import wait_until
from tests.servers.redis import RedisServer
from tests.sources.brokers import InKafka, InRedis, numbered
from tests.sources.workers import finish, piping


def test_rows_dead_letters_and_the_closing_figures(redis_server, table, tmp_path, forebay_home):
    stream, dead = InRedis(redis_server), InRedis(redis_server)
    stream.publish([*numbered(range(100)), b"{"])
    arguments = stream.url, f"sqlite:///{table.path}", "--table", "events", "--group", "workers", "--json"
    with piping(*arguments, "--dead-letters", dead.url, log=tmp_path / "log") as process:
        wait_until(lambda: not stream.unacknowledged())
        status, printed = finish(process)
    figures = json.loads(printed)
    assert (status, figures["read"], figures["written"], figures["dead"]) == (3, 101, 100, 1)
    assert table.numbers() == list(range(100))
    assert len(dead.payloads()) == 1
    assert not list(forebay_home.iterdir())


def test_a_worker_outlives_an_outage_of_the_broker_for_dead_letters(redis_server, table, tmp_path):
    with RedisServer() as other:
        stream, dead, log = InRedis(redis_server), InRedis(other), tmp_path / "log"
        arguments = stream.url, f"sqlite:///{table.path}", "--table", "events", "--group", "workers"
        stream.publish([b"first"])
        with piping(*arguments, "--dead-letters", dead.url, log=log) as process:
            wait_until(lambda: not stream.unacknowledged())
            other.kill()
            stream.publish([b"second", *numbered([1])])
            wait_until(lambda: "trying again" in log.read_text() or process.poll() is not None)
            assert process.poll() is None
            assert stream.unacknowledged()
            other.start()
            wait_until(lambda: not stream.unacknowledged())
            assert finish(process)[0] == 3
        assert json.loads(dead.payloads()[-1])["data"] == b64encode(b"second").decode()
    assert table.numbers() == [1]


@pytest.mark.parametrize(("mistake", "status", "said"), [("loop", 1, "both read"), ("no name", 2, "STREAM")])
def test_mistakes(redis_server, tmp_path, mistake, status, said):
    stream, log = InRedis(redis_server), tmp_path / "log"
    source = stream.url if mistake == "loop" else redis_server.url
    with piping(source, redis_server.url, "--table", stream.name, "--group", "g", log=log) as process:
        assert process.wait(60) == status
    assert said in log.read_text()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def postgres_that_is_down():
    with PostgresServer() as server:
        server.stop()
        yield server


def test_memory_stays_flat_while_the_database_is_down(stream, postgres_that_is_down, tmp_path):
    if isinstance(stream, InKafka):
        stream = InKafka(stream.server, partitions=24)  # the mock keeps 5 MiB of each
    log, tenth = tmp_path / "log", numbered(range(2000), pad="x" * 4000)

    stream.publish(tenth)
    arguments = stream.url, postgres_that_is_down.url, "--table", "events", "--group", "workers"
    with piping(*arguments, "--capacity", 1000, log=log) as process:
        wait_until(log.read_text, "the worker to say that the database is down")
        time.sleep(1)  # only time shows that nothing happens
        before = peak_mib(process.pid)
        stream.publish(9 * tenth)
        time.sleep(1)
        assert process.poll() is None
        assert peak_mib(process.pid) - before < 12  # of the 69 MiB that were added


def test_a_transform_can_skip_rows_and_tombstones_are_remarked_on(kafka_server):
    stream, stop, written = InKafka(kafka_server), threading.Event(), []
    stream.publish([b'{"n": 0}', None, b'{"n": 12345678.123456789}'])

    def sink(batch):
        written.extend(batch)
        stop.set()

    read = open_broker(
        stream.url, f"workers-{stream.name}", lambda rows: [row["n"] or None for row in rows], True
    )
    with Batcher(sink, max_wait=0) as batcher:
        read(batcher, stop)
    assert (written, stream.unacknowledged()) == ([Decimal("12345678.123456789")], 0)
    assert read.remarks() == ["Tombstones skipped: 1."]


def test_a_worker_whose_rows_are_all_refused_holds_them_and_waits(redis_server, table, tmp_path):
    stream, log = InRedis(redis_server), tmp_path / "log"
    table.sql("CREATE TABLE events (n, plan NOT NULL)")
    stream.publish(numbered(range(150)))
    arguments = stream.url, f"sqlite:///{table.path}", "--table", "events", "--group", "workers"
    with piping(*arguments, log=log) as process:
        wait_until(lambda: "plan" in log.read_text(), "the worker to give the cause")
        time.sleep(1)  # only time shows that it does not stop
        assert (process.poll(), stream.unacknowledged()) == (None, 150)
        table.sql("ALTER TABLE events DROP COLUMN plan")
        wait_until(lambda: not stream.unacknowledged())
        assert finish(process)[0] == 0
    assert table.numbers() == list(range(150))
