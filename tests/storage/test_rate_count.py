"""The count of a shared rate: its rule, and the file and the Redis key that hold it."""

import fcntl
import json
import os
from random import Random

import pytest

from forebay import Broken, Rate, Unavailable
from forebay.model.limits import RateReply, RateRequest
from forebay.storage.rate import in_file, in_redis, shared_count
from forebay.storage.rate.count import empty_count, take
from tests.servers.redis import RedisServer

ONE = RateRequest(1, 1, (), 0)


def items(least, most=None):
    return RateRequest(least, most or least, (), 0)


def random_requests(rate, seed):
    """Five batchers ask for whole batches and for parts. Some never come back."""
    random, now = Random(seed), 1_800_000_000_000
    for _ in range(400):
        now += random.choice([0, 1, 7, 40, 150])
        sizes = [random.randint(0, 40) / 4 for _ in range(random.randint(1, 12))]
        totals = [sum(sizes[: end + 1]) for end in range(len(sizes))] if rate.size else []
        request = RateRequest(
            random.choice([1, len(sizes)]), len(sizes), totals, random.choice([0, 0.05, 0.3])
        )
        yield random.choice("abcde"), request, now


RATES = [{"calls": 5}, {"items": 30}, {"size": 150, "per": 0.5}, {"calls": 8, "items": 40, "size": 170}]


@pytest.mark.parametrize("limits", RATES)
def test_no_period_holds_more_than_the_rate(limits):
    rate, count, granted = Rate(**limits), empty_count(), []
    for name, request, now in random_requests(rate, 1):
        if taken := take(count, rate, name, request, now).items:
            assert request.least <= taken <= request.most
            granted.append((now, (1, taken, request.size_of(taken))))
    assert 30 < len(granted) < 400
    for start, _ in granted:
        loads = [load for now, load in granted if start <= now <= start + 1000 * rate.per]
        assert all(sum(amounts) <= limit for *amounts, limit in zip(*loads, rate.limits, strict=True))


def test_redis_follows_the_same_rule(monkeypatch):
    script = in_redis.SCRIPT.replace("redis.call('TIME')", "cjson.decode(redis.call('GET', 'clock'))")
    monkeypatch.setattr(in_redis, "SCRIPT", script.replace(", 'PX', expiry", ""))
    with RedisServer() as server, server.connect() as client:
        for seed, limits in enumerate(RATES):
            rate, count = Rate(**limits, shared=f"{server.url}/{seed}"), empty_count()
            batchers = {name: shared_count(rate) for name in "abcde"}
            for number, (name, request, now) in enumerate(random_requests(rate, seed)):
                now -= 5000 * (number > 200)  # the clock is set back
                client.set("clock", json.dumps([now // 1000, now % 1000 * 1000]))
                assert batchers[name].take(request) == take(count, rate, name, request, now)
            for batcher in batchers.values():
                batcher.close()


def test_a_large_call_is_not_passed_by_small_ones():
    rate, count = Rate(items=100), empty_count()
    take(count, rate, "small", items(60), 0)
    assert take(count, rate, "large", items(100), 500) == RateReply(0, 0.51)
    assert take(count, rate, "small", items(1, 60), 600).items == 0
    assert take(count, rate, "small", items(1, 60), 1010).items == 0
    assert take(count, rate, "large", items(100), 1020).items == 100


def test_a_batcher_that_dies_while_it_waits_loses_its_place_in_a_second():
    rate, count = Rate(calls=1, per=10), empty_count()
    take(count, rate, "dead", ONE, 0)
    wait = take(count, rate, "dead", ONE, 0).wait
    assert take(count, rate, "live", ONE, int(1000 * wait) + 1000).items == 1


def test_a_clock_that_is_set_back_blocks_nobody():
    rate, count = Rate(calls=1), empty_count()
    take(count, rate, "a", ONE, 3_600_000)
    assert take(count, rate, "a", ONE, 0) == RateReply(0, 1.01)
    assert take(count, rate, "a", ONE, 1010).items == 1


def test_the_count_stays_small_at_a_high_rate():
    rate, count = Rate(calls=10**6, size=10**12), empty_count()
    for now in range(1500):
        assert take(count, rate, "a", RateRequest(1, 1, [10**6], 0.05), now).items
    assert len(count["sent"]) <= 106


@pytest.mark.parametrize("left", [b"", b"\0" * 100, in_file.HEADER + b'{"at":17,"se'])
def test_a_file_that_a_crash_left_starts_afresh(tmp_path, left):
    (path := tmp_path / "rate").write_bytes(left)
    count = shared_count(Rate(calls=1, per=1000, shared=path))
    assert [count.take(ONE).items for _ in range(2)] == [1, 0]


def test_a_file_that_holds_something_else_is_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("{}")
    os.mkfifo(tmp_path / "fifo")
    for place in path, tmp_path / "fifo":
        with pytest.raises(Broken, match="other than a shared rate"):
            shared_count(Rate(calls=1, shared=place)).take(ONE)
    assert path.read_text() == "{}"


def test_a_file_that_stays_locked_is_an_outage(tmp_path, monkeypatch):
    monkeypatch.setattr(in_file, "TIMEOUT", 0.01)
    with open(tmp_path / "rate", "w") as holder, pytest.raises(Unavailable, match="locked"):
        fcntl.flock(holder, fcntl.LOCK_EX)
        shared_count(Rate(calls=1, shared=holder.name)).take(ONE)
