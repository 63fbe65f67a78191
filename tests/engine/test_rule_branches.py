"""One small case for each branch of the failure rule that the other tests would not miss."""

import pytest

from forebay import BadItem, Retry, Unavailable
from forebay.errors import Refusal
from tests.engine.simulation import Mystery, Simulation, bad
from tests.engine.test_rule import HTTP_500, HTTP_504, longest_wait


def scripted(answers, **options):
    """Each item has a list of errors, which calls that begin with it use up. After that it gets in."""
    return Simulation(lambda items, now: (answers.get(items[0]) or [None]).pop(0), **options)


def always(error):
    return lambda items, now: error


def test_a_flaky_sink_needs_more_failures_to_blame_an_item():
    run = scripted({0: [Mystery], 1: [Mystery] * 25}, batch_size=1)
    run.put(20)
    assert (run.run().dead, run.is_in_order()) == ([], True)


def test_a_flaky_sink_needs_more_strikes_to_blame_an_item():
    def fault(items, now):
        return Mystery if len(run.calls) == 1 or (items == [1] and len(run.written) < 5) else None

    run = Simulation(fault, batch_size=1)
    run.put(20)
    assert (run.run().dead, run.stats.out_of_order) == ([], 4)


@pytest.mark.parametrize("workers", [1, 4])
def test_a_batch_that_times_out_is_dead_at_its_second_strike(workers):
    options = {"seconds": lambda error: 30 if error else 0.005, "batch_size": 10, "concurrency": workers}
    run = Simulation(bad(range(10 * workers), TimeoutError), **options)
    run.put(100)
    run.run()
    assert max(run.dead_at.values()) <= run.written_at[10 * workers + 2] + 1
    assert run.written_at[10 * workers] <= 12 * 30
    assert next(size for at, size in run.calls if at >= max(run.dead_at.values()) and size > 1) <= 5


@pytest.mark.parametrize("seed", range(3))
def test_a_server_error_is_unclear_after_10_seconds_and_then_at_once_for_later_batches(seed):
    run = Simulation(bad(range(5), HTTP_500), batch_size=1, seed=seed)
    run.put(30)
    assert run.run(9.9).stats.suspects == 0
    assert sorted(run.run(1.1).dead) == list(range(5))


def test_even_a_flaky_sink_does_not_have_timeouts_repeated_ahead_of_later_items():
    answers = {0: [Mystery], 1: [TimeoutError] * 100}
    run = scripted(answers, seconds=lambda error: 30 if error is TimeoutError else 0.005, batch_size=1)
    run.put(100)
    assert longest_wait(run.run()) <= 12 * 30


def test_a_batch_that_keeps_its_id_is_resent_while_there_are_suspects():
    def fault(items, now):
        return Mystery if 0 in items else TimeoutError if items == [2, 3] and now < 5 else None

    run = Simulation(fault, batch_size=2, concurrency=2)
    run.put(4)
    assert sorted(run.run(20).written) == [1, 2, 3]


@pytest.mark.parametrize(
    ("error", "key", "seconds", "share"),
    [(Mystery, None, 60, 1 / 15), (HTTP_500, None, 60, 1 / 50), (Mystery, type, 60, 1 / 50)],
)
def test_probes_take_their_share_of_the_time(error, key, seconds, share):
    run = Simulation(always(error), key=key)
    run.put(2000)
    assert 0.9 * share <= run.run(seconds).stats.suspects * 0.005 / seconds <= 1.02 * share


def test_with_order_probes_stop_for_15_minutes_once_refusals_have_lasted_and_are_then_few():
    run = Simulation(always(Refusal), key=type, retry=Retry(give_up_after=2000))
    run.put(3000)
    before = run.run(182).stats.suspects
    assert before > 700 and run.run(700).stats.suspects == before
    assert 0.9 * 400 <= run.run(118).stats.suspects - before + 70 <= 1.1 * 400


def test_with_order_one_refused_suspect_passes_another_only_after_15_minutes():
    def fault(items, now):
        return Refusal if now < 100 or 0 in items else None

    run = Simulation(fault, key=type, retry=Retry(give_up_after=2000))
    run.put(150)
    assert run.run(899).written == []
    assert (run.run(61).dead, run.written) == ([0], list(range(1, 150)))


def test_the_outages_of_another_key_do_not_put_off_a_verdict_for_ever():
    def fault(items, now):
        return HTTP_500 if 0 in items or (items[0] % 2 and now % 300 < 60) else None

    run = Simulation(fault, key=lambda item: item % 2)
    run.put(2000, 1)
    assert run.run(1900).dead == [0]


@pytest.mark.parametrize(("pause", "least", "most"), [(0, 2, 5), (180, 25, 40)])
def test_with_order_probes_are_fewer_for_three_minutes_after_an_outage(pause, least, most):
    run = Simulation(lambda items, now: Mystery if now < 15 or items[0] else None, key=type)
    run.put(1)
    run.run()
    run.now += pause
    run.put(1000)
    assert least <= run.run(60).stats.suspects <= most


def test_with_order_a_quiet_spell_after_refusals_does_not_stop_the_probes():
    run = Simulation(bad(range(120), Refusal), key=type)
    run.put(120)
    run.run(400)
    run.put(10)
    assert run.run(10).written == list(range(120, 130))


def test_with_order_a_bad_oldest_item_whose_error_differs_does_not_hide_an_outages_end():
    run = Simulation(lambda items, now: ValueError if 0 in items else Mystery if now < 10 else None, key=type)
    run.put(1000)
    assert run.run(60).dead == [0]


