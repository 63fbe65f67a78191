"""Sinks and drivers that the batcher's tests share."""

import asyncio
import inspect
import selectors
import threading
import time
from random import Random

from forebay import AsyncBatcher, Batcher
from forebay.engine.engine import Engine
from forebay.model.traits import SinkTraits
from forebay.process.host import ProcessHost

PATIENCE = 20
NEVER = 3600
"""A `max_wait` that no test reaches."""


def until(condition):
    """Wait for what another thread is about to bring about."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def assert_balanced(stats, capacity=10_000):
    assert stats.accepted + stats.recovered == stats.written + stats.dead + stats.dropped + stats.pending
    assert stats.pending == stats.queued + stats.in_flight + stats.on_disk
    assert min(stats.queued, stats.in_flight, stats.on_disk) >= 0
    assert stats.queued + stats.in_flight <= stats.high_watermark <= capacity


class Sink:
    """Records what it writes. It stalls while `gate` is clear, and raises what `fault(batch)` gives."""

    def __init__(self, fault=lambda batch: None, stalled=False):
        self.fault = fault
        self.gate = threading.Event()
        self.calls, self.batches, self.events = [], [], []
        if not stalled:
            self.gate.set()

    @property
    def items(self):
        return [item for batch in self.batches for item in batch]

    def __call__(self, batch):
        self.calls.append(batch)
        assert self.gate.wait(PATIENCE)
        return self.write(batch)

    def write(self, batch):
        if isinstance(answer := self.fault(batch), BaseException):
            raise answer.with_traceback(None)  # or one that is raised again and again grows
        self.batches.append(batch)
        self.events.append("write")
        return answer

    def close(self):
        self.events.append("close")


def poison(*bad, error=ValueError):
    return lambda batch: error("poison") if any(item in bad for item in batch) else None


class AsyncSink:
    """The same sink, async."""

    def __init__(self, sink):
        self.sink = sink

    async def __call__(self, batch):
        self.sink.calls.append(batch)
        while not self.sink.gate.is_set():
            await asyncio.sleep(0.001)
        return self.sink.write(batch)

    async def close(self):
        self.sink.close()


class OnLoop:
    """An `AsyncBatcher` driven from the test's thread, so that one test serves both faces."""

    def __init__(self, loop, sink, **options):
        self.loop = loop
        self.batcher = AsyncBatcher(sink, **options)
        self.start()

    def __getattr__(self, name):
        found = getattr(self.batcher, name)
        if not inspect.iscoroutinefunction(found):
            return found
        return lambda *args, **kw: asyncio.run_coroutine_threadsafe(found(*args, **kw), self.loop).result()


def build(face, loop, sink, **options):
    sink = AsyncSink(sink) if face.endswith("async sink") else sink
    return Batcher(sink, **options) if face.startswith("threads") else OnLoop(loop, sink, **options)


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer instead of sleeping."""

    def __init__(self):
        loop = self
        self.now = 0.0

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                events = super().select(0 if timeout is not None else PATIENCE)
                assert events or timeout is not None, "every task waits for ever"
                while (
                    not events
                    and timeout
                    and any(each.name == "forebay-save" for each in threading.enumerate())
                ):
                    events = super().select(0.001)  # its work takes no time on this clock
                if not events and timeout:
                    events = super().select(0)
                if not events and timeout:
                    loop.now += timeout + 1e-9
                return events

        super().__init__(Selector())

    def time(self):
        return self.now


class VirtualBatcher(AsyncBatcher):
    """An `AsyncBatcher` on its loop's clock. Make it inside the loop."""

    def _make_engine(self, parent):
        loop = asyncio.get_running_loop()
        engine = Engine(SinkTraits.of(self.sink), self.options, ProcessHost(), loop.time, Random(0), [])
        engine.pool.expect_loop(loop)
        return engine


def virtually(test):
    """Run an async test on a `VirtualLoop`."""

    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*args, **kwargs))

    run.__signature__ = inspect.signature(test)
    return run
