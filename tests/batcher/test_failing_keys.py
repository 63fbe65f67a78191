"""One key that is failing cannot take the capacity that the others need."""

import threading

import pytest

from forebay import Batcher, Full, PutTimeout, Unavailable
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import PATIENCE, Sink, assert_balanced, until
from tests.batcher.test_failure import Mystery

OPTIONS = {"key": lambda item: item[0], "capacity": 100, "batch_size": 10}


def tenants(is_down, error=Unavailable, **options):
    sink = Sink(lambda batch: error() if is_down(batch.key) and batcher.now < 600 else None)
    batcher = ManualBatcher(sink, **OPTIONS, **options)
    return batcher, sink


def accepts(batcher, item):
    try:
        batcher.put(item)
    except Full:
        return False
    return True


@pytest.mark.parametrize("error", [Unavailable, Mystery])
def test_ten_minutes_of_one_tenants_outage_refuse_no_other_tenants_put(error):
    batcher, sink = tenants("down".__eq__, error, overflow="reject")
    taken = []
    for second in range(600):
        taken += [item for n in range(5) if accepts(batcher, item := ("down", 5 * second + n))]
        batcher.put_many([("a", second), ("b", second)])
        batcher.advance(1)
    assert (len(taken), batcher.stats().rejected) == (50, 2950)
    batcher.advance(60)
    assert [item for item in sink.items if item[0] == "down"] == taken
    assert (len(sink.items), accepts(batcher, ("down", "again"))) == (1250, True)


@pytest.mark.parametrize("overflow", ["reject", "drop_newest", "drop_oldest"])
@pytest.mark.parametrize("options", [{}, {"size": lambda item: len(item[1]), "capacity_bytes": 20_000_000}])
def test_a_failing_key_with_large_items_leaves_half_of_the_bytes_to_the_others(options, overflow):
    sink = Sink(lambda batch: Unavailable() if batch.key == "down" and batcher.now < 600 else None)
    batcher = ManualBatcher(sink, key=OPTIONS["key"], overflow=overflow, snapshot=None, **options)
    large, most = bytes(4_000_000), batcher.options.most_bytes
    for _ in range(rounds := int(most / len(large)) + 5):
        accepts(batcher, ("down", large))
        batcher.put(("up", large))
        batcher.advance(1)
    assert len(sink.items) == rounds
    assert most / 2 - 2 * len(large) < batcher.stats().pending * len(large) <= most / 2
    assert batcher.flush(1000).pending == 0 and accepts(batcher, ("down", large))


def test_failing_keys_share_one_half():
    batcher, _ = tenants(lambda key: key != "up", overflow="reject")
    batcher.put_many([("up", 0), ("x", 0), ("y", 0)])
    batcher.advance(1)
    assert sum(accepts(batcher, (key, n)) for n in range(50) for key in "xy") == 48
    with pytest.raises(Full, match="its key is failing"):
        batcher.put(("x", 99))


@pytest.mark.parametrize(("others_fail", "idle"), [(True, 0), (False, 61)])
def test_with_no_other_key_being_written_the_whole_capacity_is_used(others_fail, idle):
    down = {"x"}
    batcher, _ = tenants(down.__contains__, overflow="reject")
    batcher.put_many([("y", 0), ("x", 0)])
    batcher.advance(1)
    down |= {"y"} if others_fail else set()
    batcher.put(("y", 1))
    batcher.advance(1 + idle)
    for n in range(200):
        accepts(batcher, ("x", n))
    assert batcher.stats().pending == 100


@pytest.mark.parametrize(
    ("overflow", "kept"), [("drop_newest", range(50)), ("drop_oldest", [0, *range(151, 200)])]
)
def test_a_drop_policy_drops_only_the_failing_keys_items(overflow, kept):
    batcher, sink = tenants("down".__eq__, overflow=overflow)
    batcher.put_many([("up", 0), ("down", 0)])
    batcher.advance(1)
    batcher.put_many([("up", n) for n in range(1, 6)] + [("down", n) for n in range(1, 200)])
    assert_balanced(batcher.flush(1000), 100)
    assert sorted(sink.items) == [*(("down", n) for n in kept), *(("up", n) for n in range(6))]


def test_a_producer_that_is_blocked_by_its_key_does_not_block_the_others():
    mended = threading.Event()
    sink = Sink(lambda batch: Unavailable() if batch.key == "down" and not mended.is_set() else None)
    with Batcher(sink, **OPTIONS, max_wait=0) as batcher:
        batcher.write(("up", 0))
        batcher.put(("down", 0))
        until(lambda: batcher.stats().health == "retrying")
        batcher.put_many(("down", n) for n in range(1, 50))
        with pytest.raises(PutTimeout, match="its key is failing"):
            batcher.put(("down", "refused"), timeout=0.01)
        blocked = threading.Thread(target=batcher.put, args=[("down", 50)], kwargs={"timeout": PATIENCE})
        blocked.start()
        until(lambda: batcher.stats().blocked_producers == 1)
        batcher.write(("up", 1), timeout=PATIENCE)
        mended.set()
        blocked.join()
    assert [n for key, n in sink.items if key == "down"] == list(range(51))
    assert batcher.stats().blocked_producers == 0
