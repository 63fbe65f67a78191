"""`concurrency` is a ceiling: the real core against busy servers, on a simulated clock."""

from random import Random

import pytest

from forebay import BadItem, Unavailable
from forebay.recognition.http_status import failure_for
from tests.engine.simulation import Mystery, Simulation


class Server:
    """It takes `slots` calls of 0.2 s at once, and answers any more with `error` after 2 ms."""

    def __init__(self, slots, error=None):
        self.slots, self.error = slots, error or failure_for(429)
        self.ends, self.refused, self.most_at_once = [], 0, 0

    def __call__(self, items, now):
        self.ends = [end for end in self.ends if end > now]
        if len(self.ends) >= self.slots:
            self.refused += 1
            return self.error
        self.ends.append(now + 0.2)
        self.most_at_once = max(self.most_at_once, len(self.ends))
        return None


def start(fault, items, concurrency=16, **options):
    options = {"batch_size": 1, "max_wait": 0, "concurrency": concurrency} | options
    run = Simulation(fault, seconds=lambda error: 0.002 if error else 0.2, **options)
    run.put(items)
    return run


def limits_during(run):
    seen = []
    run.run(until=lambda: seen.append(run.core.scheduler.concurrency.limit))
    return seen


@pytest.mark.parametrize("retry_after", [None, "1"])
@pytest.mark.parametrize("calls", [200, 600])
@pytest.mark.parametrize("order", [{}, {"partition_by": lambda item: item}])
def test_a_server_with_three_slots_is_kept_busy_and_seldom_refuses(retry_after, calls, order):
    best = start(Server(3), calls, concurrency=3).run().now
    server = Server(3, failure_for(429, retry_after))
    run = start(server, calls, **order).run()
    assert sorted(run.written) == list(range(calls))
    assert run.now <= 1.4 * best
    assert server.refused < len(run.calls) / 10


def test_a_sink_that_never_pushes_back_gets_the_ceiling_from_the_start():
    run = start(Server(16), 160)
    assert set(limits_during(run)) == {16}
    assert [at for at, _ in run.calls[:16]] == [0] * 16
    assert run.now == pytest.approx(2)


def timeout():
    error = Unavailable(maybe_written=True)
    error.timed_out = True
    return error


@pytest.mark.parametrize("error", [failure_for(429), failure_for(503), timeout(), Unavailable()])
def test_the_limit_falls_to_what_the_server_takes_and_creeps_back(error):
    server = Server(3, error)
    run = start(server, 800).run(0.1)
    assert run.stats.concurrency_limit == 3
    server.slots = 100
    seen = limits_during(run)
    assert seen == sorted(seen) and set(seen) == set(range(3, 17))
    assert (server.most_at_once, run.stats.concurrency_limit) == (16, 16)


@pytest.mark.parametrize("error", [failure_for(500), failure_for(401), BadItem(), Mystery()])
def test_other_failures_leave_the_limit_alone(error):
    run = start(lambda items, now: error if now < 1 and items[0] % 3 == 0 else None, 100)
    assert set(limits_during(run)) == {16}


def test_a_429_for_some_items_of_a_batch_counts():
    run = start(lambda items, now: [failure_for(429), None] if items[0] == 0 else None, 32, batch_size=2)
    assert run.run(0.01).stats.concurrency_limit == 15


def test_the_ceiling_returns_within_seconds_of_a_long_outage():
    error = failure_for(503, "30")
    run = start(lambda items, now: error if now < 300 else None, 1000)
    assert run.run(until=lambda: run.written).stats.concurrency_limit == 1
    assert run.run(4).stats.concurrency_limit == 16


def test_a_server_that_gains_slots_late_is_found_out():
    server = Server(3)
    run = start(server, 2000).run(60)
    server.slots = 8
    assert run.run(20).stats.concurrency_limit in (8, 9)


@pytest.mark.parametrize("order", [{}, {"partition_by": lambda item: item}])
@pytest.mark.parametrize("share", [0.05, 0.1])
def test_503s_that_load_does_not_cause_cost_little(share, order):
    random, error = Random(1), failure_for(503)
    run = start(lambda items, now: error if random.random() < share else None, 800, **order).run()
    assert run.now <= 1.25 * 800 * 0.2 / 16


