"""`put` on threads, into a sink that only counts, beside the loops that people write and OpenTelemetry's."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from random import Random

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import SpanContext, TraceFlags

from benchmarks.harness import Comparison, Run, Target
from forebay import Batcher

BATCH, CAPACITY, MAX_WAIT = 500, 10_000, 0.1
ITEM = ReadableSpan("item", SpanContext(1, 1, False, TraceFlags(TraceFlags.SAMPLED)))
STOP = object()


class Counter(SpanExporter):
    count = 0

    def __call__(self, batch: list[object]) -> None:
        self.count += len(batch)

    def export(self, spans: list[object]) -> SpanExportResult:
        self(spans)
        return SpanExportResult.SUCCESS


def timed(put: Callable, finish: Callable, delivered: Callable[[], int], threads: int, count: int) -> Run:
    def produce() -> None:
        item = ITEM
        for _ in range(count // threads):
            put(item)

    producers = [threading.Thread(target=produce) for _ in range(threads)]
    began = time.perf_counter()
    for producer in producers:
        producer.start()
    for producer in producers:
        producer.join()
    finish()
    return Run(time.perf_counter() - began, count, delivered())


def forebay(threads: int) -> Run:
    sink = Counter()
    batcher = Batcher(sink)
    return timed(batcher.put, batcher.close, lambda: sink.count, threads, 2_000_000)


def rows(**options: object) -> Run:
    """Small dicts, made beforehand, of ten tenants in random order."""
    random, sink = Random(0), Counter()
    items = [{"tenant": random.randrange(10), "name": "event", "number": n} for n in range(1000)] * 1000
    batcher = Batcher(sink, **options)
    put, began = batcher.put, time.perf_counter()
    for item in items:
        put(item)
    batcher.close()
    return Run(time.perf_counter() - began, len(items), sink.count)


def until_deadline(items: queue.Queue, batch: list[object]) -> None:
    """The usual loop, which does what `max_wait` does."""
    deadline = time.monotonic() + MAX_WAIT
    while len(batch) < BATCH and batch[-1] is not STOP and (left := deadline - time.monotonic()) > 0:
        batch.append(items.get(timeout=left))


def what_is_there(items: queue.Queue, batch: list[object]) -> None:
    """The fastest loop: it has no clock, so a trickle leaves one item at a time."""
    get = items.get_nowait
    for _ in range(BATCH - 1):
        batch.append(get())


def hand_rolled(make_queue: Callable, fill: Callable, count: int, threads: int) -> Run:
    items, sink = make_queue(), Counter()

    def drain() -> None:
        while True:
            batch = [items.get()]
            with suppress(queue.Empty):
                fill(items, batch)
            if batch[-1] is STOP:
                return sink(batch[:-1])
            sink(batch)

    worker = threading.Thread(target=drain)
    worker.start()
    return timed(items.put, lambda: (items.put(STOP), worker.join()), lambda: sink.count, threads, count)


def opentelemetry(threads: int) -> Run:
    """It drops what does not fit, so it gets a queue that holds the whole run."""
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)
    sink, count = Counter(), 500_000
    processor = BatchSpanProcessor(sink, count, schedule_delay_millis=100, max_export_batch_size=BATCH)
    return timed(processor.on_end, processor.shutdown, lambda: sink.count, threads, count)


def append_only(threads: int) -> Run:
    class Holder:
        def __init__(self) -> None:
            self.items: list[object] = []

        def put(self, item: object) -> None:
            self.items.append(item)

    holder = Holder()
    return timed(holder.put, lambda: None, holder.items.__len__, threads, 2_000_000)


def comparisons() -> Iterator[Comparison]:
    yield Comparison(
        "put, by option",
        {
            "plain": rows,
            "no bound in bytes (capacity=10000)": partial(rows, capacity=CAPACITY),
            "key=, 10 keys": partial(rows, key=lambda row: row["tenant"]),
            "size=, with both bounds in bytes": partial(
                rows, size=len, batch_bytes=2**20, capacity_bytes=2**26
            ),
        },
        [
            Target("plain", ["no bound in bytes (capacity=10000)"], 0.9),
            Target("key=, 10 keys", ["plain"], 0.25),
            Target("size=, with both bounds in bytes", ["plain"], 0.25),
        ],
    )
    bounded = partial(queue.Queue, CAPACITY)
    for threads in (1, 4):
        contenders = {
            "forebay": forebay,
            "queue.Queue, with a deadline": partial(hand_rolled, bounded, until_deadline, 200_000),
            "queue.Queue, no deadline": partial(hand_rolled, bounded, what_is_there, 200_000),
            "SimpleQueue, with a deadline": partial(
                hand_rolled, queue.SimpleQueue, until_deadline, 2_000_000
            ),
            "SimpleQueue, no deadline": partial(hand_rolled, queue.SimpleQueue, what_is_there, 2_000_000),
            "OpenTelemetry": opentelemetry,
            "a method that only appends": append_only,
        }
        yield Comparison(
            f"put, {threads} thread{'s' * (threads > 1)}",
            {name: partial(run, threads) for name, run in contenders.items()},
            [
                Target("forebay", ["queue.Queue, with a deadline", "queue.Queue, no deadline"], 8),
                Target("forebay", ["SimpleQueue, with a deadline"], 1.5),
                Target("forebay", ["SimpleQueue, no deadline"], 1.5),
                Target("forebay", ["OpenTelemetry"], 1),
            ],
        )
