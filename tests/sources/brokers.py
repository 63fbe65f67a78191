"""One interface to a stream in each broker, so that the same tests run against all three."""

import json
import os
from contextlib import contextmanager
from uuid import uuid4

from forebay import sources
from tests import needs
from tests.servers.kafka import KafkaCluster
from tests.servers.process import wait_until

REAL_KAFKA = os.environ.get("FOREBAY_TEST_KAFKA")
"""`host:port` of a broker on which the tests may make topics, in place of the mock cluster."""


def numbered(numbers, **more):
    return [json.dumps({"n": n, **more}).encode() for n in numbers]


class Stream:
    """`server` is anything with a `url`. Each stream has a name of its own, unless it is given one."""

    lease = 30

    def __init__(self, server, name=None, **settings):
        self.server = server
        self.name = name or f"events{uuid4().hex[:8]}"
        self.url = f"{server.url}/{self.name}"
        self.settings = settings
        self.create()

    def source(self, group="workers", **options):
        return sources.from_url(self.url, group, **{"lease": self.lease} | options)

    def sibling(self):
        return type(self)(self.server)

    def recreate(self):
        self.delete()
        self.create()


class InRedis(Stream):
    def create(self):
        self.client = self.server.connect()

    def delete(self):
        self.client.delete(self.name)

    def publish(self, payloads, ids=None):
        with self.client.pipeline(transaction=False) as pipeline:
            for place, payload in enumerate(payloads):
                pipeline.xadd(self.name, {"data": payload}, ids[place] if ids else "*")
            pipeline.execute()

    def payloads(self):
        return [fields[b"data"] for _, fields in self.client.xrange(self.name)]

    def unacknowledged(self, group="workers"):
        for info in self.client.xinfo_groups(self.name):
            if info["name"] == group.encode():
                return info["pending"] + len(self.client.xrange(self.name, b"(" + info["last-delivered-id"]))
        return self.client.xlen(self.name)

    def rewind(self, group="workers"):
        self.client.xgroup_setid(self.name, group, 0)


class InNATS(Stream):
    def jetstream(self, work, **options):
        nodes = getattr(self.server, "nodes", [self.server])
        return next(node for node in nodes if node.process).jetstream(work, **options)

    def create(self):
        settings = {"name": self.name, "subjects": [self.name]} | self.settings
        self.jetstream(lambda js: js.add_stream(**settings))

    def delete(self):
        self.jetstream(lambda js: js.delete_stream(self.name))

    def publish(self, payloads, subjects=None):
        async def send(js):
            for place, payload in enumerate(payloads, 1):
                confirm = place % 1000 == 0 or place == len(payloads)  # which confirms all before it
                subject = subjects[place % len(subjects)] if subjects else self.name
                await (js if confirm else js._nc).publish(subject, payload)

        self.jetstream(send, timeout=60)

    def payloads(self):
        return [message.data for message in self.server.messages(self.name)]

    def unacknowledged(self, group="workers"):
        info = self.jetstream(lambda js: js.consumer_info(self.name, group))
        return info.num_pending + info.num_ack_pending

    def rewind(self, group="workers"):
        self.jetstream(lambda js: js.delete_consumer(self.name, group))


class InKafka(Stream):
    lease = 6 if REAL_KAFKA else 2

    def __init__(self, server, name=None, partitions=1):
        self.kafka, self.partitions = needs.module("confluent_kafka"), partitions
        self.config = {"bootstrap.servers": server.servers, "log_level": 0}
        super().__init__(server, name)

    def source(self, group="workers", **options):
        return super().source(f"{group}-{self.name}", **options)  # Kafka's groups span topics

    def create(self):
        self.server.add_topic(self.name, self.partitions)

    def delete(self):
        self.server.delete_topic(self.name)

    def publish(self, payloads, **more):
        failures = []
        producer = self.kafka.Producer(self.config | {"enable.idempotence": True})
        for place, payload in enumerate(payloads):
            while len(producer) > 50_000:
                producer.poll(0.01)
            partition = place % self.partitions
            producer.produce(
                self.name, payload, partition=partition, callback=lambda e, _: failures.append(e), **more
            )
        producer.flush(60)
        assert failures == [None] * len(payloads)

    def payloads(self):
        return [message.value() for message in self.server.messages(self.name)]

    @contextmanager
    def outsider(self, group):
        settings = {"group.id": f"{group}-{self.name}", "enable.auto.commit": False}
        settings |= {"session.timeout.ms": self.lease * 1000, "heartbeat.interval.ms": 200}
        settings["partition.assignment.strategy"] = "cooperative-sticky"
        consumer = self.kafka.Consumer(self.config | settings)
        try:
            yield consumer, [self.kafka.TopicPartition(self.name, n) for n in range(self.partitions)]
        finally:
            consumer.close()

    def committed(self, group="workers"):
        with self.outsider(group) as (consumer, partitions):
            return [max(each.offset, 0) for each in consumer.committed(partitions, 30)]

    def unacknowledged(self, group="workers"):
        with self.outsider(group) as (consumer, partitions):
            ends = [consumer.get_watermark_offsets(each, 30)[1] for each in partitions]
        return sum(ends) - sum(self.committed(group))

    def rewind(self):
        self.commit([self.kafka.TopicPartition(self.name, n, 0) for n in range(self.partitions)])

    def commit(self, offsets):
        with self.outsider("workers") as (consumer, _):
            consumer.subscribe([self.name])  # the mock takes a commit only from a member
            wait_until(lambda: consumer.poll(0.01) is None and consumer.assignment())
            consumer.commit(offsets=offsets, asynchronous=False)


class MockKafka(KafkaCluster):
    """With a `controller`, it can be asked for a topic's id, as a real cluster can."""

    def __init__(self, brokers=1, controller=True):
        super().__init__(brokers)
        self.controller = controller

    def __enter__(self):
        super().__enter__()
        self.mock("set_group_consumer_heartbeat_interval_ms", 100)
        if self.controller:
            self.mock("set_controller_id", 1)
        return self

    def delete_topic(self, topic):
        assert self.mock("topic_delete", topic.encode()) == 0


class RealKafka(KafkaCluster):
    def __enter__(self):
        self.servers, self.url = REAL_KAFKA, f"kafka://{REAL_KAFKA}"
        self._admin = needs.module("confluent_kafka.admin")
        self._client = self._admin.AdminClient({"bootstrap.servers": REAL_KAFKA})
        self._made = set()
        return self

    def __exit__(self, *_):
        for topic in list(self._made):
            self.delete_topic(topic)

    def add_topic(self, topic, partitions=1):
        self._client.create_topics([self._admin.NewTopic(topic, partitions)])[topic].result()
        self._made.add(topic)

    def delete_topic(self, topic):
        self._client.delete_topics([topic])[topic].result()
        wait_until(lambda: topic not in self._client.list_topics(timeout=30).topics, "the topic to go")
        self._made.remove(topic)
