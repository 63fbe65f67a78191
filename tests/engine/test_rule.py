"""What docs/failure.md promises of each kind of fault, on the simulator. Calls take 5 ms unless stated.

The quick tests take a seeded sample of the setups, and the slow tests take more. This runs them all at full
size, and prints the manual's figures:

    FOREBAY_FULL_SIZE=1 pytest -s -m slow tests/engine/test_rule.py
"""

import math
import os
from bisect import bisect_right
from itertools import accumulate, pairwise, product
from random import Random
from typing import NamedTuple

import pytest

from forebay import BadItem, Broken, Retry, Unavailable
from forebay.errors import Refusal
from forebay.recognition.http_status import failure_for
from tests.engine.simulation import Mystery, Simulation, bad

FULL_SIZE = bool(os.environ.get("FOREBAY_FULL_SIZE"))
HTTP_409, HTTP_500, HTTP_503, HTTP_504 = map(failure_for, [409, 500, 503, 504])
REFUSAL = Refusal(code="23502")
LONG_WAIT = 900


class Setup(NamedTuple):
    order: str | None
    values: int
    workers: int
    stored: bool

    def value_of(self, item):
        return item % self.values

    def simulate(self, fault, **options):
        options |= {self.order: self.value_of} if self.order else {}
        return Simulation(fault, concurrency=self.workers, stored=self.stored, **options)

    def check(self, run, count):
        """Each item is settled once, and any order that was asked for holds."""
        assert sorted(run.written + run.dead) == list(range(count)), self
        assert not self.order or run.is_in_order(self.value_of), self


ORDERS = [("key", 3), ("partition_by", 1), ("partition_by", 20), ("partition_by", 1000)]
UNORDERED = [Setup(None, 1, *rest) for rest in product([1, 4], [False, True])]
ORDERED = [Setup(*order, *rest) for order in ORDERS for rest in product([1, 4], [False, True])]


class Sample:
    """Picks the cases of one test: `quick` of them, `slow` of them, or all."""

    def __init__(self, request):
        self._is_slow, self.ordered = request.param
        self._random = Random(request.node.originalname)
        self.setups = ORDERED if self.ordered else UNORDERED

    def of(self, *choices, quick, slow):
        """Combinations of a seed, a setup and one of each of `choices`."""
        cases = [(seed, *case) for seed, case in enumerate(product(self.setups, *choices))]
        if self._is_slow and FULL_SIZE:
            return cases
        return self._random.sample(cases, min(slow if self._is_slow else quick, len(cases)))

    def report(self, text):
        print(f"\n{'ordered' if self.ordered else 'unordered'}: {text}")


@pytest.fixture(
    params=[
        pytest.param((False, False), id="unordered"),
        pytest.param((False, True), id="ordered"),
        pytest.param((True, False), id="unordered, more", marks=pytest.mark.slow),
        pytest.param((True, True), id="ordered, more", marks=pytest.mark.slow),
    ]
)
def sample(request):
    return Sample(request)


RATES, CALLS = [5, 1000], [0.002, 0.1, 1]


def outage(setup, error, seed, lengths, per_second=1000, **options):
    """Traffic runs into one outage, whose length is between `lengths`. At most 1,000 items meet it."""
    random = Random(seed)
    begins = random.uniform(0, 0.5)
    ends = begins + math.exp(random.uniform(*map(math.log, lengths)))
    run = setup.simulate(lambda items, now: error if begins <= now < ends else None, seed=seed, **options)
    run.put(count := min(int((ends + 2) * per_second), 1000), per_second)
    setup.check(run.run(), count)
    return run


def flapping(error, seed, up, down, lasts=3600):
    """A fault that comes and goes, with spells of `up` and `down` seconds on average."""
    random = Random(seed)
    spells = (random.expovariate(1 / mean) for _ in range(int(lasts / (up + down))) for mean in (up, down))
    changes = list(accumulate(spells))
    return lambda items, now: error if bisect_right(changes, now) % 2 else None


def at_random(error, seed, share):
    random = Random(seed)
    return lambda items, now: error if random.random() < share else None


def longest_wait(run):
    """The longest stretch in which no item was written, from the start until the last was."""
    times = sorted(run.written_at.values())
    return max(later - earlier for earlier, later in pairwise([0, *times]))


