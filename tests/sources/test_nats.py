import base64
import json
import os
import shutil
import time

import pytest

from forebay import Batcher, Broken
from forebay.sources import BrokerLetters, NATSSource, consume
from forebay.sources.brokers import nats
from forebay.testing import RecordingSink
from tests.servers.nats import NATSServer
from tests.sources.brokers import InNATS, numbered
from tests.sources.workers import Worker


@pytest.fixture
def stream(nats_server):
    return InNATS(nats_server)


def refusal(source):
    with Batcher(RecordingSink()) as batcher, pytest.raises(Broken) as caught:
        consume(source, batcher)
    return str(caught.value)


def add_consumer(stream, **config):
    stream.jetstream(lambda js: js.add_consumer(stream.name, durable_name="workers", **config))


def test_a_subject_a_wildcard_and_a_streams_name(nats_server):
    stream = InNATS(nats_server, "SHOP", subjects=["shop.>"])
    stream.publish(numbered(range(6)), subjects=["shop.a.x", "shop.b", "shop.c"])
    for group, (path, wanted) in enumerate(
        {"shop.b": [0, 3], "shop.*": [0, 1, 3, 4], "SHOP": range(6)}.items()
    ):
        sink = RecordingSink()
        with Worker(source := NATSSource(nats_server.url, path, f"g{group}"), sink) as worker:
            worker.wait_for(written=len(wanted))
        assert source.lost == 0  # though the other subjects leave gaps
        assert [item["n"] for item in sink.items] == list(wanted)
    assert "reads shop.b, not shop.c" in refusal(NATSSource(nats_server.url, "shop.c", "g0"))


def test_a_missing_stream_is_refused(nats_server):
    assert "no JetStream stream takes" in refusal(NATSSource(nats_server.url, "nowhere", "workers"))


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"ack_policy": "all"}, "explicit"),
        ({"max_deliver": 3}, "max_deliver"),
        ({"deliver_subject": "pushed"}, "push"),
        ({"headers_only": True}, "headers"),
    ],
)
def test_a_consumer_that_could_lose_messages_is_refused(stream, config, fault):
    add_consumer(stream, **config)
    assert fault in refusal(stream.source())


def test_messages_that_retention_deleted_unread_are_counted_once(nats_server, table, caplog):
    stream = InNATS(nats_server, max_msgs=4)
    stream.publish(numbered(range(6)))  # before there was a group, so nothing is lost
    table.fill(source := stream.source(), 4)
    for count, lost in (4, 0), (10, 6), (3, 6):
        stream.publish(numbered(range(count)))
        table.fill(source, min(count, 4))
        assert source.lost == lost
    stream.publish(numbered(range(7)))
    table.fill(restarted := stream.source(), 4)
    assert restarted.lost == 3
    assert "6 messages were deleted before the group workers read them" in caplog.text


def test_an_existing_consumer_keeps_its_limits(stream, table):
    add_consumer(stream, max_ack_pending=7)
    stream.publish(numbered(range(30)))
    table.fill(stream.source(), 30)
    assert table.numbers() == list(range(30))


def test_a_batch_can_be_larger_than_the_default_limit_of_unacknowledged_messages(stream):
    stream.publish(numbered(range(3000)))
    sink = RecordingSink()
    with Worker(stream.source(), sink, batch_size=3000, max_wait=3600) as worker:
        worker.wait_for(written=3000)
    assert len(sink.batches) == 1


def test_a_letter_too_large_for_the_broker_goes_in_pieces(stream):
    payload = b"\xff" + os.urandom(2**20 - 1)
    stream.publish([payload])
    dead = stream.sibling()
    letters = BrokerLetters(dead.url)
    with Worker(stream.source(), RecordingSink(), dead_letters=letters) as worker:
        worker.wait_for(dead=1)
    letters.close()
    pieces = [json.loads(each) for each in dead.payloads()]
    assert [(piece["offset"], piece["size"]) for piece in pieces] == [(0, 2**20), (2**19, 2**20)]
    assert b"".join(base64.b64decode(piece["data"]) for piece in pieces) == payload


