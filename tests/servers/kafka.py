"""librdkafka's mock cluster: real sockets and protocol, served by a thread of the test's own process.

Each partition keeps only its last 5 MiB. A topic that a producer asks for is made with four partitions.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from importlib.metadata import distributions

from tests import needs

PRODUCE, FETCH, OFFSET_COMMIT, HEARTBEAT = 0, 1, 8, 12
"""Request types, for `fail_next`."""

ALL_BROKERS = -1


class KafkaCluster:
    """A context manager. Stopping it takes the brokers off the network, and keeps their ports and data."""

    def __init__(self, brokers=1):
        self.kafka = needs.module("confluent_kafka")
        self.brokers = brokers
        # `make test-oldest` puts an old release first on the path, whose mock can do less.
        *_, installed = distributions(name="confluent-kafka")
        bundled = [path for path in installed.files if path.name.startswith("librdkafka")]
        self._library = ctypes.CDLL(str(bundled[0].locate()) if bundled else needs.missing("librdkafka"))

    def __enter__(self):
        settings = self._c("conf_new", returns=c_void_p)
        self._c("conf_set", c_void_p(settings), b"log_level", b"0", None, c_size_t(0))
        self._host = c_void_p(self._c("new", 0, c_void_p(settings), None, c_size_t(0), returns=c_void_p))
        self._cluster = c_void_p(self._c("mock_cluster_new", self._host, self.brokers, returns=c_void_p))
        self.servers = self.mock("cluster_bootstraps", returns=c_char_p).decode()
        self.url = f"kafka://{self.servers}"
        self.mock("group_initial_rebalance_delay_ms", 0)
        return self

    def __exit__(self, *_):
        self.mock("cluster_destroy")
        self._c("destroy", self._host)

    def _c(self, name, *arguments, returns=c_int):
        function = self._library[f"rd_kafka_{name}"]
        function.restype = returns
        return function(*arguments)

    def mock(self, name, *arguments, returns=c_int):
        """Call `rd_kafka_mock_<name>` on this cluster."""
        return self._c(f"mock_{name}", self._cluster, *arguments, returns=returns)

    def stop(self):
        self.mock("broker_set_down", ALL_BROKERS)

    def start(self):
        self.mock("broker_set_up", ALL_BROKERS)

    def restart(self):
        self.stop()
        self.start()

    def add_topic(self, topic, partitions=1):
        assert self.mock("topic_create", topic.encode(), partitions, 1) == 0

    def set_topic_error(self, topic, code):
        """Have the topic's metadata carry an error, such as `UNKNOWN_TOPIC_OR_PART`, until it is set to 0."""
        self.mock("topic_set_error", topic.encode(), code)

    def fail_next(self, request_type, *codes):
        """Answer the next requests of a type with these errors, one each."""
        array = (c_int * len(codes))(*codes)
        self.mock("push_request_errors_array", request_type, c_size_t(len(codes)), array)

    def messages(self, topic):
        """Every message of a topic, by partition and offset."""
        settings = {"group.id": "reader", "enable.partition.eof": True, "enable.auto.commit": False}
        consumer = self.kafka.Consumer({"bootstrap.servers": self.servers, "fetch.wait.max.ms": 5} | settings)
        try:
            unread = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
            consumer.assign([self.kafka.TopicPartition(topic, number, 0) for number in unread])
            found = []
            while unread:
                message = consumer.poll(30)
                if not message.error():
                    found.append(message)
                elif message.error().code() == self.kafka.KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
                else:
                    raise self.kafka.KafkaException(message.error())
            return sorted(found, key=lambda message: (message.partition(), message.offset()))
        finally:
            consumer.close()
