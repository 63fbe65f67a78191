"""Ways to put a channel's users in a known state without sleeping."""

import asyncio
import functools
import threading
import time
from concurrent.futures import Future

LONG = 20
"""A timeout that only a failing test reaches."""


def on_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def in_thread(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def blocked(handle, function, *args, **kwargs):
    """Start a call in a thread, and give its future once it waits on `handle`'s channel or executor."""

    def waiting():
        stats = handle.stats()
        return stats.blocked_senders + getattr(stats, "blocked_receivers", 0)

    before = waiting()
    future = in_thread(function, *args, **kwargs)
    until(lambda: waiting() > before)
    return future


async def settle(rounds=10):
    for _ in range(rounds):
        await asyncio.sleep(0)


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await settle()
    return task
