"""Random options, arrivals, cancellations and faults, from a seed, on a simulated clock."""

import asyncio
import os
from random import Random

import pytest

from forebay import Full, Rate, TooLarge, batched
from forebay.recognition.http_status import failure_for
from tests.batched.support import now

SEEDS = int(os.environ.get("FOREBAY_BATCHED_SEEDS", "25"))


def size_of(number):
    return 1 + number % 7


def random_options(random):
    options = {
        "timeout": random.choice([0.3, 1, 5]),
        "batch_size": random.choice([1, 4, 40]),
        "capacity": random.choice([40, 1000]),
        "concurrency": random.choice([1, 3]),
        "max_wait": random.choice([0, 0, 0.05]),
        "overflow": random.choice(["block", "reject"]),
        "key": random.choice([None, None, lambda number: number % 3]),
        "rate": random.choice([None, None, Rate(calls=20), Rate(items=30)]),
    }
    return options | random.choice([{}, {"size": size_of, "batch_bytes": 20}])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_caller_gets_its_own_outcome_and_no_input_is_sent_after_its_caller_left(simulated, caplog, seed):
    random, leaves_at, wrong = Random(seed), {}, []
    options = random_options(random)
    bad, outage_share = set(random.sample(range(200), 5)), random.choice([0, 0.3])

    @batched(**options)
    async def negate(numbers):
        if (
            any(leaves_at[each] < now() - 1e-4 for each in numbers)
            or not 0 < len(numbers) <= options["batch_size"]
            or sum(map(size_of, numbers)) > options.get("batch_bytes", 1000)
            or (options["key"] and {each % 3 for each in numbers} != {numbers.key})
        ):
            wrong.append(numbers)
        await asyncio.sleep(random.expovariate(20))
        if random.random() < outage_share:
            raise random.choice([ConnectionResetError(), failure_for(429, "0.4")])
        if found := bad.intersection(numbers):
            raise random.choice([KeyError, TooLarge])(min(found))
        return [-each for each in numbers]

    async def call(number):
        began, patience = now(), random.choice([60, 60, random.random()])
        leaves_at[number] = began + min(patience, options["timeout"])
        try:
            async with asyncio.timeout(patience):
                assert await negate(number) == -number and number not in bad
        except Full:
            pass
        except TimeoutError:
            assert now() == pytest.approx(leaves_at[number], abs=0.001)
        except (KeyError, TooLarge) as error:
            assert error.args == (number,)

    async def main():
        async with asyncio.TaskGroup() as group:
            for number in range(200):
                group.create_task(call(number))
                if random.random() < 0.1:
                    await asyncio.sleep(random.expovariate(5))
        return await negate.close()

    stats = simulated(main())
    assert wrong == [] and "the worker" not in caplog.text
    assert (stats.pending, stats.written + stats.dead + stats.dropped) == (0, stats.accepted)
    assert stats.written and stats.accepted + stats.rejected + stats.timed_out <= 200
