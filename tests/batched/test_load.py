"""Batching, overload and callers that leave, on a simulated clock."""

import asyncio
from random import Random

import pytest

from forebay import Closed, Full, Rate, batched
from forebay.recognition.http_status import failure_for
from tests.batched.support import Doubler, arrive, now, outcomes

JITTER = Random(0)
OVERLOADS = {  # the options, how long a call takes, and the most inputs a second
    "steady": ({"batch_size": 8}, lambda inputs: 0.1, 80),
    "slow": ({"batch_size": 16}, lambda inputs: 0.4, 40),
    "uneven": ({"batch_size": 8}, lambda inputs: JITTER.uniform(0.05, 0.15), 80),
    "one by one": ({"batch_size": 1}, lambda inputs: 0.02, 50),
    "four at once": ({"batch_size": 4, "concurrency": 4}, lambda inputs: 0.2, 80),
    "time for each input": ({}, lambda inputs: len(inputs) / 80, 80),
    "keys": ({"batch_size": 4, "key": lambda each: each % 5}, lambda inputs: 0.05, 80),
    "sizes": ({"batch_bytes": 80, "size": lambda each: 10}, lambda inputs: 0.1, 80),
    "small capacity": ({"batch_size": 8, "capacity": 16}, lambda inputs: 0.1, 80),
    "rate": ({"batch_size": 8, "rate": Rate(calls=1, per=0.1)}, lambda inputs: 0.05, 80),
}


