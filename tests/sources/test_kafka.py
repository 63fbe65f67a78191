"""Set FOREBAY_TEST_KAFKA to run these, and test_every_broker.py, against a real broker.

Tests that inject faults always use the mock cluster.
"""

import gc
import json
import threading
import weakref
from contextlib import nullcontext

import pytest

from forebay import Batcher, Broken, Unavailable
from forebay.sources import consume
from forebay.sources.brokers import kafka
from forebay.testing import RecordingSink
from forebay.waiting import stuck
from tests import needs
from tests.servers.kafka import HEARTBEAT, OFFSET_COMMIT
from tests.sources.brokers import REAL_KAFKA, InKafka, MockKafka, numbered
from tests.sources.workers import Worker, outlast

JOIN_GROUP = 11


@pytest.fixture
def mock():
    with MockKafka() as server:
        yield server


@pytest.fixture
def losses(monkeypatch):
    """Gets an entry whenever a worker's partitions are revoked or lost."""
    seen, on_lost = [], kafka._Reader._on_lost
    monkeypatch.setattr(kafka._Reader, "_on_lost", lambda *arguments: seen.append(on_lost(*arguments)))
    return seen


def down_until(healed, sink):
    def write(batch):
        if not healed.is_set():
            raise Unavailable("down")
        sink(batch)

    return write


def test_no_offset_is_committed_past_an_unwritten_record(kafka_server):
    stream, healed = InKafka(kafka_server, partitions=2), threading.Event()
    stream.publish(numbered(range(40)))

    def sink(batch):
        if batch.key and not healed.is_set():
            raise Unavailable("not this one")

    with Worker(stream.source(), sink, key=lambda row: row["n"] == 14, concurrency=2) as worker:
        worker.wait_for(lambda: stream.committed()[1] == 20, written=39)
        worker.abandon()
    assert stream.committed() == [7, 20]


def test_a_worker_that_has_stopped_leaves_no_client_running(mock):
    """One that was left to the garbage collector would keep its threads, and crash a forked child."""
    admin_class, stream = needs.module("confluent_kafka.admin").AdminClient, InKafka(mock)
    stream.publish(numbered(range(3)))

    def clients():
        return {weakref.ref(each) for each in gc.get_objects() if type(each) is admin_class}

    others = clients()
    with Worker(stream.source(), RecordingSink()) as worker:
        worker.wait_for(written=3)
        (client,) = clients() - others
    assert client() is None


def test_a_rebalance_hands_over_without_a_repeat_even_to_a_plain_sink(kafka_server):
    stream, sinks = InKafka(kafka_server, partitions=4), [RecordingSink(), RecordingSink()]
    stream.publish(numbered(range(100)))
    # Under the classic protocol the mock now and then evicts a member in mid-rebalance, so records repeat.
    source = stream.source(config={} if REAL_KAFKA else {"group.protocol": "consumer"})
    # Its batch stays open, so only the handover can write and commit it.
    with Worker(source, sinks[0], max_wait=3600) as first:
        first.wait_for(accepted=100)
        with Worker(source, sinks[1]) as second:
            first.wait_for(written=100)
            stream.publish(numbered(range(100, 200)))
            second.wait_for(lambda: first.stats().accepted + second.stats().accepted >= 200, written=1)
    assert sorted(item["n"] for sink in sinks for item in sink.items) == list(range(200))
    assert stream.unacknowledged() == 0


def test_a_rebalance_during_an_outage_writes_each_record_once(kafka_server, table):
    stream, healed = InKafka(kafka_server, partitions=2), threading.Event()
    stream.publish(numbered(range(200)))
    with Worker(stream.source(), down_until(healed, table.sink()), capacity=150) as first:
        first.wait_for(accepted=150)
        with Worker(stream.source(), table.sink()) as second:
            second.wait_for(written=100)
            healed.set()
            first.wait_for(lambda: not stream.unacknowledged())
    assert first.stats().written + second.stats().written > 200
    assert table.numbers() == list(range(200))


def test_a_full_batcher_stays_in_the_group_past_the_poll_interval(kafka_server, losses):
    stream, sink = InKafka(kafka_server), RecordingSink()
    stream.publish(numbered(range(20)))
    sink.fail(times=None)
    source = stream.source(config={"max.poll.interval.ms": stream.lease * 1000})
    with Worker(source, sink, capacity=5) as worker:
        worker.wait_for(accepted=5)
        outlast(stream.lease)
        sink.heal()
        worker.wait_for(written=20)
        assert not losses
    assert [item["n"] for item in sink.items] == list(range(20))


