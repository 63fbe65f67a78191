"""How many good items each kind of fault makes dead letters. docs/failure.md has the totals.

`pytest -s -m "" tests/engine/test_simulation.py` prints them.
"""

import math
from itertools import product
from random import Random

import pytest

from forebay import BadItem, Retry, Unavailable
from forebay.errors import Refusal
from tests.engine.simulation import Mystery, Simulation


def key_of(item):
    return item % 3


def loads(keyed):
    """Workers, items a second and seconds a call, in every combination."""
    for workers, per_second, seconds in product([1, 4], [5, 1000], [0.002, 0.1, 1]):
        yield per_second, {"concurrency": workers, "seconds": seconds, "key": key_of if keyed else None}


def keeps_order(run, options):
    if options["key"] is None and options["concurrency"] > 1:
        return run.stats.out_of_order == 0  # no order is promised
    return run.is_in_order(options["key"] or (lambda item: 0))


def outage(error, seed, per_second, **options):
    """Traffic runs into one outage of up to a minute. At most 1,000 items meet it."""
    random = Random(seed)
    begins = random.uniform(0, 0.5)
    ends = begins + math.exp(random.uniform(math.log(0.2), math.log(min(60, 5000 * options["seconds"]))))
    run = Simulation(lambda items, now: error if begins <= now < ends else None, seed=seed, **options)
    run.put(count := min(int((ends + 2) * per_second), 1000), per_second)
    run.run()
    assert sorted(run.written + run.dead) == list(range(count))
    return run


def flaky(error, share, seed, count, per_second, **options):
    random = Random(seed)
    run = Simulation(lambda items, now: error if random.random() < share else None, seed=seed, **options)
    run.put(count, per_second)
    run.run()
    assert sorted(run.written + run.dead) == list(range(count))
    return run


def bad(items, error=Mystery):
    items = set(items)
    return lambda batch, now: None if items.isdisjoint(batch) else error


@pytest.mark.parametrize("keyed", [False, True])
def test_a_recognised_error_costs_no_item_and_no_order(keyed):
    for seed, (per_second, options) in enumerate(loads(keyed)):
        runs = [outage(ConnectionRefusedError, 5 * seed + n, per_second, **options) for n in range(5)]
        runs.append(flaky(Unavailable, 0.3, seed, 1000, per_second, **options))
        assert all(not run.dead and keeps_order(run, options) for run in runs)