@pytest.mark.parametrize("name", OVERLOADS)
def test_under_overload_results_reach_their_callers_and_afterwards_all_do(simulated, name):
    options, seconds, most = OVERLOADS[name]
    double = batched(function := Doubler(seconds), timeout=1, **options)

    async def main():
        during = await arrive(double, 2 * most, 5)
        during += await arrive(double, most / 2, 2, first=len(during))
        after = await arrive(double, most / 2, 1, first=10_000)
        return await asyncio.gather(*during, return_exceptions=True), await asyncio.gather(*after)

    during, after = simulated(main())
    assert after == [2 * each for each in range(10_000, 10_000 + most // 2)]
    assert all(got == 2 * each or isinstance(got, TimeoutError) for each, got in enumerate(during))
    computed = [each for each in function.sent if each < 10 * most]
    delivered = [each for each in computed if during[each] == 2 * each]
    assert len(delivered) >= 0.8 * len(computed)
    assert len(delivered) >= 0.8 * 5 * most  # dropping nearly all would meet the line above
    assert max(map(len, function.calls)) <= options.get("batch_size", 8 if name == "sizes" else 500)
    stats = double.stats()
    assert (stats.written, stats.pending) == (len(function.sent), 0)
    assert stats.dropped == stats.accepted - stats.written


@pytest.mark.parametrize("retry_after", [None, "1"])
def test_a_server_with_three_slots_is_kept_busy_and_seldom_refuses(simulated, retry_after):
    async def job(concurrency):
        running, refused = set(), []

        @batched(batch_size=2, concurrency=concurrency, timeout=None)
        async def ask(inputs):
            if len(running) >= 3:
                refused.append(inputs)
                await asyncio.sleep(0.002)
                raise failure_for(429, retry_after)
            running.add(inputs[0])
            await asyncio.sleep(0.2)
            running.remove(inputs[0])
            return inputs

        began = now()
        assert await outcomes(ask, range(600)) == list(range(600))
        return now() - began, len(refused)

    (best, none), (seconds, refused) = simulated(job(3)), simulated(job(16))
    assert none == 0 and seconds <= 1.4 * best
    assert 0 < refused < (300 + refused) / 10


@pytest.mark.parametrize(("options", "calls"), [({}, [1, 4, 4, 1]), ({"max_wait": 0.25}, [10])])
def test_batches_form_while_a_call_runs_or_for_max_wait(simulated, options, calls):
    double = batched(function := Doubler(lambda inputs: 0.085), **options)

    async def main():
        return await asyncio.gather(*await arrive(double, 50, 0.2))

    assert simulated(main()) == list(range(0, 20, 2))
    assert [len(call) for call in function.calls] == calls


@pytest.mark.parametrize("callers", [4, 100])  # many callers take a quicker path
def test_the_input_of_a_cancelled_caller_is_not_sent(simulated, callers):
    double = batched(function := Doubler(), batch_size=40)

    async def main():
        first = asyncio.ensure_future(double(-1))
        await asyncio.sleep(0.01)
        tasks = [asyncio.ensure_future(double(each)) for each in range(callers)]
        await asyncio.sleep(0.01)
        for task in [first, *tasks[::2]]:
            task.cancel()
        return await asyncio.gather(*tasks[1::2])

    kept = list(range(1, callers, 2))
    assert simulated(main()) == [2 * each for each in kept]
    assert function.calls == [call for call in ([-1], kept[:40], kept[40:]) if call]
    assert double.stats().dropped == callers / 2


def test_an_input_that_would_be_late_is_not_sent_and_its_caller_waits_out_the_timeout(simulated):
    double = batched(function := Doubler(lambda inputs: 0.4), timeout=0.6)

    async def call_at(moment, item):
        await asyncio.sleep(moment)
        return (await outcomes(double, [item]))[0], round(now() - 0.4, 2)

    async def main():
        await double(0)
        return await asyncio.gather(call_at(0, 1), call_at(0.05, 2), call_at(0.35, 3))

    first, (error, raised_at), last = simulated(main())
    assert (first, type(error), raised_at, last) == ((2, 0.4), TimeoutError, 0.65, (6, 0.8))
    assert (function.calls, double.stats().dropped) == ([[0], [1], [3]], 1)


@pytest.mark.parametrize("options", [{}, {"batch_size": 2}, {"key": lambda each: each}])
def test_after_calls_longer_than_the_timeout_the_newest_input_is_sent_and_the_rest_recover(
    simulated, options
):
    double = batched(function := Doubler(lambda inputs: 3 if inputs[0] < 0 else 0.01), timeout=1, **options)

    async def main():
        for _ in range(10):
            await outcomes(double, [-1])
            await asyncio.sleep(3)
        return await outcomes(double, range(5)), await outcomes(double, range(5))

    first, second = simulated(main())
    assert function.calls[:11] == [[-1]] * 10 + [[4]]
    assert (first[-1], second) == (8, [0, 2, 4, 6, 8])


@pytest.mark.parametrize("concurrency", [1, 4])
def test_first_calls_that_load_a_model_do_not_make_later_inputs_late(simulated, concurrency):
    function = Doubler(lambda inputs: 20.1 - now() if now() < 20 else 0.01)
    double = batched(function, concurrency=concurrency)

    async def main():
        return await asyncio.gather(*await arrive(double, per_second=2, seconds=25))

    assert simulated(main()) == list(range(0, 100, 2))


def test_a_caller_who_shares_an_older_callers_timer_gets_its_whole_timeout(simulated):
    double = batched(Doubler(lambda inputs: 100), timeout=10, max_wait=60)

    async def seconds_waited(item):
        began = now()
        with pytest.raises(TimeoutError):
            await double(item)
        return now() - began

    async def main():
        return await asyncio.gather(*await arrive(seconds_waited, per_second=4, seconds=25))

    assert simulated(main()) == pytest.approx([10] * 100, abs=0.002)


def test_one_slow_call_does_not_make_later_inputs_late(simulated):
    double = batched(Doubler(lambda inputs: 3 if inputs == [-1] else 0.1), timeout=1)

    async def main():
        for each in [1, 2, -1]:
            await outcomes(double, [each])
        await asyncio.sleep(3)
        return await outcomes(double, range(5))

    assert simulated(main()) == [0, 2, 4, 6, 8]


def test_a_caller_that_leaves_while_its_call_waits_for_the_rate_is_not_sent(simulated):
    function = Doubler(fault=lambda inputs: ConnectionRefusedError() if len(inputs) == 2 else None)
    double = batched(function, rate=Rate(calls=1, per=5))

    async def main():
        leaving, staying = map(asyncio.ensure_future, map(double, [1, 2]))
        await asyncio.sleep(2)
        leaving.cancel()
        return await staying

    assert (simulated(main()), function.calls) == (4, [[1, 2], [2]])


@pytest.mark.parametrize(("overflow", "seconds"), [("reject", 0), ("block", 1)])
def test_a_caller_with_no_room_gets_full(simulated, overflow, seconds):
    double = batched(Doubler(lambda inputs: 5), capacity=1, overflow=overflow, timeout=1)

    async def main():
        first = outcomes(double, [1])
        await asyncio.sleep(0)
        with pytest.raises(Full) as caught:
            await double(2)
        assert (caught.value.item, round(now(), 2)) == (2, seconds)
        assert isinstance(caught.value, TimeoutError) == (overflow == "block")
        assert str(caught.value).startswith("batcher 'Doubler' ")
        await first

    simulated(main())


def test_close_finishes_the_calls_that_wait_and_refuses_more(simulated):
    double = batched(Doubler(), batch_size=2, max_wait=20)

    async def main():
        waiting = outcomes(double, range(5))
        await asyncio.sleep(0.01)
        assert (await double.close()).written == 5
        assert await waiting == [0, 2, 4, 6, 8] and now() < 1
        with pytest.raises(Closed):
            await double(1)

    simulated(main())


@pytest.mark.parametrize("error", [ConnectionRefusedError(), failure_for(429, "50")])
def test_close_does_not_wait_for_callers_who_have_left(simulated, error):
    double = batched(Doubler(fault=lambda inputs: error), batch_size=2, timeout=1)

    async def main():
        await outcomes(double, range(5))
        stats = await double.close()
        return stats.dropped, stats.health, now()

    assert simulated(main()) == (5, "closed", pytest.approx(1.05, abs=0.051))