def test_lost_partitions_are_not_committed_and_come_back(mock, table, losses):
    stream, healed = InKafka(mock), threading.Event()
    stream.publish(numbered(range(30)))
    with Worker(stream.source(), down_until(healed, table.sink()), capacity=10) as worker:
        worker.wait_for(accepted=10)
        mock.fail_next(HEARTBEAT, mock.kafka.KafkaError.UNKNOWN_MEMBER_ID)
        worker.wait_for(lambda: losses)
        assert stream.committed() == [0]
        healed.set()
        worker.wait_for(lambda: not stream.unacknowledged())
    assert worker.stats().accepted > 30  # some came again, since their commit was not ours to make
    assert table.numbers() == list(range(30))


def test_a_refused_commit_and_an_outage_are_waited_out(mock, table):
    stream, codes = InKafka(mock), mock.kafka.KafkaError
    mock.fail_next(OFFSET_COMMIT, codes.OFFSET_METADATA_TOO_LARGE, 0, codes.OFFSET_METADATA_TOO_LARGE)
    stream.publish(numbered(range(10)))
    with Worker(stream.source(), table.sink()) as worker:
        worker.wait_for(lambda: not stream.unacknowledged(), written=10)
        mock.restart()
        stream.publish(numbered(range(10, 20)))
        worker.wait_for(lambda: not stream.unacknowledged(), written=20)
    assert table.numbers() == list(range(20))


def test_each_leader_epoch_is_its_own_stream_for_every_reader():
    with MockKafka(brokers=2) as mock:
        stream, sinks = InKafka(mock), [RecordingSink(), RecordingSink()]
        with Worker(stream.source(), sinks[0]) as worker:
            for leader in 1, 2:
                mock.mock("partition_set_leader", stream.name.encode(), 0, leader)
                stream.publish(numbered([leader]))
                worker.wait_for(written=leader)
        stream.rewind()
        with Worker(stream.source(), sinks[1]) as worker:
            worker.wait_for(written=2)
    live, replayed = ([each for batch in sink.batches for each in batch.identities()] for sink in sinks)
    assert live == replayed
    assert len({name for name, _ in live}) == 2


def test_without_topic_ids_the_first_record_names_a_partition(table):
    with MockKafka(controller=False) as mock:
        stream = InKafka(mock)
        stream.publish(numbered(range(10)))
        table.fill(stream.source(), 10)
        stream.publish(numbered([10]))
        table.fill(stream.source(), 1)
        stream.rewind()
        table.fill(stream.source(), 11)
        stream.recreate()
        stream.publish(numbered(range(11, 15)))
        table.fill(stream.source(), 4)
    assert table.numbers() == list(range(15))


def test_an_offset_left_from_a_deleted_topic_skips_nothing(mock, table):
    stream = InKafka(mock)
    stream.publish(numbered(range(5)))
    table.fill(stream.source(), 5)
    with stream.outsider("workers") as (consumer, partitions):
        stale = consumer.committed(partitions, 30)
    stream.recreate()
    stream.publish(numbered(range(5, 20)))
    stream.commit(stale)
    table.fill(stream.source(), 15)
    assert table.numbers() == list(range(20))


@pytest.mark.parametrize(
    ("controller", "first"), [(True, 0), (False, 3)], ids=["topic ids", "no topic ids, and lower offsets"]
)
def test_a_group_that_is_mirrored_to_another_cluster_goes_on_from_its_offset(table, controller, first):
    with MockKafka(controller=controller) as primary, MockKafka(controller=controller) as standby:
        stream = InKafka(primary)
        stream.publish(numbered(range(5)))
        table.fill(stream.source(), 5)
        mirror = InKafka(standby, stream.name)
        mirror.publish(numbered(range(first, 8)))
        with stream.outsider("workers") as (consumer, partitions):
            (copied,) = consumer.committed(partitions, 30)
        mirror.commit([standby.kafka.TopicPartition(stream.name, 0, copied.offset - first, copied.metadata)])
        with Worker(mirror.source(), table.sink()) as worker:
            worker.wait_for(lambda: not mirror.unacknowledged())
    assert table.numbers() == list(range(8))


