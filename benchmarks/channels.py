"""`bounded` against other queues of its capacity: between threads, and from a thread to an event loop."""

import asyncio
import queue
import threading
from contextlib import suppress
from functools import partial
from time import perf_counter

import culsans
import janus

from benchmarks.harness import Comparison, Run, Target
from forebay.channels import bounded

ITEMS = 100_000
CAPACITY = 1000
BATCH = 500


def timed(send, consume, producers=1):
    """Time `producers` threads that share the sends, until `consume` has counted them all."""

    def produce():
        for item in range(ITEMS // producers):
            send(item)

    threads = [threading.Thread(target=produce) for _ in range(producers)]
    began = perf_counter()
    for thread in threads:
        thread.start()
    delivered = consume()
    seconds = perf_counter() - began
    for thread in threads:
        thread.join()
    return Run(seconds, ITEMS, delivered)


def singly(recv):
    return len([recv() for _ in range(ITEMS)])


def in_batches(recv_many):
    count = 0
    while count < ITEMS:
        count += len(recv_many(BATCH))
    return count


async def singly_on_loop(recv):
    return len([await recv() for _ in range(ITEMS)])


async def in_batches_on_loop(recv_many):
    count = 0
    while count < ITEMS:
        count += len(await recv_many(BATCH))
    return count


def standard_queue(producers):
    shared = queue.Queue(CAPACITY)
    return timed(shared.put, partial(singly, shared.get), producers)


def ours_to_thread(consume, method, producers):
    sender, receiver = bounded(CAPACITY)
    return timed(sender.send, partial(consume, getattr(receiver, method)), producers)


def ours_to_loop(consume, method):
    sender, receiver = bounded(CAPACITY)
    return timed(sender.send, lambda: asyncio.run(consume(getattr(receiver, method))))


def theirs_to_loop(library, batched):
    shared = library.Queue(CAPACITY)
    side = shared.async_q

    async def get_many(limit):
        """Neither library has a batch receive, so this is what their users write."""
        batch = [await side.get()]
        with suppress(asyncio.QueueEmpty):
            while len(batch) < limit:
                batch.append(side.get_nowait())
        return batch

    async def consume():
        return await (in_batches_on_loop(get_many) if batched else singly_on_loop(side.get))

    return timed(shared.sync_q.put, lambda: asyncio.run(consume()))


def comparisons():
    for producers in (1, 4):
        yield Comparison(
            f"Channel between threads, {producers} to 1, capacity {CAPACITY}",
            {
                "bounded, recv": partial(ours_to_thread, singly, "recv", producers),
                "bounded, recv_many": partial(ours_to_thread, in_batches, "recv_many", producers),
                "queue.Queue": partial(standard_queue, producers),
            },
            [Target("bounded, recv", ["queue.Queue"], 1), Target("bounded, recv_many", ["queue.Queue"], 2)],
        )
    theirs = {
        f"{library.__name__}, {style}": partial(theirs_to_loop, library, style != "get")
        for library in (janus, culsans)
        for style in ("get", "get then get_nowait")
    }
    yield Comparison(
        f"Channel from a thread to an event loop, capacity {CAPACITY}",
        {
            "bounded, arecv": partial(ours_to_loop, singly_on_loop, "arecv"),
            "bounded, arecv_many": partial(ours_to_loop, in_batches_on_loop, "arecv_many"),
            **theirs,
        },
        [Target("bounded, arecv", list(theirs), 1), Target("bounded, arecv_many", list(theirs), 2)],
    )
