"""What holds whichever the broker is."""

import base64
import json
import time

import pytest

from forebay import BadItem, DeadLetters, Unavailable
from forebay.sources import BrokerLetters
from forebay.testing import RecordingSink
from tests.sources.brokers import InKafka, MockKafka, numbered
from tests.sources.workers import Worker, outlast


def numbers(sink):
    return [item["n"] for item in sink.items]


def test_messages_come_in_order_and_are_acknowledged(stream):
    stream.publish(numbered(range(3000)))
    sink = RecordingSink()
    with Worker(stream.source(), sink) as worker:
        worker.wait_for(written=3000)
        stream.publish(numbered(range(3000, 3010)))
        worker.wait_for(lambda: not stream.unacknowledged(), written=3010)
    assert numbers(sink) == list(range(3010))
    assert worker.stats().timed_out == 0


def test_stopping_writes_and_acknowledges_an_open_batch(stream):
    stream.publish(numbered(range(10)))
    sink = RecordingSink()
    with Worker(stream.source(), sink, max_wait=3600) as worker:
        worker.wait_for(accepted=10)
        assert stream.unacknowledged() == 10
    assert numbers(sink) == list(range(10))
    assert stream.unacknowledged() == 0


@pytest.mark.parametrize("stream", ["redis", "nats"], indirect=True)  # Kafka leases whole partitions
def test_a_full_batcher_stops_fetching_and_extends_its_leases(stream):
    stream.publish(numbered(range(100)))
    stuck, other = RecordingSink(), RecordingSink()
    stuck.fail(times=None)
    with Worker(stream.source(lease=2), stuck, capacity=30) as first:
        first.wait_for(accepted=30)
        with Worker(stream.source(lease=2), other):
            outlast(2)
            assert first.stats().accepted == 30
            assert stream.unacknowledged() >= 30
            assert other.items
            assert set(numbers(other)).isdisjoint(range(30))
            stuck.heal()
            first.wait_for(lambda: not stream.unacknowledged())
    assert sorted(numbers(stuck) + numbers(other)) == list(range(100))


def test_what_is_held_is_bounded_in_bytes(stream):
    if isinstance(stream, InKafka):
        stream = InKafka(stream.server, partitions=10)  # the mock keeps 5 MiB of each
    size, count = 200_000, 200
    stream.publish(numbered(range(3)))
    stream.publish(numbered(range(3, count), pad="x" * size))
    sink = RecordingSink()
    sink.fail(times=None)
    with Worker(stream.source(), sink, reading={"max_bytes": size}) as worker:
        worker.wait_for(retries=20)
        assert worker.stats().accepted * size < 12 * 2**20
        sink.heal()
        worker.wait_for(written=count)
    assert sorted(numbers(sink)) == list(range(count))


def test_a_message_written_but_not_acknowledged_is_not_written_again(stream, table):
    stream.publish(numbered(range(50)))
    sql = table.sink()

    def reply_is_lost(batch):
        sql(batch)
        raise Unavailable("no reply", maybe_written=True)

    with Worker(stream.source(), reply_is_lost) as worker:
        worker.wait_for(accepted=50, retries=1)
        worker.abandon()
    assert table.numbers()
    assert stream.unacknowledged() == 50
    table.fill(stream.source(), 50)
    assert table.numbers() == list(range(50))
    assert stream.unacknowledged() == 0


def test_an_undecodable_message_is_acknowledged_only_once_it_is_a_dead_letter(stream):
    bad = [b"\xff\x00\xfe", b'{"n": 1', b"[1]", b""]
    stream.publish([*numbered([0]), *bad, *numbered([1])])
    sink, letters, store_works = RecordingSink(), [], []

    def keep(letter):
        if not store_works:
            raise OSError("the disk is full")
        letters.append(letter)

    with Worker(stream.source(), sink, dead_letters=keep) as worker:
        worker.wait_for(lambda: stream.unacknowledged() < 6, written=2)
        assert stream.unacknowledged() >= len(bad)
        store_works.append(True)
        worker.wait_for(dead=len(bad))
    assert stream.unacknowledged() == 0
    assert [letter.item for letter in letters] == bad
    assert "the record is cut short" in letters[1].error
    assert len({letter.origin for letter in letters}) == len({letter.number for letter in letters}) == 4
    assert all(letter.origin.startswith(stream.url) and not letter.replayable for letter in letters)


