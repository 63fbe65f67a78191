import asyncio
import selectors
from types import SimpleNamespace

import pytest


class SimulatedLoop(asyncio.SelectorEventLoop):
    """It moves its clock instead of sleeping."""

    def __init__(self, clock):
        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits for ever"
                clock.now += timeout + 1e-7
                return super().select(0)

        self.time = lambda: clock.now
        super().__init__(Selector())


@pytest.fixture
def simulated(monkeypatch):
    """Runs a coroutine, and the async batched functions made in the test, on a simulated clock."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("forebay.base_batcher.time", SimpleNamespace(monotonic=lambda: clock.now))

    def run(main):
        with asyncio.Runner(loop_factory=lambda: SimulatedLoop(clock)) as runner:
            return runner.run(main)

    return run
