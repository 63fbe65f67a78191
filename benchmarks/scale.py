"""What should not grow: the time of one put, memory per item, and the cost of more capacity or keys."""

from __future__ import annotations

import resource
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

from benchmarks.harness import Comparison, Figures, Run
from forebay import Batcher
from forebay.testing import ManualBatcher


def throughput(count: int, **options: Any) -> Run:
    began = time.perf_counter()
    with Batcher(len, **options) as batcher:
        put = batcher.put
        for item in range(count):
            put(item)
    return Run(time.perf_counter() - began, count, batcher.stats().written)


def put_times() -> dict[str, float]:
    clock, times = time.perf_counter_ns, []
    with Batcher(len) as batcher:
        for item in range(500_000):
            began = clock()
            batcher.put(item)
            times.append(clock() - began)
    times.sort()
    return {
        f"percentile {share}, microseconds": times[int(len(times) * share / 100)] / 1000
        for share in (50, 99, 99.9)
    }


def bytes_per_item(count: int, key: Callable[[int], int] | None = None) -> float:
    gate, items = threading.Event(), list(range(count))
    with Batcher(lambda batch: gate.wait(), capacity=count, key=key, max_wait=60) as batcher:
        tracemalloc.start()
        batcher.put_many(items)
        batcher.stats()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        gate.set()
    return held / count


def memory() -> dict[str, float]:
    return {
        "10,000 pending, bytes": bytes_per_item(10_000),
        "100,000 pending, bytes": bytes_per_item(100_000),
        "10,000 pending, each its own key, bytes": bytes_per_item(10_000, key=int),
    }


def profile() -> dict[str, float]:
    """With no thread to wait for, so that only the code's own time is counted."""

    class Nothing:
        def put(self, item: int, *, timeout: float | None = None) -> None:
            pass

    def per_batch(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1e6 / 20

    def fill(put: Callable[[int], None]) -> None:
        for _ in range(10_000):
            put(1)

    batcher: ManualBatcher[int] = ManualBatcher(len)
    steps = {
        "500 calls to a put that does nothing": partial(fill, Nothing().put),
        "500 puts": partial(fill, batcher.put),
        "the worker's part": batcher.advance,
    }
    rounds = [{label: per_batch(step) for label, step in steps.items()} for _ in range(100)]
    return {label: median(each[label] for each in rounds) for label in steps}


def idle() -> dict[str, float]:
    def switches(seconds: float) -> int:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        time.sleep(seconds)
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before - 1  # less this sleep's own

    with Batcher(len, concurrency=4) as batcher:
        batcher.write(1)
        switches(0.2)
        return {"wake-ups in 2 s (target: 0)": switches(2)}


def comparisons() -> Iterator[Comparison | Figures]:
    yield Figures("time of one put, the clock's own included", put_times)
    yield Figures("memory per pending item, beside the item", memory)
    yield Figures("where a batch's time goes, in microseconds", profile)
    yield Figures("an idle batcher", idle)
    yield Comparison(
        "put at a larger capacity, and with keys",
        {
            "capacity 10,000": partial(throughput, 2_000_000),
            "capacity 100,000": partial(throughput, 2_000_000, capacity=100_000),
            "10 keys": partial(throughput, 200_000, key=lambda item: item % 10),
            "1,000 keys, one item a batch": partial(throughput, 50_000, key=lambda n: n % 1000, batch_size=1),
            "10,000 keys, one item a batch": partial(throughput, 50_000, key=lambda item: item % 10_000),
            "10,000 keys, capacity 100,000": partial(
                throughput, 200_000, key=lambda item: item % 10_000, capacity=100_000, max_wait=1
            ),
        },
    )
