"""`consume`, `aconsume` and the URLs. Redis stands for any broker."""

import asyncio
import base64
import json
import re
import signal
import threading
from collections import namedtuple
from types import SimpleNamespace

import pytest

from forebay import AsyncBatcher, Batcher, Broken, DeadLetter, Unavailable
from forebay.model.deadlines import DEADLINES
from forebay.sources import BrokerLetters, aconsume, consume, from_url
from forebay.testing import RecordingSink
from forebay.waiting import stuck
from tests import needs
from tests.servers.redis import RedisServer
from tests.sources.brokers import InRedis, numbered
from tests.sources.workers import Worker


@pytest.fixture
def stream(redis_server):
    return InRedis(redis_server)


def numbers(items):
    return [item["n"] for item in items]


@pytest.mark.parametrize("ending", ["stop", "cancel", "close"])
def test_an_async_batcher_and_sink(stream, ending):
    stream.publish(numbered(range(25)))
    written = []

    async def main():
        two_batches, stop, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()

        async def sink(batch):
            assert asyncio.get_running_loop() is loop
            written.extend(batch)
            if len(written) == 20:
                two_batches.set()

        async with AsyncBatcher(sink, batch_size=10, max_wait=3600) as batcher:
            task = asyncio.create_task(aconsume(stream.source(), batcher, stop=stop))
            await two_batches.wait()
            if ending == "close":
                await batcher.close()
            elif ending == "cancel":
                task.cancel()
            else:
                stop.set()
            await asyncio.wait([task])
            assert task.cancelled() if ending == "cancel" else task.result() is None
            assert stream.unacknowledged() == 0

    asyncio.run(main())
    assert numbers(written) == list(range(25))


def test_ctrl_c_writes_and_acknowledges_what_is_held(stream):
    stream.publish(numbered(range(15)))
    written = []

    def sink(batch):
        if not written:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        written.extend(batch)

    with Batcher(sink, batch_size=10, max_wait=3600) as batcher:
        with pytest.raises(KeyboardInterrupt):
            consume(stream.source(), batcher)
        assert numbers(written) == list(range(15))
    assert stream.unacknowledged() == 0


def test_stopping_does_not_wait_for_ever_for_a_failing_sink(stream, monkeypatch):
    monkeypatch.setattr(DEADLINES, "failing_sink", 0.1)
    stream.publish(numbered(range(5)))
    sink = RecordingSink()
    sink.fail(times=None)
    with Worker(stream.source(), sink) as worker:
        worker.wait_for(retries=1)
        worker.stop.set()
        worker.outcome.result(20)
        worker.abandon()
    assert stream.unacknowledged() == 5
    assert not worker.letters


@pytest.mark.parametrize("overflow", ["block", "reject", "drop_newest", "drop_oldest"])
def test_no_policy_drops_a_message_from_a_batcher_with_less_room_than_it_seems(stream, overflow):
    stream.publish(numbered(range(200)))
    sink = RecordingSink()
    with Worker(stream.source(), sink, overflow=overflow, capacity_bytes=7, size=lambda _: 1) as worker:
        worker.wait_for(written=200)
    assert numbers(sink.items) == list(range(200))


def test_many_keys_do_not_wait_out_max_wait_when_nothing_more_can_come(stream):
    stream.publish(numbered(range(40)))
    options = {"key": lambda row: row["n"], "capacity": 10, "max_wait": 3600}
    with Worker(stream.source(), sink := RecordingSink(), **options) as worker:
        worker.wait_for(accepted=40)
    assert numbers(sink.items) == list(range(40))


def test_a_decoder_of_ones_own(stream):
    stream.publish([b"1", b"two", b"3"])
    with Worker(stream.source(), sink := RecordingSink(), reading={"decode": int}) as worker:
        worker.wait_for(written=2, dead=1)
    assert sink.items == [1, 3]
    assert worker.letters[0].item == b"two"
    assert "ValueError" in worker.letters[0].error


def test_a_message_may_be_pretty_printed_and_is_checked_all_the_same(stream):
    stream.publish([b"\xef\xbb\xbf" + json.dumps({"n": 1}, indent=2).encode() + b"\r\n", b'{"n": 1e400\n}'])
    with Worker(stream.source(), sink := RecordingSink()) as worker:
        worker.wait_for(accepted=2)
    assert sink.items == [{"n": 1}]