def test_metadata_that_names_no_cluster_keeps_its_partitions_identity(table):
    """Format 2 noted the incarnation alone."""
    with MockKafka(controller=False) as mock:
        stream = InKafka(mock)
        stream.publish(numbered(range(5)))
        table.fill(stream.source(), 5)
        with stream.outsider("workers") as (consumer, partitions):
            (stored,) = consumer.committed(partitions, 30)
        stream.commit([mock.kafka.TopicPartition(stream.name, 0, 2, stored.metadata.split()[1])])
        table.fill(stream.source(), 3)
    assert table.numbers() == list(range(5))


def test_a_group_that_is_forbidden_is_refused(mock, monkeypatch):
    monkeypatch.setattr(stuck, "BROKEN_SECONDS", 0.5)
    mock.fail_next(JOIN_GROUP, *[mock.kafka.KafkaError.GROUP_AUTHORIZATION_FAILED] * 100)
    with Batcher(RecordingSink()) as batcher, pytest.raises(Broken, match="GROUP_AUTHORIZATION_FAILED"):
        consume(InKafka(mock).source(), batcher)


def test_a_missing_topic_and_a_bad_setting_are_refused(mock):
    stream = InKafka(mock)
    mock.set_topic_error(stream.name, mock.kafka.KafkaError.UNKNOWN_TOPIC_OR_PART)
    with Batcher(RecordingSink()) as batcher:
        with pytest.raises(Broken, match="create the topic"):
            consume(stream.source(), batcher)
        with pytest.raises(Broken, match=r"no\.such\.setting"):
            consume(stream.source(config={"no.such.setting": 1}), batcher)


@pytest.mark.parametrize("decode", [None, json.loads, lambda data, key="a cipher's": {"n": int(data[6:7])}])
def test_a_tombstone_is_acknowledged_and_counted(kafka_server, decode, caplog):
    stream, sink = InKafka(kafka_server), RecordingSink()
    stream.publish([None, *numbered([1]), None, None], key=b"gone")
    with Worker(source := stream.source(), sink, reading={"decode": decode}) as worker:
        worker.wait_for(lambda: source.tombstones == 3, written=1)
    assert (sink.items, worker.letters, stream.unacknowledged()) == ([{"n": 1}], [], 0)
    assert caplog.text.count("skipping tombstones") == 1


def test_decode_can_see_the_key_the_headers_and_tombstones(kafka_server, caplog):
    def decode(value, key, headers):
        if key == b"bad":
            raise ValueError("a-secret")
        return None if key == b"ignored" else (value, key, headers)

    stream, sink = InKafka(kafka_server), RecordingSink()
    stream.publish([b"1", None], key=b"k", headers={"trace": b"\xff"})
    for key in b"ignored", b"bad":
        stream.publish([None], key=key)
    stream.publish([b"2"])
    with Worker(source := stream.source(), sink, reading={"decode": decode}) as worker:
        worker.wait_for(written=3, dead=1)
    assert sink.items == [
        (b"1", b"k", {"trace": b"\xff"}),
        (None, b"k", {"trace": b"\xff"}),
        (b"2", None, {}),
    ]
    assert ([letter.item for letter in worker.letters], source.tombstones) == ([b"bad"], 1)
    assert "a-secret" in worker.letters[0].error and "a-secret" not in caplog.text


@pytest.mark.parametrize("running", [False, True])
def test_an_offset_that_retention_has_passed_says_how_many_records_were_lost(mock, running, caplog):
    stream, sink, total = InKafka(mock), RecordingSink(), 200
    source = stream.source()
    stream.publish(numbered(range(5)))
    with Worker(source, sink, capacity=5) as worker:
        worker.wait_for(written=5)
        if running:
            sink.fail(times=None)
        else:
            worker.stop.set()
            worker.outcome.result(60)
        stream.publish(numbered(range(5, total), pad="x" * 100_000))  # the mock keeps 5 MiB
        sink.heal()
        with nullcontext(worker) if running else Worker(source, sink) as reading:
            reading.wait_for(lambda: sink.items[-1]["n"] == total - 1)
    assert source.lost == total - len(sink.items) > 50
    assert f"{stream.url}[0]: " in caplog.text and "messages were deleted before the group" in caplog.text
