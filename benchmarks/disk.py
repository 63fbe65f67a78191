"""Putting to disk: against other persistent queues, with shared syncs, and through a long spill."""

from __future__ import annotations

import asyncio
import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import diskcache
import persistqueue

from benchmarks.harness import Comparison, Figures, Run, Target
from forebay import AsyncBatcher, Batcher

PRODUCERS = 100
SLOW_SYNC = 0.001
SPILL = [sys.executable, "-m", "tests.storage.spill"]


def rows(count: int) -> list[dict[str, object]]:
    return [{"id": number, "kind": "click", "text": f"{number:0140}"} for number in range(count)]


def timed(put: Callable[[object], object], count: int, producers: int = 1) -> float:
    shares = [rows(count // producers) for _ in range(producers)]
    ready = threading.Barrier(producers + 1)

    def produce(share: list[dict[str, object]]) -> None:
        ready.wait()
        for row in share:
            put(row)

    with ThreadPoolExecutor(producers) as threads:
        done = threads.map(produce, shares)
        started = time.perf_counter()
        ready.wait()
        list(done)
        return time.perf_counter() - started


def batcher(folder: str, count: int, producers: int = 1, fsync: bool = False) -> Run:
    sizes: list[int] = []
    with Batcher(lambda batch: sizes.append(len(batch)), dir=folder, name="rows", fsync=fsync) as rows_out:
        seconds = timed(rows_out.put, count, producers)
    return Run(seconds, count, sum(sizes))


def async_batcher(folder: str, count: int) -> Run:
    sizes: list[int] = []

    async def sink(batch: list[object]) -> None:
        sizes.append(len(batch))

    async def produce(out: AsyncBatcher[object], share: list[dict[str, object]]) -> None:
        for row in share:
            await out.put(row)

    async def main() -> float:
        shares = [rows(count // PRODUCERS) for _ in range(PRODUCERS)]
        async with AsyncBatcher(sink, dir=folder, fsync=True) as out:
            started = time.perf_counter()
            await asyncio.gather(*(produce(out, share) for share in shares))
            return time.perf_counter() - started

    return Run(asyncio.run(main()), count, sum(sizes))


def deque(folder: str, count: int) -> Run:
    queue = diskcache.Deque(directory=folder)
    return Run(timed(queue.append, count), count, len(queue))


def persist(kind: Callable[..., persistqueue.Queue], folder: str, count: int) -> Run:
    queue = kind(folder)
    return Run(timed(queue.put, count), count, queue.qsize())


def sync_each(folder: str, count: int) -> Run:
    """A log that is safe from power loss without sharing: append and sync, one producer at a time."""
    lock = threading.Lock()
    with open(f"{folder}/log", "ab", buffering=0) as log:

        def put(row: object) -> None:
            data = pickle.dumps(row)
            with lock:
                log.write(data + b"\nEND\n")
                os.fsync(log.fileno())

        seconds = timed(put, count, PRODUCERS)
    return Run(seconds, count, Path(folder, "log").read_bytes().count(b"\nEND\n"))


def contender(run: Callable[..., Run], *, added: float = 0, **arguments: object) -> Callable[[], Run]:
    """`run` in a new folder, on a disk whose syncs take `added` seconds longer."""
    fsync = os.fsync

    def slow_fsync(descriptor: int) -> None:
        time.sleep(added)
        fsync(descriptor)

    def once() -> Run:
        with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync", slow_fsync if added else fsync):
            return run(folder, **arguments)

    return once


def shared_syncs(title: str, added: float, alone: int) -> Comparison:
    threads = partial(batcher, producers=PRODUCERS, fsync=True)
    return Comparison(
        title,
        {
            "forebay, threads": contender(threads, count=20_000, added=added),
            "forebay, tasks": contender(async_batcher, count=20_000, added=added),
            "one sync per item": contender(sync_each, count=alone, added=added),
        },
        [Target(ours, ["one sync per item"], 5) for ours in ("forebay, threads", "forebay, tasks")],
    )


def spill() -> dict[str, float]:
    figures = {}
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            seen = json.loads(subprocess.check_output([*SPILL, folder, str(count)]))
        figures[f"{count:,}: microseconds per item"] = 1e6 * seen["seconds"] / seen["written"]
        figures[f"{count:,}: peak memory, MB"] = seen["megabytes"]
    return figures


def comparisons() -> Iterator[Comparison | Figures]:
    sqlite_queue = partial(persistqueue.SQLiteQueue, multithreading=True)
    others = {
        "diskcache.Deque": contender(deque, count=3000),
        "persist-queue Queue": contender(partial(persist, persistqueue.Queue), count=2000),
        "persist-queue SQLiteQueue": contender(partial(persist, sqlite_queue), count=2000),
    }
    yield Comparison(
        "put with dir=, 200-byte rows (forebay also drains them; the others only store)",
        {"forebay": contender(batcher, count=200_000), **others},
        [Target("forebay", [other], 20) for other in others],
    )
    yield shared_syncs(f"fsync=True, {PRODUCERS} producers, on this disk", 0, 5000)
    yield shared_syncs(f"fsync=True, {PRODUCERS} producers, with 1 ms added to every sync", SLOW_SYNC, 500)
    yield Figures("Spill during an outage and catch up, capacity=1000, 200-byte items", spill)