def test_what_an_item_failed_in_an_outage_is_not_held_against_it_afterwards():
    def fault(items, now):
        return Mystery if now < 200 or (1 in items and run.written and failures and failures.pop()) else None

    failures = [True] * 5
    run = Simulation(fault, key=type)
    run.put(2)
    run.flush()
    assert run.run().written == [0, 1]


def test_good_suspects_are_tried_though_the_two_oldest_are_bad():
    run = Simulation(lambda items, now: Mystery if now < 100 or items[0] < 2 else None)
    run.put(10)
    assert sorted(run.run(140).written) == list(range(2, 10))


def test_a_clear_outage_between_two_successes_is_no_strike():
    def fault(items, now):
        return None if items[0] else Unavailable if run.written and outages and outages.pop() else Mystery

    outages = [True]
    run = Simulation(fault, batch_size=1)
    run.put(10)
    assert run.run(until=lambda: run.dead).written[:4] == [1, 2, 3, 4]
    assert run.dead_at[0] > run.written_at[4]


def test_a_suspect_that_has_failed_a_retest_does_not_delay_the_next_probe():
    run = Simulation(bad(range(600)), partition_by=lambda item: item % 1000, concurrency=4)
    run.put(2600)
    assert len(run.run(200).written) == 2000


def test_a_long_clear_outage_does_not_use_up_the_wait_for_order():
    run = Simulation(lambda items, now: Unavailable if now < 1000 else HTTP_500, key=type, stored=True)
    run.put(100)
    assert run.run(1800).stats.suspects == 1


@pytest.mark.parametrize(("retry", "least", "most"), [(Retry(), 300, 500), (Retry(attempts=100), 30, 60)])
def test_a_suspect_is_tried_often_unless_its_attempts_are_limited(retry, least, most):
    run = Simulation(always(HTTP_500), retry=retry)
    run.put(1)
    assert least <= len(run.run(899).calls) <= most


def test_a_clear_outage_among_suspects_begins_its_own_backoff():
    run = scripted({0: [Mystery] * 25 + [Unavailable]})
    run.put(1)
    *_, (outage, _), (last, _) = run.run().calls
    assert (run.written, last - outage < 0.2) == ([0], True)


def test_with_order_an_hour_of_timeouts_costs_no_item():
    run = Simulation(lambda items, now: HTTP_504 if now < 3600 else None, key=type, stored=True)
    run.put(2000)
    assert (run.run().dead, run.is_in_order()) == ([], True)


def test_probes_that_are_plainly_bad_do_not_wait_for_the_suspects_backoff():
    run = Simulation(
        lambda items, now: Mystery if 0 in items else BadItem if items[0] < 50 else None, batch_size=1
    )
    run.put(60)
    assert sorted(run.run(1).dead) == list(range(50))


def test_after_a_retest_the_next_probe_need_not_be_earned():
    run = Simulation(bad([0]), batch_size=1)
    run.put(10)
    assert run.run().written_at[2] - run.written_at[1] == pytest.approx(0.01)


def test_what_other_workers_had_refused_is_held_too():
    run = Simulation(lambda items, now: Refusal if now < 300 else None, concurrency=4)
    run.put(2000)
    assert run.run().dead == []


def test_a_run_of_bad_items_needs_only_three_good_ones_after_it():
    run = Simulation(bad(range(20)))
    run.put(23)
    assert sorted(run.run(10).dead) == list(range(20))


def test_an_outage_with_no_retry_limit_gives_up_one_item_in_15_minutes_to_make_room():
    run = Simulation(always(Mystery), stored=True, capacity=10, batch_size=10)
    run.put(100)
    assert run.run(1700).dead == [0]


@pytest.mark.parametrize(
    ("error", "options"), [(TimeoutError, {}), (HTTP_500, {"key": type, "batch_size": 200})]
)
def test_a_caller_who_waits_costs_no_whole_batch_and_cuts_no_wait_for_order_short(error, options):
    run = Simulation(bad([199], error), **{"batch_size": 100, "concurrency": 2, **options})
    run.put(200)
    run.flush()
    run.run(100)
    run.put(1 if error is TimeoutError else 0)
    assert run.run(700).dead == []


def test_suspects_of_one_batch_are_given_up_together():
    run = Simulation(always(Mystery), seconds=0.1, retry=Retry(give_up_after=100))
    run.put(50)
    assert (len(run.run().dead), max(run.dead_at.values()) < 101) == (50, True)


def test_a_probe_of_another_value_passes_no_suspect():
    run = Simulation(lambda items, now: Mystery if 0 in items and not run.written else None, partition_by=int)
    run.put(10)
    assert (run.run().dead, run.written[:2]) == ([], [1, 0])


def test_a_failure_is_no_strike_if_a_probe_failed_too():
    def fault(items, now):
        return Mystery if len(run.written) < 4 and (items[0] == 0 or items[0] % 2) else None

    run = Simulation(fault, batch_size=1)
    run.put(12)
    assert run.run().dead == []


def test_a_failure_is_no_strike_if_a_suspect_gets_in_next():
    """Item 5 gets in, and then suspect 4, and then suspect 3, each just as the sink comes back."""
    gets_in_after = {0: 4, 1: 4, 2: 3, 3: 2, 4: 1}
    run = Simulation(
        lambda items, now: Mystery if len(run.written) < gets_in_after.get(items[0], 0) else None
    )
    run.put(6)
    run.run(until=lambda: len(run.written) == 3)
    assert (run.written, [each.strikes for each in run.core.state.lanes[None].search.suspects][:3]) == (
        [5, 4, 3],
        [0, 0, 0],
    )