def test_a_clear_outage_costs_no_item_and_no_order(sample):
    errors = [ConnectionRefusedError, ConnectionResetError, HTTP_503, Unavailable, Broken]
    for seed, setup, error, per_second in sample.of(errors, RATES, quick=4, slow=20):
        run = outage(setup, error, seed, (0.2, 860), per_second)
        assert (run.dead, run.stats.out_of_order, run.stats.splits) == ([], 0, 0), (seed, setup)
        assert setup.workers > 1 or run.is_in_order(setup.value_of)


def test_clear_errors_at_random_cost_no_item_and_no_order(sample):
    for seed, setup, per_second, seconds in sample.of(RATES, CALLS, quick=2, slow=8):
        run = setup.simulate(at_random(Unavailable, seed, 0.3), seconds=seconds, seed=seed)
        run.put(1000, per_second)
        setup.check(run.run(), 1000)
        assert (run.dead, run.stats.out_of_order) == ([], 0), (seed, setup)
        assert setup.workers > 1 or run.is_in_order(setup.value_of)


def test_steady_server_errors_cost_no_item_and_seldom_order(sample):
    errors = [(HTTP_500, 0.005), (HTTP_409, 0.1), (HTTP_504, 1), (TimeoutError, 10)]
    early = []
    for seed, setup, (error, seconds), rate, _ in sample.of(errors, RATES, range(10), quick=15, slow=45):
        options = {"seconds": lambda error, seconds=seconds: seconds if error else 0.005}
        run = outage(setup, error, seed, (10, 800), rate, drops_repeats=seed % 2 == 0, **options)
        assert run.dead == [], (seed, setup)
        early.append(run.stats.out_of_order > 0)
    sample.report(f"{len(early)} outages of server errors, {sum(early)} with an early item")
    assert sum(early) <= len(early) / 15


def test_flapping_server_errors_cost_no_item(sample):
    spells = [(0.2, 5), (1, 15), (20, 20), None]
    for seed, setup, error, spell, seconds in sample.of(
        [HTTP_500, HTTP_504], spells, [0.005, 0.1], quick=3, slow=12
    ):
        fault = flapping(error, seed, *spell) if spell else at_random(error, seed, 0.5)
        run = setup.simulate(fault, seconds=seconds, seed=seed, drops_repeats=seed % 3 == 0)
        run.put(1000, 5)
        setup.check(run.run(), 1000)
        assert run.dead == [], (seed, setup, spell)


def test_unrecognised_outages_seldom_cost_an_item_or_its_order(sample):
    costly = []
    repeats = range(13 if sample.ordered else 50)
    for seed, setup, rate, seconds, _ in sample.of(RATES, CALLS, repeats, quick=50, slow=200):
        run = outage(setup, Mystery, seed, (0.2, min(60, 5000 * seconds)), rate, seconds=seconds)
        assert setup.order or (run.dead, run.stats.out_of_order <= 1) == ([], True), (seed, setup)
        if not setup.order and setup.workers == 1:
            assert run.is_in_order() == (run.stats.out_of_order == 0)
        costly.append(bool(run.dead or run.stats.out_of_order))
    sample.report(f"{len(costly)} unrecognised outages, {sum(costly)} with an early item or a dead letter")
    assert sum(costly) <= len(costly) / (50 if sample.ordered else 15)


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
def test_calls_that_fail_at_random_cost_no_item(sample, share):
    dead = total = 0
    for seed, setup, per_second, seconds in sample.of(RATES, CALLS, quick=2, slow=8):
        count = (200 if per_second == 5 else 2000) * (5 if FULL_SIZE else 1)
        run = setup.simulate(at_random(Mystery, seed, share), seconds=seconds, seed=seed)
        run.put(count, per_second)
        setup.check(run.run(), count)
        dead, total = dead + len(run.dead), total + count
    sample.report(f"{share:.0%} of calls fail: {dead} dead of {total}")
    assert dead <= (total / 10_000 if sample.ordered and share == 0.5 else 0)


def test_unrecognised_flapping_costs_few_items(sample):
    dead = total = 0
    for seed, setup, per_second, _ in sample.of([5, 100], range(5), quick=2, slow=8):
        run = setup.simulate(flapping(Mystery, seed, 0.2, 5), seconds=0.1, seed=seed)
        run.put(1000, per_second)
        setup.check(run.run(), 1000)
        dead, total = dead + len(run.dead), total + 1000
    sample.report(f"unrecognised flapping: {dead} dead of {total}")
    assert dead <= total * (30 if sample.ordered else 1) / 1000


