"""Seeded runs that mix every kind of failure with every option, and check what must always hold."""

import math
from bisect import bisect_left
from random import Random

import pytest

from forebay import BadItem, Broken, Rate, Retry, TooLarge, Unavailable
from forebay.errors import Refusal, ServerError
from tests.batcher.support import assert_balanced
from tests.engine.simulation import Mystery, Simulation

LOST_REPLY = Unavailable(maybe_written=True)
OUTAGES = [Unavailable(), Unavailable(retry_after=2), Broken(), ServerError(code="503"), LOST_REPLY]
UNCLEAR = [Mystery(), KeyError(), Refusal(code="1"), Refusal(code="2"), TooLarge()]
OF_BAD_ITEMS = [BadItem(), Mystery(), ValueError(), Refusal(code="1"), TooLarge()]
LIMITS = [Retry(attempts=1), Retry(attempts=4), Retry(give_up_after=0), Retry(give_up_after=3)]
FAULTS_END = 40


def size_of(item):
    return 1 + item % 5


class Scenario:
    """In a `clear` one, only bad items draw an unclear error and no limit is near, so no good item dies.

    The exception is a batch that may not be split, because its reply was lost, and that has a bad item in it.
    """

    def __init__(self, seed):
        self.random = random = Random(seed)
        self.clear = random.random() < 0.5
        self.count = random.choice([10, 60, 250])
        self.calls, self.tied_to_bad = [], set()
        values = random.choice([1, 3, 20, 1000])
        self.value_of = lambda item: item % values
        self.order = random.choice([None, None, "key", "partition_by"])
        self.options = {
            "concurrency": random.choice([1, 1, 2, 4]),
            "batch_size": random.choice([1, 4, 30, 500]),
            "capacity": random.choice([500, 500, 500 if self.clear else 30]),
            "max_wait": random.choice([0, 0.1]),
            "size": size_of,
            "drops_repeats": random.random() < 0.5,
            "rate": random.choice([None, None, None, Rate(calls=20), Rate(items=40, size=100, per=0.5)]),
            "retry": random.choice([Retry(), Retry(give_up_after=None), *([] if self.clear else LIMITS)]),
            "overflow": "block" if self.clear else random.choice(["block", "block", "drop_oldest"]),
            **({self.order: self.value_of} if self.order else {}),
        }
        self.options["batch_size"] = min(self.options["batch_size"], self.options["capacity"])
        starts = random.sample(range(self.count), random.choice([0, 1, 3]))
        self.bad = {
            item: error
            for start, error in zip(starts, random.choices(OF_BAD_ITEMS, k=3), strict=False)
            for item in range(start, min(start + random.choice([1, 1, 2, 12]), self.count))
        }
        errors = OUTAGES if self.clear else OUTAGES + UNCLEAR
        self.spells = [
            (start, start + random.choice([0.1, 2, 20]), random.choice([0.3, 1]), random.sample(errors, 2))
            for start in (random.uniform(0, random.choice([0.5, 20])) for _ in range(random.randrange(4)))
        ]
        self.gives_results = random.random() < 0.2

    def fault(self, items, now):
        self.calls.append((now, len(items), sum(map(size_of, items))))
        if self.gives_results and self.random.random() < 0.5:
            answer = errors = [self.error_of([item], now) for item in items]
        else:
            errors = [answer := self.error_of(items, now)]
        if LOST_REPLY in errors and not self.options["drops_repeats"] and self.bad.keys() & items:
            self.tied_to_bad.update(items)
        return answer

    def error_of(self, items, now):
        for start, end, share, errors in self.spells:
            if start <= now < end and self.random.random() < share:
                return self.random.choice(errors)
        return next((self.bad[item] for item in items if item in self.bad), None)


def check_rate(calls, rate):
    times = [call[0] for call in calls]
    for first, time in enumerate(times):
        window = calls[first : bisect_left(times, time + rate.per - 1e-9)]
        assert len(window) <= (rate.calls or math.inf)
        assert sum(call[1] for call in window) <= (rate.items or math.inf)
        assert sum(call[2] for call in window) <= (rate.size or math.inf)


def check(seed):
    scenario = Scenario(seed)
    random, options = scenario.random, scenario.options
    seconds = random.choice([0.002, 0.1])
    run = Simulation(scenario.fault, seconds=lambda error: seconds * random.uniform(0.2, 2), **options)
    run.put(scenario.count, random.choice([10, 200, math.inf]))
    flush_at = FAULTS_END if scenario.clear else random.uniform(0, FAULTS_END)
    while run.now < flush_at and (run.offered < scenario.count or run.stats.pending):
        run.run(random.expovariate(1))
        assert_balanced(run.stats, options["capacity"])
        assert not run.oversleeps()
    run.flush()
    run.run(30_000)

    # With no time limit, a bad item that nothing follows may stay a suspect, and hold up its partition.
    state = run.core.state
    left = [item for batch in state.in_flight() for item in batch.items]
    left += [item for batch in state.accumulator.batches for item in batch.items]
    if options["retry"].give_up_after is not None:
        assert not left
    elif scenario.order != "partition_by":
        assert set(left) <= set(scenario.bad) | scenario.tied_to_bad
    if not left:
        assert not (state.lanes or state.accumulator.isolated or state.held_bytes)
        assert run.offered == scenario.count and run.health() == "ok"

    settled = run.written + run.dead + left
    assert len(set(settled)) == len(settled) == run.offered - run.stats.dropped
    assert (run.stats.written, run.stats.dead) == (len(run.written), len(run.dead))
    if scenario.clear:
        assert set(run.dead) <= set(scenario.bad) | scenario.tied_to_bad
    if scenario.gives_results:
        pass  # an item that is sent again lands after its neighbours
    elif scenario.order:
        assert run.is_in_order(scenario.value_of)
    elif options["concurrency"] == 1:
        assert run.is_in_order() or (run.stats.out_of_order and not scenario.clear)
    if options["rate"]:
        check_rate(scenario.calls, options["rate"])


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 1500), marks=pytest.mark.slow)])
def test_any_mix_of_faults_and_options_settles_each_item_once(seeds):
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
