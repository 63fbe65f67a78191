"""Running a source into a batcher, from a thread or from asyncio.

Either way the work is done on a thread of its own. So an interrupt or a cancellation never lands inside a
driver, and no driver holds up an event loop.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, Protocol, TypeVar

from forebay.async_batcher import AsyncBatcher
from forebay.batcher import Batcher
from forebay.errors import Closed
from forebay.sources.brokers.consumer_loop import ConsumerLoop
from forebay.sources.brokers.decoding import Decoder, FunctionDecoder, JSONDecoder
from forebay.sources.brokers.prefetch import TICK, Prefetch
from forebay.sources.brokers.source import Source

T = TypeVar("T")

MAX_BYTES = 32 * 2**20


class StopEvent(Protocol):
    """A `threading.Event` or an `asyncio.Event`."""

    def is_set(self) -> bool: ...


def consume(
    source: Source,
    batcher: Batcher[T],
    *,
    stop: StopEvent | None = None,
    decode: Callable[..., T | None] | None = None,
    max_bytes: int = MAX_BYTES,
) -> None:
    """Put the messages of `source` into `batcher`, and acknowledge each once it is written or dead.

    It runs until `stop` is set, the batcher is closed, or Ctrl-C. It then waits for what it holds, for as
    long as `close` would, and returns the rest to the broker. It does not close the batcher.

    Args:
        decode: Makes an item of a message. By default a message is one JSON object. If it raises, the
            message becomes a dead letter. If it has parameters named `key` or `headers`, it is given those
            too. With `key` it also gets Kafka's tombstones, as a value of None, and may return None for them.
        max_bytes: Fetching waits while this many bytes of messages are unsettled, or `capacity` of them.

    Raises:
        Broken: The broker refuses the credentials, or has no such stream. Nothing is lost.
        Unavailable: The broker never answered. Once it has, any outage is waited out.
    """
    if not isinstance(batcher, Batcher):
        raise TypeError("batcher must be a Batcher; for an AsyncBatcher, await aconsume")
    consume_with(_decoder(decode), source, batcher, stop, max_bytes)


def consume_with(
    decoder: Decoder,
    source: Source,
    batcher: Batcher[Any],
    stop: StopEvent | None,
    max_bytes: int = MAX_BYTES,
) -> None:
    """As `consume`, with a decoder of whole fetches."""
    run = _ConsumerThread(source, Prefetch(batcher, _directly, decoder, max_bytes), stop)
    batcher.start()
    try:
        run.start()
        run.outcome.result()
    finally:
        run.interrupted = True
        if run.outcome.running():
            futures.wait([run.outcome])


async def aconsume(
    source: Source,
    batcher: AsyncBatcher[T],
    *,
    stop: StopEvent | None = None,
    decode: Callable[..., T | None] | None = None,
    max_bytes: int = MAX_BYTES,
) -> None:
    """As `consume`. Cancelling it stops it as `stop` does. `decode` runs off the event loop."""
    if not isinstance(batcher, AsyncBatcher):
        raise TypeError("batcher must be an AsyncBatcher; for a Batcher, call consume")
    prefetch = Prefetch(batcher, _on_loop(asyncio.get_running_loop()), _decoder(decode), max_bytes)
    run = _ConsumerThread(source, prefetch, stop)
    await batcher.start()
    run.start()
    outcome = asyncio.wrap_future(run.outcome)
    try:
        await asyncio.shield(outcome)
    finally:
        run.interrupted = True
        await asyncio.wait([outcome])


class _ConsumerThread:
    """Runs a `ConsumerLoop` on a thread of its own, and gives its result as the future `outcome`."""

    def __init__(self, source: Source, prefetch: Prefetch, stop: StopEvent | None) -> None:
        if not isinstance(source, Source):
            raise TypeError("source must be a Source; make one with forebay.sources.from_url(url, group)")
        if stop is not None and not hasattr(stop, "is_set"):
            raise TypeError("stop must be an event, such as threading.Event()")
        self.interrupted = False
        self.outcome: futures.Future[None] = futures.Future()
        self._source, self._prefetch, self._stop = source, prefetch, stop

    def start(self) -> None:
        threading.Thread(target=self._run, name="forebay-source", daemon=True).start()

    def _run(self) -> None:
        self.outcome.set_running_or_notify_cancel()
        try:
            ConsumerLoop(self._source, self._prefetch, self._stopping).run()
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)

    def _stopping(self) -> bool:
        return self.interrupted or (self._stop is not None and self._stop.is_set())


def _decoder(decode: Callable[..., Any] | None) -> Decoder:
    return JSONDecoder() if decode is None else FunctionDecoder(decode)


def _directly(method: Callable[..., object], *arguments: object, timeout: float) -> None:
    method(*arguments, timeout=timeout)


def _on_loop(loop: asyncio.AbstractEventLoop) -> Callable[..., None]:
    def call(method: Callable[..., Any], *arguments: object, timeout: float) -> None:
        if loop.is_closed():
            raise Closed("the event loop is closed")
        outcome = asyncio.run_coroutine_threadsafe(method(*arguments, timeout=timeout), loop)
        while not futures.wait([outcome], TICK).done and not outcome.cancelled():
            if loop.is_closed():
                raise Closed("the event loop is closed")
        if outcome.cancelled():  # as `asyncio.run` does to every task when it ends
            raise Closed("the event loop is closing")
        outcome.result()

    return call