@pytest.mark.parametrize(("error", "most_dead"), [(HTTP_500, 0), (Mystery, 30)])
@pytest.mark.parametrize("workers", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_flapping_costs_no_more_when_many_keys_share_the_sinks_good_spells(workers, error, most_dead):
    setup = Setup("key", 20, workers, stored=False)
    run = setup.simulate(flapping(error, 1, 0.2, 5), seconds=0.1)
    run.put(1000, 100)
    setup.check(run.run(), 1000)
    assert len(run.dead) <= most_dead


PLACES = [0, 1, 250, 499, 1700]


def test_an_item_that_always_raises_holds_the_rest_for_3_seconds_at_most(sample):
    longest = 0
    for seed, setup, error, place, rate in sample.of(
        [Mystery, ValueError], PLACES, [100, math.inf], quick=4, slow=20
    ):
        run = setup.simulate(bad([place], error), seed=seed)
        run.put(2000, rate)
        longest = max(longest, *(at - item / rate for item, at in run.run(60).written_at.items()))
        run.put(20)  # other workers may have written all that came after the bad item
        setup.check(run.run(3), 2020)
        assert (run.dead, run.stats.out_of_order, longest <= 3) == ([place], 0, True), (seed, setup)
    sample.report(f"one item raises: good items wait {longest:.1f} s")


def test_an_item_that_always_raises_costs_few_more_calls_than_a_bad_item(sample):
    for seed, setup, place, seconds in sample.of(PLACES[:4], CALLS, quick=3, slow=16):
        calls = []
        for error in (BadItem, Mystery):
            run = setup.simulate(bad([place], error), seconds=seconds, seed=seed, max_wait=600)
            run.put(3000)
            run.flush()
            assert run.run().dead == [place], (seed, setup)
            calls.append(len(run.calls))
        # With order, the item is also retried with backoff while the first probe waits for its share of time.
        assert calls[1] - calls[0] <= (25 if setup.order else 13), (seed, setup)


def test_an_item_that_always_draws_a_500_costs_only_itself(sample):
    longest = 0
    for seed, setup, error, place in sample.of([HTTP_500, HTTP_409], PLACES, quick=3, slow=16):
        run = setup.simulate(bad([place], error), seed=seed)
        run.put(2000)
        longest = max(longest, *run.run(1000).written_at.values())
        run.put(20)
        setup.check(run.run(3), 2020)
        assert run.dead == [place], (seed, setup)
        if setup.order:
            later = [item for item in range(place + 1, 2000) if setup.value_of(item - place) == 0]
            assert min([run.dead_at[place], *map(run.written_at.get, later)]) >= LONG_WAIT
        assert longest <= (LONG_WAIT + 30 if setup.order else 30), (seed, setup)
    sample.report(f"one item draws a 500: good items wait {longest:.1f} s")


@pytest.mark.parametrize("what", ["one item", "any batch over 100"])
def test_a_batch_that_always_times_out_does_not_stop_later_items(sample, what):
    errors = [(HTTP_504, 0.005), (HTTP_504, 10), (TimeoutError, 1), (TimeoutError, 30)]
    worst = {}
    for seed, setup, (error, timeout), splits, place in sample.of(
        errors, [False, True], [0, 700], quick=4, slow=16
    ):

        def too_large(items, now, error=error):
            return error if len(items) > 100 else None

        run = setup.simulate(
            bad([place], error) if what == "one item" else too_large,
            seconds=lambda error, timeout=timeout: timeout if error else 0.005,
            seed=seed,
            drops_repeats=splits,
        )
        run.put(9000)
        run.run(until=lambda run=run: run.written_at.keys() >= {8997, 8998, 8999}, seconds=20_000)
        assert len(run.written) > 1000 and (not setup.order or run.is_in_order(setup.value_of)), (seed, setup)
        if splits:
            assert run.run(2000).dead == ([place] if what == "one item" else []), (seed, setup)
        assert all(letter.maybe_written for letter in run.letters)
        assert len(run.dead) <= 4 * (500 + 250 + 125), (seed, setup)
        wait = longest_wait(run)
        # When the wait ends, the workers may be busy with the timeouts of other lanes.
        busy = 3 + 2 * timeout if run.core.options.keyed and what != "one item" else 0
        assert wait <= (LONG_WAIT + 1 + busy if setup.order else 60 + 12 * timeout), (seed, setup)
        worst[timeout] = max(worst.get(timeout, 0), round(wait))
    sample.report(f"{what} times out: the longest stretch for each timeout is {worst}")


def test_a_batch_whose_reply_was_lost_is_never_doubled(sample):
    """The server commits some calls that then fail, and drops a repeat only if it has the same id."""
    for seed, setup, lost, then, _ in sample.of(
        [TimeoutError, HTTP_504, ConnectionResetError], [None, HTTP_409, HTTP_500, Mystery], range(3),
        quick=4, slow=24,
    ):  # fmt: skip
        random, committed = Random(seed), {}
        ends = random.choice([3, 40, 400])

        def server(items, now, lost=lost, then=then, random=random, committed=committed, ends=ends):
            if now < ends and then is not None and random.random() < 0.5:
                return then
            committed.setdefault((items[0], items[-1], len(items)), list(items))
            return lost if now < ends else None

        run = setup.simulate(server, seed=seed, batch_size=50)
        run.put(1000, 100)
        setup.check(run.run(), 1000)
        rows = [item for items in committed.values() for item in items]
        assert len(rows) == len(set(rows)), (seed, setup)


def test_good_rows_wait_10_seconds_at_most_behind_120_refusals(sample):
    longest = 0
    for seed, setup, pause, batch_size in sample.of([0, 0.5, 100], [1, 500], quick=4, slow=16):
        run = setup.simulate(bad(range(120), REFUSAL), seed=seed, batch_size=batch_size)
        run.put(120)
        began = run.run(pause).now
        run.put(200)
        setup.check(run.run(60), 320)
        longest = max(longest, max(run.written_at.values()) - began)
        assert (sorted(run.dead), longest <= 10) == (list(range(120)), True), (seed, setup, longest)
    sample.report(f"120 refusals: good rows wait {longest:.1f} s")


def test_a_destination_that_refuses_everything_for_5_minutes_costs_99_items_at_most(sample):
    most = 0
    for seed, setup, per_second, seconds in sample.of(RATES, [0.005, *CALLS], quick=3, slow=12):
        run = setup.simulate(lambda items, now: REFUSAL if now < 300 else None, seconds=seconds, seed=seed)
        run.put(1500, per_second)
        run.run(until=lambda run=run: run.core.scheduler.history.refusing)
        answered = sum(size == 1 and at + seconds <= run.now for at, size in run.calls)
        assert 100 <= answered < 100 + setup.workers, (seed, setup)
        assert run.run(299 - run.now).health() == "broken"
        setup.check(run.run(), 1500)
        most = max(most, len(run.dead))
        assert most <= 99 and "overtaken" not in {letter.cause for letter in run.letters}, (seed, setup)
    sample.report(f"everything refused for 5 minutes: {most} dead")


@pytest.mark.parametrize(
    ("items", "count", "limits"),
    [(range(1, 601), 2601, (90, 200)), (range(50, 10_000, 100), 10_000, (45, 45))],
    ids=["600 in a row", "1 in 100"],
)
def test_many_bad_items_cost_only_themselves(sample, items, count, limits):
    longest = 0
    for seed, setup, error in sample.of([Mystery, ValueError], quick=1, slow=3):
        run = setup.simulate(bad(items, error), seed=seed)
        run.put(count)
        setup.check(run.run(limits[sample.ordered]), count)
        assert sorted(run.dead) == list(items), (seed, setup)
        longest = max(longest, run.now)
    sample.report(f"{len(items)} bad of {count}: {longest:.0f} s")


def test_suspects_that_fill_the_capacity_give_way_within_15_minutes(sample):
    for seed, setup, error in sample.of([Mystery, HTTP_500, TimeoutError], quick=3, slow=12):
        options = {
            "capacity": 10,
            "batch_size": 10,
            "retry": Retry(give_up_after=None),
            "drops_repeats": True,
        }
        run = setup.simulate(bad(range(10), error), seed=seed, **options)
        run.put(200)
        assert run.run(LONG_WAIT - 1).dead == []
        assert run.run(61).written, (seed, setup, error)
        setup.check(run.run(20 * LONG_WAIT), 200)
        assert sorted(run.dead) == list(range(10)), (seed, setup)


def test_a_caller_who_waits_for_a_bad_last_item_has_an_answer_within_a_second_or_two(sample):
    for seed, setup, (error, count) in sample.of(
        [(ValueError, 1), (ValueError, 100), (Mystery, 100)], quick=3, slow=12
    ):
        run = setup.simulate(bad([count - 1], error), seed=seed)
        run.put(count)
        run.flush()
        setup.check(run.run(2), count)
        assert run.dead == [count - 1]