@pytest.mark.parametrize("each", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_clean_outages_without_a_key_cost_no_item(each):
    early = total = 0
    for index, (per_second, options) in enumerate(loads(keyed=False)):
        for seed in range(index * each, (index + 1) * each):
            run = outage(Mystery, seed, per_second, **options)
            assert (run.dead, run.stats.out_of_order <= 1) == ([], True), seed
            if options["concurrency"] == 1:
                assert run.is_in_order() == (run.stats.out_of_order == 0)
            early, total = early + run.stats.out_of_order, total + 1
    print(f"\nno key: {total} outages, none dead, one early item in {early}")


@pytest.mark.parametrize("each", [25, pytest.param(100, marks=pytest.mark.slow)])
def test_clean_outages_with_a_key_keep_order_and_seldom_cost_an_item(each):
    costly = total = dead = 0
    for index, (per_second, options) in enumerate(loads(keyed=True)):
        for seed in range(index * each, (index + 1) * each):
            run = outage(Mystery, seed, per_second, **options)
            assert run.is_in_order(key_of) and {letter.cause for letter in run.letters} <= {"overtaken"}, seed
            costly, total, dead = costly + bool(run.dead), total + 1, dead + len(run.dead)
    print(f"\nkey: {total} outages, {dead} dead letters in {costly} of them")
    assert costly < total / 20


@pytest.mark.parametrize("scale", [1, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
def test_calls_that_fail_at_random(share, keyed, scale):
    dead = total = 0
    for seed, (per_second, options) in enumerate(loads(keyed)):
        count = scale * (200 if per_second == 5 else 2000)
        run = flaky(Mystery, share, seed, count, per_second, **options)
        assert not keyed or run.is_in_order(key_of)
        dead, total = dead + len(run.dead), total + count
    print(f"\n{share:.0%} fail, key {keyed}: {dead} dead of {total}")
    assert dead == 0 or (share == 0.5 and dead < total / 10_000)


@pytest.mark.parametrize("keyed", [False, True])
def test_one_bad_item_costs_itself_and_few_calls(keyed):
    extra = []
    for (per_second, options), place in product(loads(keyed), [0, 1, 250, 499]):
        calls = []
        for error in (BadItem, Mystery):
            run = Simulation(bad([place], error), max_wait=600, **options)
            run.put(3000 if keyed else 1000, per_second)
            run.run(until=lambda run=run: run.offered >= 1000)
            run.flush()
            run.run()
            assert (run.dead, keeps_order(run, options)) == ([place], True)
            calls.append(len(run.calls))
        extra.append(calls[1] - calls[0])
    print(f"\none bad item, key {keyed}: {min(extra)} to {max(extra)} more calls than BadItem")
    assert max(extra) <= 10


@pytest.mark.parametrize("error", [Mystery, ValueError])
@pytest.mark.parametrize(("key", "limit"), [(None, 90), (key_of, 200), (bool, 200)])
@pytest.mark.parametrize("workers", [1, 4])
def test_a_run_of_bad_items_does_not_stall_the_rest(workers, key, limit, error):
    options = {"concurrency": workers, "key": key}
    run = Simulation(bad(range(1, 601), error), seconds=0.005, **options)
    run.put(2601)
    run.run()
    print(f"\n600 bad, {workers} workers, key {key is not None}, {error.__name__}: {run.now:.0f} s")
    assert (sorted(run.dead), keeps_order(run, options)) == (list(range(1, 601)), True)
    assert run.now <= limit


@pytest.mark.parametrize("keyed", [False, True])
def test_a_destination_that_refuses_everything_is_waited_for(keyed):
    most_dead = 0
    refusal = Refusal(code="23502")
    for per_second, options in loads(keyed):
        alone = set()

        def refuse(items, now, alone=alone):
            alone.update(items if len(items) == 1 and now < 300 else ())
            return refusal if now < 300 else None

        run = Simulation(refuse, **options)
        run.put(1500, per_second)
        run.run(until=lambda run=run: run.core.scheduler.history.refusing)
        assert run.health() == "broken" and 100 <= len(alone) < 100 + options["concurrency"]
        run.run()
        refused = [letter for letter in run.letters if letter.cause != "overtaken"]
        assert len(run.dead) == len(refused) <= 99 and len(run.written + run.dead) == 1500
        assert not keyed or run.is_in_order(key_of)
        most_dead = max(most_dead, len(run.dead))
    print(f"\nall refused for 5 minutes, key {keyed}: at most {most_dead} dead")


def test_no_item_of_a_full_batch_is_lost_to_a_destination_that_refuses_everything():
    run = Simulation(lambda items, now: Refusal if now < 300 else None, seconds=0.1)
    run.put(2000)
    assert (run.run().dead, len(run.written)) == ([], 2000)


FAULTS = {
    "outage": lambda items, now: Mystery if now < 100 else None,
    "long outage": lambda items, now: Mystery if now < 2000 else None,
    "refusals": lambda items, now: Refusal if now < 300 else None,
    "one in 50 is bad": bad(range(0, 600, 50)),
    "a run is bad": bad(range(100, 400)),
    "every other is bad": bad(range(0, 600, 2)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "options",
    [{"key": int, "concurrency": 4}, {"partition_by": key_of}, {"partition_by": int, "concurrency": 4}],
    ids=["a key for each item", "few partitions", "a partition for each item"],
)
def test_once_faults_stop_everything_is_settled(fault, options):
    run = Simulation(FAULTS[fault], seconds=0.1, **options)
    run.put(600, 1000)
    run.run(100_000)
    assert sorted(run.written + run.dead) == list(range(600))
    assert run.is_in_order(options.get("key") or options["partition_by"])
    if fault in ("outage", "refusals") and "key" not in options:
        assert len(run.dead) <= (99 if fault == "refusals" else 0)


def test_with_no_retry_limit_suspects_that_fill_the_capacity_give_way_one_by_one():
    run = Simulation(bad(range(12)), seconds=0.1, capacity=10, batch_size=10, retry=Retry(give_up_after=None))
    run.put(100)
    assert run.run(899).dead == []
    assert (sorted(run.run().dead), run.written) == (list(range(12)), list(range(12, 100)))


def test_with_no_retry_limit_other_keys_count_as_evidence_after_15_minutes():
    run = Simulation(bad([0]), seconds=0.1, key=bool, retry=Retry(give_up_after=None))
    run.put(1200, 1)
    assert run.run(899).dead == []
    assert (run.run().dead, run.letters[0].cause) == ([0], "bad_item")


@pytest.mark.parametrize("key", [None, bool])
def test_a_probe_that_meets_a_recognised_outage_is_not_overtaken(key):
    def fault(items, now):
        if items == [3] and not outages:
            outages.append(now)
            return Unavailable
        return Mystery if 2 in items else None

    outages = []
    run = Simulation(fault, seconds=0.01, key=key)
    run.put(10)
    assert (run.run().dead, run.is_in_order(), len(outages)) == ([2], True, 1)


def test_a_success_does_not_count_against_a_call_that_began_before_it():
    """The outage ends while one key's call hangs, and the other key gets in before that call fails."""

    def fault(items, now):
        return (Mystery if items == [0] else Unavailable) if now < 100 else None

    for seed in range(10):
        options = {"key": int, "concurrency": 2, "retry": Retry(max_delay=0.1), "seed": seed}
        run = Simulation(fault, seconds=lambda error: 7 if error is Mystery else 0.01, **options)
        run.put(2)
        run.flush()
        assert (run.run().dead, sorted(run.written)) == ([], [0, 1])


@pytest.mark.parametrize("place", [0, 100])
@pytest.mark.parametrize(
    ("workers", "values", "per_second"), [(4, 3, 20), (4, 3, math.inf), (1, 3, math.inf)]
)
def test_a_bad_item_does_not_stall_a_few_partitions(workers, values, per_second, place):
    options = {"concurrency": workers, "partition_by": lambda item: item % values, "capacity": 1000}
    run = Simulation(bad([place]), seconds=0.005, batch_size=100, **options)
    run.put(300 if per_second == 20 else 5000, per_second)
    run.run(20)
    assert (run.dead, run.stats.pending, run.is_in_order(options["partition_by"])) == ([place], 0, True)


def test_a_bad_item_does_not_stall_the_only_partition_once_it_is_full():
    run = Simulation(bad([50]), seconds=0.005, partition_by=type, capacity=500)
    run.put(2000)
    assert (run.run(5).dead, len(run.written), run.is_in_order()) == ([50], 1999, True)


@pytest.mark.parametrize("waits", ["flush", "producer", "nobody"])
@pytest.mark.parametrize("values", [1, 3, 20])
def test_bad_items_that_cover_every_partition_do_not_stall_the_rest(values, waits):
    options = {"partition_by": lambda item: item % values, "retry": Retry(give_up_after=None)}
    run = Simulation(bad(range(100, 140)), seconds=0.005, capacity=500, **options)
    run.put(count := 1000 if waits == "producer" else 400)
    if waits == "flush":
        run.flush()
    run.run(1000 if waits == "nobody" else 60)
    assert (sorted(run.dead), len(run.written)) == (list(range(100, 140)), count - 40)
    assert run.is_in_order(options["partition_by"])


@pytest.mark.parametrize("error", [Mystery, KeyError])
def test_a_clean_outage_never_has_a_probe_pass_its_own_partition(error):
    run = Simulation(lambda items, now: error, seconds=0.005, partition_by=key_of, capacity=500)
    run.put(1000)
    assert (run.run(800).dead, run.stats.suspects) == ([], 3)


@pytest.mark.parametrize("error", [Mystery, ValueError])
@pytest.mark.parametrize("waits", ["flush", "producer"])
@pytest.mark.parametrize("options", [{"key": bool}, {"partition_by": bool}, {"partition_by": key_of}])
def test_an_outage_that_begins_while_a_bad_item_is_a_suspect_costs_no_good_item(options, waits, error):
    def fault(items, now):
        if items == [50] and not began:
            began.append(now)
        return Mystery if began and now < began[0] + 10 else error if 50 in items else None

    began = []
    run = Simulation(fault, seconds=0.005, capacity=500, **options)
    run.put(400 if waits == "flush" else 1000)
    if waits == "flush":
        run.flush()
    assert (run.run(60).dead, run.stats.pending, run.is_in_order(*options.values())) == ([50], 0, True)


def test_with_a_key_a_flaky_sink_does_not_take_the_item_after_a_bad_one():
    random, items = Random(0), range(500, 2000, 50)
    is_bad = bad(items)
    run = Simulation(
        lambda batch, now: Mystery if random.random() < 0.3 else is_bad(batch, now),
        seconds=0.005,
        key=bool,
        batch_size=20,
    )
    run.put(2000)
    assert run.run().dead == list(items)


def test_bad_items_that_alternate_with_good_ones_are_blamed():
    run = Simulation(bad(range(1, 200, 2)), seconds=0.005)
    run.put(201)
    assert len(run.run(30).dead) >= 99 and run.written == list(range(0, 201, 2))


def test_a_last_item_with_no_verdict_does_not_delay_the_verdicts_on_others():
    run = Simulation(bad([*range(10, 30), 33], ValueError), seconds=0.005)
    run.put(34)
    assert sorted(run.run(30).dead) == list(range(10, 30))


def test_with_no_retry_limit_a_bad_item_is_settled_though_the_other_keys_have_fallen_idle():
    run = Simulation(bad([5]), seconds=0.005, key=int, retry=Retry(give_up_after=None))
    run.put(500)
    assert (run.run(899).dead, run.run(100).dead) == ([], [5])


def test_suspects_that_fill_the_bytes_give_way_though_no_producer_waits():
    options = {"size": lambda item: 10, "capacity_bytes": 30, "retry": Retry(give_up_after=None)}
    run = Simulation(bad(range(3)), seconds=0.1, overflow="drop_newest", **options)
    run.put(1100, 1)
    assert (sorted(run.run(1200).dead), run.written[-1]) == ([0, 1, 2], 1099)


def test_a_refusal_that_began_before_the_destination_was_mended_costs_no_item():
    def refuse(items, now):
        return Refusal if now < 300 else None

    for seed in range(5):
        options = {"key": key_of, "concurrency": 4, "seed": seed}
        run = Simulation(
            refuse, seconds=lambda error: 1 if error else 0.01, retry=Retry(max_delay=1), **options
        )
        run.put(1500)
        assert {letter.cause for letter in run.run().letters} <= {"overtaken"}
