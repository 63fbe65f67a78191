"""The default bound in bytes."""

import dataclasses
import subprocess
import sys
from collections import namedtuple
from functools import reduce
from itertools import count
from random import Random
from subprocess import PIPE

import pytest

from forebay import Batcher, Full, Parcel, Unavailable
from forebay.engine import memory
from forebay.engine.memory import memory_of
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import Sink
from tests.peak_memory import peak_mib

MB = 2**20
BLOB = bytes(10 * MB)


@dataclasses.dataclass
class Plain:
    body: object


@dataclasses.dataclass(slots=True)
class Slotted:
    body: object


def fill(batcher, items):
    with pytest.raises(Full, match="pass capacity="):
        for item in items:
            batcher.put_nowait(item)
    return batcher.stats().accepted


@pytest.mark.parametrize(
    "make",
    [
        lambda: BLOB,
        lambda: "x" * (10 * MB),
        lambda: "é" * (10 * MB),
        lambda: bytearray(BLOB),
        lambda: memoryview(BLOB),
        lambda: {"id": 1, "deep": {"deeper": [{"body": BLOB}]}},
        lambda: [BLOB[: MB // 100]] * 1000,
        lambda: list(range(220_000)),
        lambda: Plain({"inner": Slotted(BLOB)}),
        lambda: namedtuple("Row", "body")(BLOB),
        lambda: {"parts": [{"n": n} for n in range(99)] + [{"body": BLOB}]},
        lambda: reduce(lambda inner, _: {"a": [1], "b": {"c": 1}, "parts": inner}, range(12), BLOB),
    ],
)
def test_the_estimate_finds_the_bulk_of_an_item(make):
    assert 9 * MB < memory_of(make()) < 12 * MB


def test_the_estimate_ends_on_cycles_and_survives_a_broken_item():
    class Broken:
        def __sizeof__(self):
            raise RuntimeError

    tree = {}
    tree["children"] = [{"parent": tree} for _ in range(100)]
    assert 10_000 < memory_of(tree) < 30_000 and memory_of(Broken()) > 0


def test_the_estimate_does_not_evaluate_a_lazy_proxy():
    class Lazy:
        __class__ = property(lambda self: evaluated.append(self))

    evaluated = []
    assert memory_of({"user": Plain(Lazy())}) > 0 and not evaluated


@pytest.mark.parametrize("place", [0, 1, 599])
def test_no_place_in_a_long_item_is_always_missed(place, monkeypatch):
    monkeypatch.setattr(memory, "_random", Random(0))
    item = {n: BLOB if n == place else n for n in range(600)}
    assert 7 * MB < sum(memory_of(item) for _ in range(200)) / 200 < 13 * MB


def test_large_items_push_back_at_256_mib_and_room_comes_back():
    batcher = ManualBatcher(Sink())
    assert fill(batcher, [{"body": BLOB}] * 100) == 25
    batcher.flush()
    assert fill(batcher, [BLOB] * 100) == 50


def test_size_is_not_taken_for_bytes_and_a_given_capacity_lifts_the_bound():
    assert fill(ManualBatcher(Sink(), size=lambda item: 1, key=len), [BLOB] * 100) == 25
    with ManualBatcher(Sink(), capacity=10_000) as batcher:
        for _ in range(100):
            batcher.put_nowait(BLOB)


def test_a_lone_item_is_never_refused():
    with ManualBatcher(sink := Sink()) as batcher:
        batcher.put_many([[BLOB] * 40] * 3)
    assert list(map(len, sink.batches)) == [1, 1, 1]


def test_a_parcel_is_taken_only_as_far_as_it_fits():
    parcel = Parcel([BLOB] * 100, range(100))
    with pytest.raises(Full):
        ManualBatcher(Sink(lambda batch: Unavailable())).put_parcel(parcel)
    assert parcel.accepted == 25


def test_drop_oldest_keeps_the_newest_that_fit():
    with ManualBatcher(sink := Sink(), overflow="drop_oldest") as batcher:
        batcher.put_many((number, BLOB) for number in range(100))
    assert [number for number, _ in sink.items] == list(range(75, 100))


@pytest.mark.parametrize("options", [{"batch_size": 5000}, {"key": lambda item: item % 4}])
def test_drop_oldest_does_not_have_every_put_measure_the_oldest_batches_again(options, monkeypatch):
    def measure(item):
        batcher._time.sleep(0.000_02)
        measured.append(item)
        return 100

    monkeypatch.setattr(memory, "_peak_memory", lambda: 0)
    batcher, measured = ManualBatcher(Sink(), overflow="drop_oldest", **options), []
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    monkeypatch.setattr(memory, "memory_of", measure)
    batcher.put_many(range(10_000))
    batcher._time.sleep(1)
    batcher.put_many(range(10_000, 11_000))
    assert 9999 in measured and len(measured) < 20_000


def test_dropping_small_items_makes_little_room_for_large_ones(monkeypatch):
    with ManualBatcher(sink := Sink(), overflow="drop_oldest", batch_size=5000) as batcher:
        monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
        batcher.put_many(range(2000))
        for _ in range(60):
            batcher._time.sleep(0.2)
            batcher.put(BLOB)
    assert 20 <= sink.items.count(BLOB) <= 40


def test_spilled_items_come_back_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.model.options.DEFAULT_CAPACITY_BYTES", MB)
    with Batcher(sink := Sink(stalled=True), dir=tmp_path, overflow="spill") as batcher:
        batcher.put_many([BLOB[:100_000]] * 100)
        sink.gate.set()
    assert (len(sink.items), batcher.stats().high_watermark) == (100, 10)


@pytest.mark.parametrize("options", [{}, {"key": bool}])
@pytest.mark.parametrize(("small", "every"), [(1000, 1), (1013, 1), (0, 37)])
def test_large_items_among_small_ones_are_noticed(small, every, options, monkeypatch):
    """Making a large item takes time, which is what gives it away."""

    def items():
        yield from range(1, small)
        for number in range(1, 9000):
            if number % every == 0:
                batcher._time.sleep(0.005)
                large.append(number)
            yield BLOB if number % every == 0 else number

    batcher, large = ManualBatcher(Sink(), **options), []
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    fill(batcher, items())
    assert 20 <= len(large) <= 50


@pytest.mark.parametrize("options", [{}, {"key": bool}])
def test_small_items_do_not_count_as_the_large_one_before_them(options, monkeypatch):
    batcher, large, held = ManualBatcher(Sink(), **options), bytes(200_000), 0
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    for _ in range(9000):
        window = batcher._state.window
        batcher.put_nowait(item := b"small" if window and window.tickets else large)  # that opens the next
        batcher._time.sleep(0.000_009)
        held += len(item)
    assert batcher.stats().accepted == 9000 and held < 100 * MB


@pytest.mark.parametrize("options", [{}, {"key": bool}])
@pytest.mark.parametrize(
    "put", [ManualBatcher.put_many, lambda to, page: to.put_parcel(Parcel(page, range(300)))]
)
def test_large_items_deep_in_pages_that_were_made_beforehand_are_noticed(put, options, monkeypatch):
    batcher = ManualBatcher(Sink(lambda batch: Unavailable()), put_timeout=0, **options)
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    with pytest.raises(Full):
        for _ in range(30):
            put(batcher, [BLOB if number % 60 == 59 else number for number in range(300)])
            batcher._time.sleep(0.03)
    assert 20 <= batcher.stats().accepted / 60 <= 25 + 4 * 5  # the last four pages have not waited long


def test_growth_of_the_process_gives_them_away_before_any_time_has_passed(monkeypatch):
    def pages():
        for _ in range(30):
            peak[0] += 50 * MB
            batcher._time.sleep(0.001)
            yield from (BLOB if number % 60 == 59 else number for number in range(300))

    peak = [0]
    monkeypatch.setattr(memory, "_peak_memory", lambda: peak[0])
    batcher = ManualBatcher(Sink())
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    assert 20 <= fill(batcher, pages()) / 60 <= 35


@pytest.mark.parametrize("small", [17, 20, 70])
def test_few_large_items_pass_unmeasured_once_much_is_held(small, monkeypatch):
    def items():
        yield from [BLOB] * 24 + [1] * small
        for _ in range(100):
            batcher._time.sleep(0.005)
            yield BLOB

    batcher = ManualBatcher(Sink())
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    assert fill(batcher, items()) - small <= 25 + 16


def test_with_dir_items_count_at_their_size_in_memory_and_not_as_encoded(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.model.options.DEFAULT_CAPACITY_BYTES", MB)
    monkeypatch.setattr(memory, "_peak_memory", count(step=100 * MB).__next__)
    monkeypatch.setattr(memory, "perf_counter", count(step=0.001).__next__)
    with Batcher(sink := Sink(stalled=True), dir=tmp_path, overflow="spill") as batcher:
        batcher.put_many([[0.5] * 2000] * 200)  # 96 KB each, and 18 KB when pickled
        sink.gate.set()
    assert (len(sink.items), batcher.stats().high_watermark) == (200, 11)


def test_with_thousands_of_keys_reviews_are_far_apart(monkeypatch):
    monkeypatch.setattr(memory, "_peak_memory", lambda: 0)
    batcher, reviews = ManualBatcher(Sink(), key=int), []
    monkeypatch.setattr(memory, "perf_counter", lambda: batcher.now)
    monkeypatch.setattr(memory.MemoryMeter, "_measure", lambda _, batches: reviews.append(batches) or True)
    batcher.put_many(range(5000))
    for number in range(500):
        batcher._time.sleep(0.01)
        batcher.put(number)
    assert 3 <= len(reviews) <= 6


def test_with_items_of_10_mb_and_the_sink_down_the_process_stays_under_600_mb():
    code = """
import os, sys
from forebay import Batcher, PutTimeout, Unavailable

def down(batch):
    raise Unavailable

batcher = Batcher(down, put_timeout=0.2)
batcher.put_many(range(1000))
try:
    for number in range(10_000):
        batcher.put({"number": number, "body": b"x" * 10**7})
except PutTimeout:
    print("pushed back", flush=True)
    sys.stdin.read()
os._exit(0)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=PIPE, stdout=PIPE, text=True) as process:
        assert process.stdout.readline() == "pushed back\n"
        assert 250e6 < peak_mib(process.pid) * MB < 600e6
