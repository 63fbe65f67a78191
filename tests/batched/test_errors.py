"""Which caller gets which error, on a simulated clock."""

import gc
import logging
import traceback
import weakref
from array import array
from collections import deque

import pytest

from forebay import BadItem, ForebayError, TooLarge, Unavailable, batched
from forebay.recognition.http_status import failure_for
from tests import needs
from tests.batched.support import Doubler, now, outcomes

NOT_CLEAR_OUTAGES = [ValueError(), RuntimeError(), TimeoutError(), BadItem(), TooLarge()]
NOT_CLEAR_OUTAGES += [failure_for(status) for status in (400, 401, 404, 500, 504)]


def test_one_bad_input_among_100_fails_alone_with_its_traceback_and_no_backoff(simulated, caplog):
    @batched
    async def invert(numbers):
        return [1 / each for each in numbers]

    async def main():
        return await outcomes(invert, range(-37, 63)), now(), await invert.close()

    with caplog.at_level(logging.DEBUG, "forebay"):
        results, seconds, stats = simulated(main())
    error = results.pop(37)
    assert results == [1 / each for each in range(-37, 63) if each]
    assert type(error) is ZeroDivisionError and error.__cause__ is error.__context__ is None
    assert "1 / each" in traceback.extract_tb(error.__traceback__)[-1].line
    assert seconds < 0.001 and caplog.records == []
    assert (stats.written, stats.dead, stats.retries, stats.suspects) == (99, 1, 0, 0)


def test_a_failed_calls_memory_is_freed_before_its_halves_are_sent(simulated):
    allocated, alive = weakref.WeakSet(), []

    @batched
    async def runs_out_of_memory(inputs):
        alive.append(len(allocated))
        allocated.add(_tensor := Rows(inputs))
        if len(inputs) > 2:
            raise MemoryError
        return inputs

    async def main():
        return await outcomes(runs_out_of_memory, range(8))

    gc.disable()
    try:
        assert (simulated(main()), alive) == (list(range(8)), [0] * 7)
    finally:
        gc.enable()


@pytest.mark.parametrize("error", NOT_CLEAR_OUTAGES, ids=repr)
def test_any_error_but_a_clear_outage_splits_the_batch_at_once(simulated, error):
    double = batched(function := Doubler(fault=lambda inputs: error if 5 in inputs else None))

    async def main():
        return await outcomes(double, range(8)), now()

    results, seconds = simulated(main())
    assert results == [0, 2, 4, 6, 8, error, 12, 14]
    assert seconds == pytest.approx(0.1 * len(function.calls), abs=0.001) and len(function.calls) == 7


@pytest.mark.parametrize("error", [RuntimeError(), failure_for(400), TooLarge()], ids=repr)
def test_after_eight_lone_failures_and_no_success_the_rest_get_that_error(simulated, error):
    double = batched(function := Doubler(fault=lambda inputs: error))

    async def main():
        return await outcomes(double, range(200))

    assert simulated(main()) == [error] * 200
    assert [call for call in function.calls if len(call) == 1] == [[each] for each in range(8)]
    assert len(traceback.extract_tb(error.__traceback__)) < 200  # no caller's frames are left for the next


@pytest.mark.parametrize("bad", [range(7), range(1, 30)])
def test_one_success_keeps_the_search_going(simulated, bad):
    double = batched(Doubler(fault=lambda inputs: ValueError() if set(inputs) & set(bad) else None))

    async def main():
        return await outcomes(double, range(40))

    assert [each for each, got in enumerate(simulated(main())) if got != 2 * each] == list(bad)


@pytest.mark.parametrize(
    "error",
    [ConnectionRefusedError(), ConnectionResetError(), failure_for(429), failure_for(503), KeyError()],
)
def test_a_clear_outage_is_retried_with_the_batch_whole(simulated, error):
    function = Doubler(fault=lambda inputs: error if now() < 20 else None)
    double = batched(function, classify=lambda error: Unavailable if type(error) is KeyError else None)

    async def main():
        return await outcomes(double, range(3))

    assert simulated(main()) == [0, 2, 4]
    assert 10 < len(function.calls) < 30 and all(call == [0, 1, 2] for call in function.calls)


def test_an_outage_past_the_timeout_is_the_cause_and_its_inputs_are_never_sent_later(simulated):
    error = ConnectionRefusedError()
    double = batched(function := Doubler(lambda inputs: 0.01, lambda inputs: error), timeout=1, batch_size=2)

    async def main():
        results, seconds = await outcomes(double, range(3)), now()
        function.fault, function.calls = lambda inputs: None, []
        return results, seconds, await double(7)

    results, seconds, later = simulated(main())
    assert [(type(each), each.__cause__) for each in results] == [(TimeoutError, error)] * 3
    assert (round(seconds, 2), later, function.calls, double.stats().dropped) == (1, 14, [[7]], 3)


def answers(simulated, returned):
    calls = []

    @batched
    async def answer(inputs):
        calls.append(inputs.pop())  # the list is the function's own
        return returned

    async def main():
        return await outcomes(answer, range(3))

    results = simulated(main())
    assert len(calls) == 1
    return results


class Rows:
    """It is no registered `Sequence`."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    "kind", [list, tuple, deque, Rows, lambda each: array("i", each), lambda each: range(4, 7)]
)
def test_any_sequence_gives_the_results(simulated, kind):
    assert answers(simulated, kind([4, 5, 6])) == [4, 5, 6]


def test_an_array_gives_its_rows(simulated):
    rows = answers(simulated, needs.module("numpy").arange(6).reshape(3, 2))
    assert [row.tolist() for row in rows] == [[0, 1], [2, 3], [4, 5]]


def test_an_entry_that_is_an_exception_is_raised_even_if_it_is_an_outage(simulated):
    entries = [KeyError(1), None, ConnectionRefusedError()]
    assert answers(simulated, entries) == entries
    assert answers(simulated, entries[2:] * 3) == entries[2:] * 3


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        ([1, 2], "gave 2 results for 3 inputs"),
        ((1, 2, 3, 4), "gave 4 results for 3 inputs"),
        ([], "gave 0 results for 3 inputs"),
        (None, "gave a NoneType, so 0 results, for 3 inputs"),
        ("abc", "gave a str of length 3, so 0 results, for 3 inputs"),
        ({0: 1, 1: 1, 2: 1}, "gave a dict of length 3"),
        ({0, 1, 2}, "gave a set of length 3"),
        ((each for each in range(3)), "gave a generator"),
    ],
)
def test_anything_else_is_an_error_in_every_caller(simulated, returned, words):
    assert [(type(each), words in str(each)) for each in answers(simulated, returned)] == [
        (ForebayError, True)
    ] * 3


def test_a_function_that_calls_itself_gets_an_error_at_once(simulated):
    @batched
    async def again(inputs):
        return [await again(each) for each in inputs]

    with pytest.raises(RuntimeError, match="again would wait for itself"):
        simulated(again(1))


def generate(inputs):
    yield from inputs


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (list, {"dir": "state"}, "no option dir"),
        (list, {"overflow": "drop_oldest"}, "overflow"),
        (list, {"timeout": -1}, "timeout"),
        (list, {"timeout": 0}, "timeout is 0"),
        (lambda self, inputs: inputs, {"batch_size": 0}, "batch_size"),
        (32, {}, "options by keyword"),
        (generate, {}, "generator"),
    ],
)
def test_a_mistake_is_refused_when_the_function_is_decorated(function, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        batched(function, **options)
