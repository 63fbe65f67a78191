"""A worker holds and waits when everything is refused, and suspects never keep it from going on."""

import threading

import pytest

from forebay.errors import Refusal
from forebay.testing import RecordingSink
from tests.sources.brokers import InNATS, InRedis, numbered
from tests.sources.workers import Worker, outlast


def failing_on(is_bad, written):
    def sink(batch):
        if any(is_bad(row["n"]) for row in batch):
            raise ValueError("unrecognised")
        written.extend(row["n"] for row in batch)

    return sink


def test_when_everything_is_refused_nothing_is_acknowledged_until_it_is_mended(stream):
    stream.publish(numbered(range(400)))
    mended, written = threading.Event(), []

    def sink(batch):
        if not mended.is_set():
            raise Refusal("no such column", code="42703")
        written.extend(row["n"] for row in batch)

    with Worker(stream.source(), sink, capacity=150, max_wait=3600) as worker:
        worker.wait_for(refusing=1)
        assert (worker.stats().health, worker.stats().accepted) == ("broken", 150)
        assert (worker.letters, stream.unacknowledged()) == ([], 400)
        mended.set()
        worker.wait_for(accepted=400)
    assert (sorted(written), worker.letters, stream.unacknowledged()) == (list(range(400)), [], 0)


def test_held_messages_keep_their_lease_and_go_back_to_the_broker_at_a_stop(redis_server, table):
    stream, other = InRedis(redis_server), RecordingSink()
    stream.publish(numbered(range(120)))

    def refuse(batch):
        raise Refusal("no such column", code="42703")

    with Worker(stream.source(lease=2), refuse) as worker:
        worker.wait_for(refusing=1)
        with Worker(stream.source(lease=2), other):
            outlast(2)
        worker.abandon()
    assert (other.items, worker.letters) == ([], [])
    table.fill(stream.source(), 120)
    assert table.numbers() == list(range(120))


def test_suspects_that_fill_max_bytes_do_not_keep_out_the_messages_that_decide_them(stream):
    stream.publish(numbered(range(3), pad="x" * 1000))
    written = []
    with Worker(stream.source(), failing_on(lambda n: n < 3, written), reading={"max_bytes": 1000}) as worker:
        worker.wait_for(accepted=3, suspects=1)
        stream.publish(numbered(range(3, 30)))
        worker.wait_for(written=27, dead=3)
    assert ([letter.item["n"] for letter in worker.letters], stream.unacknowledged()) == ([0, 1, 2], 0)
    assert written == list(range(3, 30))


@pytest.mark.parametrize("key", [None, lambda row: row["n"]])
def test_a_worker_with_little_room_settles_everything_around_bad_messages(redis_server, key):
    stream, written = InRedis(redis_server), []
    stream.publish(numbered(range(60)))
    sink, options = failing_on(lambda n: n % 20 == 5, written), {"capacity": 8, "key": key}
    with Worker(stream.source(), sink, reading={"max_bytes": 30}, **options) as worker:
        worker.wait_for(written=57)
    assert sorted(written) == [n for n in range(60) if n % 20 != 5]
    assert sorted(letter.item["n"] for letter in worker.letters) == [5, 25, 45]
    assert stream.unacknowledged() == 0


def test_a_consumer_that_allows_one_unacknowledged_message_gets_past_a_bad_one(nats_server):
    stream, written = InNATS(nats_server), []
    settings = {"durable_name": "workers", "ack_policy": "explicit", "max_ack_pending": 1}
    stream.jetstream(lambda js: js.add_consumer(stream.name, **settings))
    stream.publish(numbered(range(3)))
    with Worker(stream.source(), failing_on(lambda n: n == 1, written)) as worker:
        worker.wait_for(written=2, dead=1)
    assert (written, stream.unacknowledged()) == ([0, 2], 0)
