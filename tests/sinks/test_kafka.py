import json
from collections import defaultdict

import pytest

from forebay import Batch
from forebay.errors import BadItem, Broken, TooLarge, Unavailable
from forebay.sinks import Kafka, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.kafka import PRODUCE, KafkaCluster
from tests.sinks.trials import PASSWORD, broken_until, down, numbered, rows, write

Code = needs.module("confluent_kafka").KafkaError
ONE_AT_A_TIME = {"batch.num.messages": 1, "max.in.flight": 1, "enable.idempotence": False}


@pytest.fixture
def cluster():
    with KafkaCluster() as cluster:
        cluster.add_topic("events")
        yield cluster


def read(cluster, topic="events"):
    return [json.loads(message.value()) for message in cluster.messages(topic)]


def test_conforms(cluster):
    check_sink(
        lambda: Kafka(cluster.servers, "events", timeout=3),
        lambda: read(cluster),
        outage=lambda: down(cluster),
    )


def test_a_message_is_json_with_its_identity_and_its_place_is_the_result():
    with KafkaCluster(brokers=2) as cluster:
        cluster.add_topic("events")
        sink = from_url(cluster.url, "events")
        assert sink(numbered([{"in": {"n": [1]}}], first=5)) == [(0, 0)]
        (message,) = cluster.messages("events")
        assert (message.value(), message.headers()) == (b'{"in":{"n":[1]}}', [("forebay-id", b"run:5")])
        assert sink.name == Kafka(cluster.servers.split(","), "events").name == f"{cluster.url}/events"
        sink.close()


@pytest.mark.parametrize("whose", ["sink", "batcher"])
def test_a_key_keeps_its_rows_in_one_partition_and_in_order(cluster, whose):
    cluster.add_topic("wide", partitions=4)
    items = [{"id": number, "user": f"u{number % 7}"} for number in range(70)]
    sink = Kafka(cluster.servers, "wide", key="user" if whose == "sink" else None)
    write(sink, items, batch_size=5, key=(lambda row: row["user"]) if whose == "batcher" else None)
    found = defaultdict(list)
    for message in cluster.messages("wide"):
        found[message.key(), message.partition()].append(json.loads(message.value()))
    assert sorted((key, held) for (key, _), held in found.items()) == [
        (b"u%d" % n, items[n::7]) for n in range(7)
    ]


def test_a_row_without_its_key_or_over_the_size_limit_costs_only_itself(cluster):
    items = [{"id": 0}, {"other": 1}, {"id": 9, "pad": "x" * 1_000_000}, {"id": 1}]
    stats, letters = write(Kafka(cluster.servers, "events", key="id"), items)
    assert ([letter.item for letter in letters], read(cluster), stats.batches) == (items[1:3], rows(2), 1)


def test_a_full_queue_is_waited_out(cluster):
    stats, _ = write(Kafka(cluster.servers, "events", config={"queue.buffering.max.messages": 5}), rows(40))
    assert (stats.retries, read(cluster)) == (0, rows(40))


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (Code.MSG_SIZE_TOO_LARGE, TooLarge),
        (Code.RECORD_LIST_TOO_LARGE, TooLarge),
        (Code.INVALID_RECORD, BadItem),
        (Code.TOPIC_AUTHORIZATION_FAILED, Broken),
    ],
)
def test_a_failed_delivery_is_never_taken_for_success(cluster, code, kind):
    sink = Kafka(cluster.servers, "events")
    cluster.fail_next(PRODUCE, code)
    with pytest.raises(kind):
        sink(rows(1))
    assert (sink(rows(1)), read(cluster)) == ([(0, 0)], rows(1))
    sink.close()


@pytest.mark.parametrize("code", [Code.INVALID_RECORD, Code.MSG_SIZE_TOO_LARGE, Code.UNKNOWN])
def test_after_a_partial_failure_only_the_failed_are_resent(cluster, code):
    cluster.fail_next(PRODUCE, 0, code)
    stats, letters = write(Kafka(cluster.servers, "events", config=ONE_AT_A_TIME), rows(4))
    assert ([row["id"] for row in read(cluster)], stats.splits, letters) == ([0, 2, 3, 1], 0, [])


def test_a_change_of_leader_neither_doubles_nor_reorders(cluster):
    cluster.fail_next(PRODUCE, 0, Code.NOT_LEADER_FOR_PARTITION, Code.NOT_ENOUGH_REPLICAS)
    stats, _ = write(Kafka(cluster.servers, "events", config={"batch.num.messages": 5}), rows(40))
    assert (stats.retries, read(cluster)) == (0, rows(40))


def test_a_timeout_is_in_doubt_and_nothing_lands_after_it(cluster):
    sink, batch = Kafka(cluster.servers, "events", timeout=2), Batch(rows(2, first=1))
    sink(rows(1))
    with down(cluster):
        with pytest.raises(Unavailable) as timed_out:
            sink(batch)
        with pytest.raises(Unavailable) as unreachable:
            sink(batch)
    sink(batch)
    sink.close()
    assert (timed_out.value.maybe_written, unreachable.value.maybe_written) == (True, False)
    assert read(cluster) == rows(3)


@pytest.mark.parametrize("code", [Code.UNKNOWN_TOPIC_OR_PART, Code.TOPIC_AUTHORIZATION_FAILED])
def test_a_missing_or_forbidden_topic_is_broken_until_it_is_mended(cluster, code):
    cluster.set_topic_error("events", code)
    broken_until(lambda: cluster.set_topic_error("events", 0), Kafka(cluster.servers, "events"), rows(3))
    assert read(cluster) == rows(3)


def test_a_failed_login_is_broken(cluster):
    # The mock knows no SASL, so every login fails.
    sink = Kafka(f"kafka://me:{PASSWORD}@{cluster.servers}?security.protocol=SASL_PLAINTEXT", "events")
    with pytest.raises(Broken, match="SASL") as caught:
        sink(rows(1))
    assert PASSWORD not in f"{caught.value} {sink!r} {sink.name}"


def test_a_setting_that_is_unsafe_or_unknown_is_named(cluster):
    with pytest.raises(ValueError, match="acks"):
        Kafka(f"{cluster.url}?acks=0", "events")
    with pytest.raises(Broken, match=r"lingr\.ms"):
        Kafka(cluster.url, "events", config={"lingr.ms": 1})(rows(1))
