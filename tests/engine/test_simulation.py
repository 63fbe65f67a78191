"""The corners of the failure rule, each on the simulator. test_rule.py has what the manual promises."""

import math
from random import Random

import pytest

from forebay import Retry, Unavailable
from forebay.errors import Refusal
from tests.engine.simulation import Mystery, Simulation, bad


def key_of(item):
    return item % 3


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
    assert len(run.run(30).dead) >= 88 and run.written == list(range(0, 201, 2))  # each needs 12 after it
    run.flush()
    assert sorted(run.run(5).dead) == list(range(1, 200, 2))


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


def test_good_items_that_failed_in_an_outage_are_tried_though_the_oldest_is_bad():
    for key in (None, type):
        run = Simulation(lambda items, now: Mystery if now < 100 or 0 in items else None, key=key)
        run.put(20)
        assert sorted(run.run(140).written) == list(range(1, 20))


def test_batches_that_keep_costing_letters_grow_back_slowly():
    run = Simulation(lambda items, now: TimeoutError if len(items) > 100 else None)
    run.put(30_000)
    assert len(run.run().dead) == 500 + 250 + 125


def test_a_probe_whose_reply_was_lost_is_never_followed_by_an_earlier_item():
    def fault(items, now):
        if items == [1] and not landed:
            landed.append(now)
            return ConnectionResetError
        return None if landed else Mystery

    landed = []
    run = Simulation(fault, key=type)
    run.put(5)
    assert (run.run().dead, run.written) == ([0], [1, 2, 3, 4])


def test_a_source_that_can_give_no_more_has_its_bad_item_decided():
    run = Simulation(bad([0], ValueError), stored=True)
    run.put(1)
    assert run.run(100).dead == []
    run.core.state.set_source_waits("source", True)
    assert run.run(1).dead == [0]