@pytest.mark.parametrize(
    ("item", "replayable", "data"),
    [
        ("{é", False, "{é".encode()),
        ({"n": float("nan")}, True, b"{'n': nan}"),
        ("\ud800", True, b"'\\ud800'"),
    ],
)
def test_a_letter_that_json_cannot_hold_is_sent_as_bytes(stream, item, replayable, data):
    letters = BrokerLetters(stream.url)
    letters(DeadLetter(item=item, replayable=replayable, cause="bad_item", error="\ud800", time=0))
    letters.close()
    (row,) = map(json.loads, stream.payloads())
    assert (base64.b64decode(row["data"]), row["replayable"]) == (data, False)
    assert (row["error"], row["time"]) == ("\\ud800", "1970-01-01T00:00:00+00:00")


def test_a_letter_has_a_records_fields_and_none_of_a_urls_secrets(stream):
    error = (
        "HTTPError: 400 for 'https://me:hunter2@a.example/hooks/hunter2?t=hunter2' via redis://:hunter2@b/0."
    )
    letters = BrokerLetters(stream.url)
    letters(DeadLetter(item=namedtuple("Event", "n")(1), cause="bad_item", error=error, time=0))
    letters.close()
    (row,) = map(json.loads, stream.payloads())
    assert row["item"] == {"n": 1}
    assert re.fullmatch(r"HTTPError: 400 for 'https://a\.example/~\w+' via redis://b/0\.", row["error"])


def test_a_broker_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(stuck, "FIRST_OUTAGE_SECONDS", 0.2)
    with RedisServer() as server, Batcher(RecordingSink()) as batcher:
        server.stop()
        with pytest.raises(Unavailable, match=str(server.port)):
            consume(from_url(f"{server.url}/events", "workers"), batcher)


def test_a_broker_that_has_answered_is_waited_for_unless_it_stays_broken(monkeypatch):
    now = [0]
    monkeypatch.setattr(stuck, "time", SimpleNamespace(monotonic=lambda: now[0]))
    outage = stuck.Outage()
    outage.end()
    verdicts = []
    for now[0], error in [
        (0, Broken),
        (29, Unavailable),
        (9000, Unavailable),
        (9001, Broken),
        (9031, Broken),
    ]:
        verdicts.append(outage.should_retry(error("no")))
    assert verdicts == [True, True, True, True, False]


def test_wrong_arguments_are_named(stream):
    source, batcher = stream.source(), Batcher(RecordingSink())
    with pytest.raises(TypeError, match="aconsume"):
        consume(source, AsyncBatcher(RecordingSink()))
    with pytest.raises(TypeError, match="from_url"):
        consume(stream.url, batcher)
    with pytest.raises(TypeError, match="decode"):
        consume(source, batcher, decode="json")
    with pytest.raises(TypeError, match="parameter topic"):
        consume(source, batcher, decode=lambda value, topic: value)
    with pytest.raises(ValueError, match="max_bytes"):
        consume(source, batcher, max_bytes=0)
    with pytest.raises(TypeError, match="broker"):
        BrokerLetters(RecordingSink())


@pytest.mark.parametrize(
    ("url", "name", "lease"),
    [
        ("redis://h/events", "redis://h/0/events", 30),
        ("redis://u:secret@h:1/2/a/b%20c?lease=5", "redis://h:1/2/a/b c", 5),
        ("rediss://h/0/7?lease=1.5&db=3", "rediss://h/3/7", 1.5),
        ("nats://u:secret@a:1,b:2/shop.*", "nats://a:1,b:2/shop.*", 30),
        ("tls://secret@a/shop.>", "tls://a/shop.>", 30),
        ("kafka://u:secret@a:1,b:2/events?client.id=x&lease=9", "kafka://a:1,b:2/events", 9),
    ],
)
def test_urls(url, name, lease):
    for module in "redis", "nats", "confluent_kafka":
        needs.module(module)
    source = from_url(url, "workers")
    assert (source.name, source.lease) == (name, lease)


@pytest.mark.parametrize(
    ("url", "group", "remedy"),
    [
        ("amqp://u:secret@h/events", "g", "begin it with one of nats://"),
        ("redis://u:secret@h/0", "g", "/0/STREAM"),
        ("nats://u:secret@h", "g", "/SUBJECT"),
        ("nats://u:sec/ret@h/events", "g", "percent-encode"),
        ("nats://h/a..b", "g", "subject"),
        ("nats://h/events", "a.b", "group"),
        ("redis://h/events", "", "group"),
        ("redis://h/events?lease=soon", "g", "number of seconds"),
        ("redis://h/events?lease=nan", "g", "from 1 to 3600"),
        ("redis://h/events?decode_responses=true", "g", "as bytes"),
        ("kafka://h/events?enable.auto.commit=true", "g", "enable.auto.commit"),
    ],
)
def test_a_bad_url_is_refused_with_the_remedy(url, group, remedy):
    for module in "redis", "nats", "confluent_kafka":
        needs.module(module)
    with pytest.raises(ValueError, match=remedy) as caught:
        from_url(url, group)
    assert "secret" not in str(caught.value)