def test_a_broker_takes_the_dead_letters(stream, forebay_home):
    stream.publish([b"\xff\xfe", *numbered(range(4))])
    dead, sink = stream.sibling(), RecordingSink()
    sink.refuse(lambda item: item["n"] == 2)
    letters = BrokerLetters(dead.url)
    with Worker(stream.source(), sink, dead_letters=letters) as worker:
        worker.wait_for(written=3, dead=2)
    letters.close()
    unreadable, refused = sorted(map(json.loads, dead.payloads()), key=lambda row: row["number"])
    assert base64.b64decode(unreadable["data"]) == b"\xff\xfe"
    assert (unreadable["cause"], unreadable["replayable"]) == ("bad_item", False)
    assert "UTF-8" in unreadable["error"]
    assert refused["item"] == {"n": 2}
    assert refused["origin"].startswith(stream.url)
    assert stream.unacknowledged() == 0
    assert not list(forebay_home.iterdir())


@pytest.mark.parametrize("what", ["stream", "group", "server"])
def test_the_same_position_elsewhere_is_another_message(stream, table, what):
    def publish(to, numbers):
        same_ids = {"ids": [f"1-{n}" for n in range(1, 6)]} if to.url.startswith("redis") else {}
        to.publish(numbered(numbers), **same_ids)

    publish(stream, range(5))
    table.fill(stream.source(), 5)
    if what == "group":
        table.fill(stream.source("others"), 5)
        assert table.numbers() == sorted([*range(5), *range(5)])
        return
    if what == "stream":
        stream.recreate()
        publish(stream, range(5, 9))
        table.fill(stream.source(), 4)
    else:
        with (MockKafka if isinstance(stream, InKafka) else type(stream.server))() as server:
            twin = type(stream)(server, stream.name)
            publish(twin, range(5, 9))
            table.fill(twin.source(), 4)
    assert table.numbers() == list(range(9))


def test_a_stream_made_anew_under_a_running_worker_is_read_whole(stream, table):
    stream.publish(numbered(range(20)))
    with Worker(stream.source(), table.sink()) as worker:
        worker.wait_for(lambda: not stream.unacknowledged(), written=20)
        time.sleep(0.3)  # Kafka's mock makes a topic anew faster than any broker
        stream.recreate()
        stream.publish(numbered(range(20, 60)))
        worker.wait_for(written=60)
    assert table.numbers() == list(range(60))


def test_a_group_that_is_rewound_writes_nothing_twice(stream, table):
    stream.publish(numbered(range(20)))
    table.fill(stream.source(), 20)
    stream.rewind()
    stream.publish(numbered([20]))
    table.fill(stream.source(), 21)
    assert table.numbers() == list(range(21))


@pytest.mark.parametrize("refused", [{1}, {0, 1, 2}])
def test_a_message_that_comes_again_after_it_became_a_letter_stays_one(stream, table, tmp_path, refused):
    def strict(batch):
        if any(row["n"] in refused for row in batch):
            raise BadItem("not yet")

    options = {"dir": tmp_path / "dir", "name": "events", "dead_letters": None}
    stream.publish(numbered(range(3)))
    with Worker(stream.source(), strict, **options) as worker:
        worker.wait_for(dead=len(refused), written=3 - len(refused))
    stream.rewind()
    with Worker(stream.source(), table.sink(), **options) as worker:
        stream.publish(numbered([3]))
        worker.wait_for(lambda: not stream.unacknowledged(), written=4 - len(refused))
    table.sql("DROP TABLE forebay_ledger")  # as good as pruned
    assert DeadLetters(options["dir"]).retry(table.sink()).written == len(refused)
    assert table.numbers() == [0, 1, 2, 3]
