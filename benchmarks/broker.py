"""One worker from a broker into PostgreSQL, against a bare loop of fetch, COPY and acknowledge.

The bare loop has no ledger, retry, bound in bytes or dead letters. Both take the same backlog in batches of
the same size, and are timed from the first connection to the last acknowledgement.
"""

from __future__ import annotations

import asyncio
import json
import time
from functools import partial
from uuid import uuid4

from benchmarks.harness import Comparison, Run, Target
from forebay import Batcher
from forebay.sinks import Postgres
from forebay.sources import consume
from tests.servers.nats import NATSServer
from tests.servers.postgres import PostgresServer
from tests.servers.redis import RedisServer
from tests.sources.brokers import InKafka, InNATS, InRedis, MockKafka

MESSAGES = 100_000
BATCH = 500
TABLE = "CREATE TABLE events (id bigint, kind text, amount double precision, note text)"


def message(n):
    return json.dumps({"id": n, "kind": "click", "amount": n / 4, "note": f"visitor {n % 997}"}).encode()


def copy(connection, payloads):
    with connection.cursor().copy("COPY events (id, kind, amount, note) FROM STDIN") as rows:
        for payload in payloads:
            row = json.loads(payload)
            rows.write_row((row["id"], row["kind"], row["amount"], row["note"]))
    return len(payloads)


def bare_redis(stream, group, connection):
    client, done = stream.server.connect(protocol=2), 0
    client.xgroup_create(stream.name, group, 0)
    while done < MESSAGES:
        ((_, entries),) = client.xreadgroup(group, "me", {stream.name: ">"}, BATCH)
        done += copy(connection, [fields[b"data"] for _, fields in entries])
        client.xack(stream.name, group, *(entry_id for entry_id, _ in entries))


def bare_nats(stream, group, connection):
    """It pulls for itself, since the driver's `fetch` sets a timer for each message and is half as fast."""

    async def loop():
        client, messages, done = await stream.server.nats.connect(stream.server.url), [], 0
        filled, inbox = asyncio.Event(), client.new_inbox()

        async def receive(message):
            messages.append(message)
            if len(messages) == BATCH:
                filled.set()

        await client.jetstream().add_consumer(stream.name, durable_name=group, max_ack_pending=-1)
        await client.subscribe(inbox, cb=receive)
        while done < MESSAGES:
            await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream.name}.{group}", b"%d" % BATCH, inbox)
            await filled.wait()
            done += copy(connection, [each.data for each in messages])
            for each in messages:
                await each.ack()
            messages.clear()
            filled.clear()
        await client.flush()
        await client.close()

    asyncio.run(loop())


def bare_kafka(stream, group, connection):
    settings = {"group.id": group, "auto.offset.reset": "earliest", "enable.auto.commit": False}
    # Left at its default second, the pause after a full prefetch queue would be most of the run.
    consumer, done = stream.kafka.Consumer(stream.config | settings | {"fetch.queue.backoff.ms": 10}), 0
    consumer.subscribe([stream.name])
    while done < MESSAGES:
        done += copy(connection, [each.value() for each in consumer.consume(BATCH, 30)])
        consumer.commit(asynchronous=True)
    consumer.close()  # which waits for the commits


class AllAccepted:
    def __init__(self, batcher):
        self.batcher = batcher

    def is_set(self):
        return self.batcher.stats().accepted >= MESSAGES


def forebay(postgres, stream, group, _):
    with Batcher(Postgres(postgres.url, "events"), batch_size=BATCH) as batcher:
        consume(stream.source(group, lease=30), batcher, stop=AllAccepted(batcher))


def timed(postgres, stream, contender):
    postgres.sql(f"DROP TABLE IF EXISTS events; {TABLE}")
    began = time.perf_counter()
    with postgres.connect() as connection:
        contender(stream, uuid4().hex, connection)
    seconds = time.perf_counter() - began
    return Run(seconds, MESSAGES, postgres.sql("SELECT count(DISTINCT id) FROM events")[0][0])


def comparisons():
    brokers = [
        ("Redis", RedisServer, InRedis, bare_redis),
        ("NATS JetStream", NATSServer, InNATS, bare_nats),
        ("Kafka's mock cluster", MockKafka, partial(InKafka, partitions=4), bare_kafka),
    ]
    with PostgresServer(fsync=True) as postgres:
        for title, new_server, new_stream, bare in brokers:
            with new_server() as server:
                stream = new_stream(server)
                stream.publish([message(n) for n in range(MESSAGES)])
                yield Comparison(
                    f"{title} into PostgreSQL, {MESSAGES:,} messages",
                    {
                        "forebay": partial(timed, postgres, stream, partial(forebay, postgres)),
                        "bare loop": partial(timed, postgres, stream, bare),
                    },
                    [Target("forebay", ["bare loop"], 0.7)],
                )
