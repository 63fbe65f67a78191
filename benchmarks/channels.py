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


def standard_queue(capacity, producers):
    shared = queue.Queue(capacity)
    return timed(shared.put, partial(singly, shared.get), producers)


def ours_to_thread(capacity, producers, consume, method):
    sender, receiver = bounded(capacity)
    return timed(sender.send, partial(consume, getattr(receiver, method)), producers)


def ours_to_loop(capacity, consume, method):
    sender, receiver = bounded(capacity)
    return timed(sender.send, lambda: asyncio.run(consume(getattr(receiver, method))))


def theirs_to_loop(capacity, library, batched):
    shared = library.Queue(capacity)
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


def between_threads(capacity, producers):
    return Comparison(
        f"Channel between threads, {producers} to 1, capacity {capacity}",
        {
            "bounded, recv": partial(ours_to_thread, capacity, producers, singly, "recv"),
            "bounded, recv_many": partial(ours_to_thread, capacity, producers, in_batches, "recv_many"),
            "queue.Queue": partial(standard_queue, capacity, producers),
        },
        [Target("bounded, recv", ["queue.Queue"], 1), Target("bounded, recv_many", ["queue.Queue"], 2)],
    )


def thread_to_loop(capacity):
    theirs = {
        f"{library.__name__}, {style}": partial(theirs_to_loop, capacity, library, style != "get")
        for library in (janus, culsans)
        for style in ("get", "get then get_nowait")
    }
    return Comparison(
        f"Channel from a thread to an event loop, capacity {capacity}",
        {
            "bounded, arecv": partial(ours_to_loop, capacity, singly_on_loop, "arecv"),
            "bounded, arecv_many": partial(ours_to_loop, capacity, in_batches_on_loop, "arecv_many"),
            **theirs,
        },
        [Target("bounded, arecv", list(theirs), 1), Target("bounded, arecv_many", list(theirs), 2)],
    )


def comparisons():
    yield between_threads(1000, producers=1)
    yield between_threads(1000, producers=4)
    yield thread_to_loop(1000)
    # So small that both ends wait all the time: this measures a wait, where the others measure a send.
    yield between_threads(16, producers=1)
