"""A producer gives up the GIL only while it is ahead of a sink that is at work."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from forebay import Batcher
from forebay.engine import turns
from tests.batcher.support import NEVER, PATIENCE, until


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(now=0.0, pauses=[])
    monkeypatch.setattr(
        turns, "time", SimpleNamespace(perf_counter=lambda: fake.now, sleep=fake.pauses.append)
    )
    return fake


def test_only_a_producer_that_has_lately_waited_is_paused(clock):
    def sink(batch):
        calls.append(batch)
        assert may_return.acquire(timeout=PATIENCE)

    def pauses_in_a_put(seconds_later):
        clock.now += seconds_later
        clock.pauses.clear()
        batcher.put("more")
        batcher.stats()  # closes any window, so that the next put takes the lock
        return len(clock.pauses)

    def release_once_blocked():
        until(lambda: batcher.stats().blocked_producers)
        may_return.release()

    calls, may_return = [], threading.Semaphore(0)
    with Batcher(sink, batch_size=8, capacity=16, max_wait=NEVER) as batcher:
        batcher.put_many(range(15))
        until(lambda: calls)
        assert pauses_in_a_put(0.001) == 0
        releaser = threading.Thread(target=release_once_blocked)
        releaser.start()
        batcher.put("waits")
        releaser.join()
        until(lambda: len(calls) == 2)
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(pauses_in_a_put, 0.001).result() == 0
        pauses = [pauses_in_a_put(later) for later in (0, 0, 0.001, turns.OFFER_FOR)]
        may_return.release(9)
    assert pauses == [1, 0, 1, 0]