def test_dead_letters_that_come_round_again_break_instead_of_multiplying(nats_server):
    stream = InNATS(nats_server, "LOOP", subjects=["loop.*"])
    stream.publish(numbered([1]), subjects=["loop.in"])
    sink, letters = RecordingSink(), BrokerLetters(f"{nats_server.url}/loop.dead")
    sink.refuse(lambda item: True)
    with Worker(stream.source(), sink, dead_letters=letters) as worker:
        worker.wait_for(lambda: "is being read" in (worker.stats().last_error or ""))
        worker.abandon()
    letters.close()
    assert len(stream.payloads()) == 2


def test_sequence_numbers_given_again_after_a_restore_are_other_messages(table, tmp_path):
    with NATSServer() as server:
        stream, store = InNATS(server), server.folder / "jetstream"
        stream.publish(numbered(range(5)))
        server.stop()
        shutil.copytree(store, tmp_path / "backup")
        server.start()
        stream.publish(numbered(range(5, 10)))
        table.fill(stream.source(), 10)
        server.stop()
        shutil.rmtree(store)
        shutil.copytree(tmp_path / "backup", store)
        time.sleep(1)  # no restore is quicker, and a position has the server's time to the second
        server.start()
        stream.publish(numbered(range(10, 15)))
        table.fill(stream.source(), 10)
    assert table.numbers() == list(range(15))


def test_a_streams_identity_outlasts_an_update_and_a_restart():
    with NATSServer() as server:
        stream, sink = InNATS(server), RecordingSink()
        with Worker(stream.source(), sink) as worker:
            stream.publish(numbered([1]))
            worker.wait_for(written=1)
            stream.jetstream(
                lambda js: js.update_stream(name=stream.name, subjects=[stream.name], max_msgs=9)
            )
            server.restart()
            stream.publish(numbered([2]))
            worker.wait_for(lambda: {"n": 2} in sink.items)
    assert len({span.stream for batch in sink.batches for span in batch.spans}) == 1


def test_the_floor_never_passes_an_unacknowledged_message(stream, monkeypatch):
    monkeypatch.setattr(nats, "_CLOCK_SKEW", 0)
    stuck, sink = RecordingSink(), RecordingSink()
    stuck.fail(times=None)

    def floor_after_another():
        count = len(sink.items) + 1
        stream.publish(numbered([count]))
        other.wait_for(written=count)
        batch = sink.batches[-1]
        return batch.floors[batch.spans[0].stream]

    stream.publish(numbered([0]))
    with Worker(stream.source(), stuck, capacity=1) as first:
        first.wait_for(accepted=1)
        with Worker(stream.source(), sink) as other:
            until = time.monotonic() + 2.5  # the ack floor is looked at once a second
            while time.monotonic() < until:
                assert floor_after_another() == 0
            first.stop.set()
            stuck.heal()
            other.wait_for(floor_after_another)
            assert 0 < floor_after_another() <= sink.batches[-1].spans[0].first


def test_a_wrong_password_is_refused_and_not_shown():
    with NATSServer("--user", "me", "--pass", "right") as server:
        source = NATSSource(server.url.replace("//", "//me:hunter2@"), "events", "workers")
        message = refusal(source)
    assert "credentials" in message
    assert "hunter2" not in f"{message} {source!r}"


def test_a_password_in_the_url_may_be_percent_encoded():
    with NATSServer("--user", "me", "--pass", "a/b", login="me:a%2Fb") as server:
        source = NATSSource(server.url, "missing", "workers")
        assert "stream" in refusal(source)
        assert "authoriz" not in refusal(source).lower()


def test_decode_can_see_the_headers(nats_server):
    stream, sink = InNATS(nats_server), RecordingSink()
    stream.jetstream(lambda js: js.publish(stream.name, b"1", headers={"Trace": "t"}))
    with Worker(stream.source(), sink, reading={"decode": lambda value, headers: (value, headers)}) as worker:
        worker.wait_for(written=1)
    assert sink.items == [(b"1", {"Trace": b"t"})]
