"""Producing to a Kafka topic, on confluent-kafka."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from forebay.errors import BadItem, Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.model.batch import Results
from forebay.model.traits import built_in
from forebay.rows import as_mapping, native, plain, snapshot, to_json
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver
from forebay.sinks.kafka.errors import KINDS, ErrorReader
from forebay.sinks.kafka.settings import settings_in

_DEFAULTS = {
    "enable.idempotence": True,  # so the library's own retries neither double nor reorder
    "partitioner": "murmur2_random",  # as in the Java client
    "topic.metadata.propagation.max.ms": 3000,  # how long a missing topic takes to fail
    "enable.metrics.push": False,
    "log_level": 0,
}
# With any of these changed, a delivery report would no longer mean that the message is stored.
_RESERVED = {"acks", "request.required.acks", "delivery.report.only.error", "transactional.id"}


class _Message(NamedTuple):
    value: bytes
    key: bytes | None
    label: str


@built_in
class Kafka:
    """Produces each row to `topic` as one JSON message, and waits for every in-sync replica to store it.

    Kafka cannot drop a resend, so the header `forebay-id` holds the item's identity for consumers to do so.
    An item's result is its `(partition, offset)`.

    Args:
        servers: `host:port,host:port`, a list of them, or a `kafka://` URL. A URL's user and password mean
            SASL PLAIN over TLS, and its query is read as `config`.
        key: The field, or fields, whose value is the message's key and so picks its partition. By default
            it is the batcher's own key, if it has one.
        config: More librdkafka settings.
        timeout: The longest wait to connect, or for a message to be stored, in seconds.
    """

    snapshot = staticmethod(snapshot)
    items_cause_server_errors = False

    def __init__(
        self,
        servers: str | Sequence[str],
        topic: str,
        *,
        key: str | Sequence[str] | None = None,
        config: Mapping[str, Any] | None = None,
        timeout: float = messages.TIMEOUT,
    ) -> None:
        driver("confluent_kafka", "kafka")
        if not isinstance(topic, str) or not topic:
            raise ValueError("topic must be the name of a Kafka topic")
        timeout = messages.check_timeout(timeout)
        settings = settings_in(servers, config)
        if reserved := _RESERVED & settings.keys():
            raise ValueError(f"config may not set {min(reserved)}: a write would no longer mean it is stored")
        self.name = f"kafka://{settings['bootstrap.servers']}/{topic}"
        self._key = [key] if isinstance(key, str) else list(key or ())
        settings = _DEFAULTS | {"message.timeout.ms": int(timeout * 1000)} | settings
        errors = ErrorReader(self.name, servers, settings)
        self._producers = Connections(partial(_Producer, errors, settings, topic, timeout))

    def __repr__(self) -> str:
        return f"<Kafka {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        labelled = zip(batch, messages.labels(batch), strict=True)
        return messages.deliver(labelled, partial(self._pack, batch.key), self._send)

    def close(self) -> None:
        self._producers.close()

    def _pack(self, key: Any, labelled: tuple[Any, str]) -> _Message:
        row = as_mapping(labelled[0])
        if missing := [field for field in self._key if field not in row]:
            raise Refusal(f'the row has no "{missing[0]}", which is the message\'s key', code="key")
        if self._key:
            key = row[self._key[0]] if len(self._key) == 1 else [row[field] for field in self._key]
        return _Message(messages.encode(row), _key_bytes(key), labelled[1])

    def _send(self, messages: list[_Message]) -> list[Any]:
        with self._producers.borrow() as producer:
            outcomes = producer.produce(messages)
            failures = [outcome for outcome in outcomes if isinstance(outcome, SinkError)]
            if len(failures) == len(outcomes) and any(not isinstance(f, _Oversized) for f in failures):
                # Raising here also replaces the producer, in case its error is fatal.
                raise min(failures, key=_precedence)
        return [_outcome_in_partial_batch(outcome) for outcome in outcomes]


class _Oversized(Refusal):
    """The library would not take this very message."""


def _outcome_in_partial_batch(outcome: Any) -> Any:
    if isinstance(outcome, _Oversized):
        return Refusal(str(outcome), code="size")
    # The broker also fails the messages that were sent with a bad one. Those are resent as a batch of their
    # own, which can be split.
    if isinstance(outcome, BadItem | TooLarge):
        return Unavailable(str(outcome), code=outcome.code, detail=outcome.detail)
    return outcome


def _precedence(failure: SinkError) -> int:
    """Lowest for the failure that must decide a batch: a split is only safe if nothing was stored."""
    if isinstance(failure, Unavailable) and failure.maybe_written:
        return 0
    return 1 + [Broken, TooLarge, Refusal, Unavailable, _Oversized].index(type(failure))


class _Producer:
    """Owns one producer of the library, which has reached the cluster. One caller uses it at a time."""

    def __init__(self, errors: ErrorReader, settings: dict[str, Any], topic: str, timeout: float) -> None:
        self._kafka = driver("confluent_kafka", "kafka")
        self._errors, self._topic, self._timeout = errors, topic, timeout
        self._client_errors: list[Any] = []
        try:
            self._producer = self._kafka.Producer(
                settings | {"acks": "all", "error_cb": self._client_errors.append}
            )
        except self._kafka.KafkaException as error:
            raise errors.failure(error.args[0], Broken) from None
        try:
            self._reach_cluster()
        except BaseException:
            self.close()
            raise

    def _reach_cluster(self) -> None:
        """Left to `produce`, a wrong password and a cluster that is down would both just time out."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self._producer.list_topics(self._topic, timeout=min(self._timeout, 1))
                return
            except self._kafka.KafkaException as error:
                cause = error.args[0]
            self._producer.poll(0)
            for reported in self._client_errors:
                if KINDS.get(reported.name()) is Broken:
                    raise self._errors.failure(reported, Broken)
            if time.monotonic() > deadline or any(
                a.name() == "_ALL_BROKERS_DOWN" for a in self._client_errors
            ):
                raise self._errors.failure([*self._client_errors, cause][0], Unavailable)

    def produce(self, messages: list[_Message]) -> list[Any]:
        """An outcome for each. Only delivery reports tell: `flush` is as content when all have failed."""
        self._client_errors.clear()
        unreported = Unavailable(f"no delivery report from {self._errors.name}", maybe_written=True)
        outcomes: list[Any] = [unreported] * len(messages)

        def report(place: int, error: Any, message: Any) -> None:
            outcomes[place] = self._failure(error) if error else (message.partition(), message.offset())

        for place, message in enumerate(messages):
            try:
                self._enqueue(message, partial(report, place))
            except self._kafka.KafkaException as error:
                failure = self._failure(error.args[0])
                if not isinstance(failure, TooLarge):  # later messages must not overtake this one
                    outcomes[place:] = [failure] * (len(messages) - place)
                    break
                outcomes[place] = _Oversized("the row is over the producer's message.max.bytes")
        if self._producer.flush(self._timeout + 2):
            self._purge()
        return list(outcomes)

    def _enqueue(self, message: _Message, report: Any) -> None:
        headers = [("forebay-id", message.label)]
        while True:
            try:
                self._producer.produce(
                    self._topic, message.value, message.key, headers=headers, callback=report
                )
                return
            except BufferError:
                if not len(self._producer):  # the message is too large even for an empty queue
                    error = self._kafka.KafkaError(self._kafka.KafkaError.MSG_SIZE_TOO_LARGE)
                    raise self._kafka.KafkaException(error) from None
                self._producer.poll(0.1)  # room comes as messages are stored or time out

    def _failure(self, error: Any) -> SinkError:
        failure = self._errors.failure(error, KINDS.get(error.name(), Unavailable))
        failure.maybe_written = error.name() not in KINDS
        return failure

    def _purge(self) -> None:
        """Drop what is still queued, which could otherwise land after its own resend."""
        self._producer.purge()
        self._producer.poll(0)

    def close(self) -> None:
        self._purge()
        self._producer.close()


def _key_bytes(key: Any) -> bytes | None:
    key = native(key)
    if key is None or isinstance(key, bytes):
        return key
    if not isinstance(key, str | int | float | list | tuple | dict):
        key = plain(key)
    return (key if isinstance(key, str) else to_json(key)).encode(errors="backslashreplace")