def test_a_distant_server_with_ten_slots_seldom_refuses():
    """Its replies take 50 ms, so a slot is often free before the batcher knows, and tries pass by luck."""
    random, error, ends = Random(1), failure_for(429), []

    def fault(items, now):
        ends[:] = [end for end in ends if end > now]
        return error if len(ends) == 10 else ends.append(now + random.uniform(0.1, 0.3))

    def seconds(error):
        return 0.05 if error else 0.05 + ends[-1] - run.now

    run = Simulation(fault, seconds=seconds, batch_size=1, concurrency=16)
    run.put(600)
    assert len(run.run().calls) < 600 / 0.9 and run.now < 1.1 * 600 * 0.25 / 10


def test_one_failure_lowers_the_limit_until_the_next_success():
    errors = [failure_for(503)]
    run = start(lambda items, now: errors.pop() if errors else None, 4)
    assert [run.run(0.1).stats.concurrency_limit, run.run(0.15).stats.concurrency_limit] == [3, 16]


def test_a_short_job_draws_few_429s_beyond_those_of_its_first_calls():
    start(server := Server(3), 100).run()
    assert server.refused <= (16 - 3) + 2


@pytest.mark.parametrize("order", [{}, {"partition_by": lambda item: item}])
def test_a_server_that_slows_under_load_until_calls_time_out_is_kept_busy(order):
    error, ends = timeout(), []

    def fault(items, now):
        ends[:] = [end for end in ends if end > now]
        ends.append(now + min(0.2 * (len(ends) + 1), 0.9))
        return error if len(ends) > 4 else None

    run = Simulation(fault, seconds=lambda _: ends[-1] - run.now, batch_size=1, concurrency=16, **order)
    run.put(300)
    assert run.run().now <= 1.4 * 300 * 0.2


@pytest.mark.parametrize(("failing", "falls"), [(1, False), (3, False), (4, True)])
def test_with_key_it_falls_only_once_four_keys_fail_in_a_row(failing, falls):
    error = failure_for(429)
    run = start(
        lambda items, now: error if items[0] % 16 < failing and now < 5 else None,
        800,
        key=lambda item: item % 16,
    )
    assert (min(limits_during(run)) < 16) == falls
    assert run.is_in_order(lambda item: item % 16) and len(run.written) == 800


def test_with_key_failures_between_successes_are_not_in_a_row():
    error, failed = failure_for(429), set()

    def fail_once(items, now):
        if items[0] in failed:
            return None
        failed.add(items[0])
        return error

    run = start(fail_once, 0, key=lambda item: item)
    run.put(40, per_second=2)
    assert (set(limits_during(run)), len(failed)) == ({16}, 40)


@pytest.mark.parametrize("order", ["key", "partition_by"])
@pytest.mark.parametrize(("failing", "per_second"), [(5, 2), (8, 0.1), (14, 0.1)])
def test_keys_that_always_time_out_do_not_hold_up_the_others(order, failing, per_second):
    error, waits = timeout(), []

    def fault(items, now):
        if items[0] % 16 < failing:
            return error
        waits.extend(now - item / per_second for item in items)
        return None

    run = Simulation(
        fault, seconds=lambda error: 30 if error else 0.005, concurrency=16, **{order: lambda n: n % 16}
    )
    run.put(160, per_second)
    run.run(160 / per_second + 1)
    assert len(waits) == 10 * (16 - failing) and max(waits) < 1


def test_partition_by_keeps_its_lanes_and_their_order():
    server, lanes = Server(3), set()

    def fault(items, now):
        lanes.add(frozenset(item % 16 for item in items))
        return server(items, now)

    run = start(fault, 2000, batch_size=10, partition_by=lambda item: item % 64)
    assert min(limits_during(run)) == 3
    assert lanes == {frozenset([lane]) for lane in range(16)}
    assert run.is_in_order(lambda item: item % 64) and len(run.written) == 2000


def test_no_worker_sleeps_through_a_call_that_the_limit_allows():
    run = start(Server(3, failure_for(429, "1")), 300)
    run.run(until=lambda: run.now > 0 and run.oversleeps())
    assert len(run.written) == 300
