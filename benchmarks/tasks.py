"""`await put`, `await write` and `@batched`, into an async sink that only counts."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from statistics import median

import async_batcher.batcher
import batched.aio

import forebay
from benchmarks.harness import Comparison, Figures, Run, Target
from forebay import AsyncBatcher, Results

BATCH, CAPACITY, CALLERS = 500, 10_000, 100


class Counter:
    count = 0

    async def take(self, batch: list[int]) -> None:
        self.count += len(batch)

    async def echo(self, batch: list[int]) -> Results:
        self.count += len(batch)
        return Results(batch)


async def produce(put: Callable[[int], Awaitable[object]], tasks: int, count: int) -> None:
    async def one() -> None:
        for _ in range(count // tasks):
            await put(1)

    await asyncio.gather(*(one() for _ in range(tasks)))


def timed(contender: Callable[[Counter, int, int], Awaitable[None]], tasks: int, count: int) -> Run:
    async def main() -> Run:
        sink, began = Counter(), time.perf_counter()
        await contender(sink, tasks, count)
        return Run(time.perf_counter() - began, count, sink.count)

    return asyncio.run(main())


async def forebay_put(sink: Counter, tasks: int, count: int) -> None:
    async with AsyncBatcher(sink.take) as batcher:
        await produce(batcher.put, tasks, count)


async def asyncio_queue(sink: Counter, tasks: int, count: int) -> None:
    items: asyncio.Queue[int] = asyncio.Queue(CAPACITY)

    async def drain() -> None:
        get = items.get_nowait
        while sink.count < count:
            batch = [await items.get()]
            batch += [get() for _ in range(min(items.qsize(), BATCH - 1))]
            await sink.take(batch)

    await asyncio.gather(drain(), produce(items.put, tasks, count))


async def flushq_put(sink: Counter, tasks: int, count: int) -> None:
    from flushq import FlushQueue, NaturalPolicy

    async with FlushQueue(sink.take, NaturalPolicy(max_records=BATCH), max_queue_size=CAPACITY) as items:
        await produce(items.enqueue, tasks, count)


async def forebay_write(sink: Counter, tasks: int, count: int) -> None:
    async with AsyncBatcher(sink.echo) as batcher:
        await produce(batcher.write, tasks, count)


async def forebay_batched(sink: Counter, tasks: int, count: int) -> None:
    await produce(echo := forebay.batched(sink.echo, batch_size=BATCH), tasks, count)
    await echo.close()


async def batched_write(wait: float, sink: Counter, tasks: int, count: int) -> None:
    await produce(batched.aio.dynamically(sink.echo, batch_size=BATCH, timeout_ms=1000 * wait), tasks, count)


async def async_batcher_write(wait: float, sink: Counter, tasks: int, count: int) -> None:
    class Echo(async_batcher.batcher.AsyncBatcher):
        process_batch = staticmethod(sink.echo)

    batcher = Echo(max_batch_size=BATCH, max_queue_time=wait, max_queue_size=CAPACITY)
    await produce(batcher.process, tasks, count)


async def bare_future(sink: Counter, tasks: int, count: int) -> None:
    """The least that any `await write` must do: sleep on a future until the loop resolves it."""
    loop = asyncio.get_running_loop()

    async def write(item: int) -> None:
        future = loop.create_future()
        loop.call_soon(future.set_result, item)
        await future
        sink.count += 1

    await produce(write, tasks, count)


def lone_caller() -> dict[str, float]:
    async def main() -> dict[str, float]:
        waits = []
        async with AsyncBatcher(Counter().echo) as batcher:
            for _ in range(200):
                began = time.perf_counter()
                await batcher.write(1)
                waits.append(time.perf_counter() - began)
        return {"median, ms (target: under 10)": 1000 * median(waits), "longest, ms": 1000 * max(waits)}

    return asyncio.run(main())


def comparisons() -> Iterator[Comparison | Figures]:
    peers = {"asyncio.Queue loop": asyncio_queue} | (
        {"flushq": flushq_put} if sys.version_info >= (3, 12) else {}
    )
    for tasks in (1, CALLERS):
        contenders = {"forebay": forebay_put} | peers
        yield Comparison(
            f"await put, {tasks} task{'s' * (tasks > 1)}",
            {name: partial(timed, contender, tasks, 500_000) for name, contender in contenders.items()},
            [Target("forebay", list(peers), 2)],
        )
    # With no wait at all the peers are at their fastest, though batched then spins whenever it is idle.
    tuned = {
        "batched, no wait": partial(timed, partial(batched_write, 0), CALLERS, 50_000),
        "async-batcher, no wait": partial(timed, partial(async_batcher_write, 0), CALLERS, 50_000),
    }
    as_shipped = {
        "batched, its default 5 ms": partial(timed, partial(batched_write, 0.005), CALLERS, 5000),
        "async-batcher, its default 10 ms": partial(timed, partial(async_batcher_write, 0.01), CALLERS, 5000),
    }
    yield Comparison(
        f"await write, {CALLERS} tasks",
        {
            "forebay": partial(timed, forebay_write, CALLERS, 50_000),
            **tuned,
            **as_shipped,
            "a bare future, no batching": partial(timed, bare_future, CALLERS, 50_000),
        },
        [
            Target("forebay", list(tuned), 1),
            Target("forebay", list(as_shipped), 5),
        ],
    )
    yield Comparison(
        f"@batched, {CALLERS} tasks",
        {"forebay": partial(timed, forebay_batched, CALLERS, 50_000), **tuned},
        [Target("forebay", list(tuned), 0.9)],
    )
    yield Figures("await write, a lone caller, max_wait=0.1", lone_caller)
