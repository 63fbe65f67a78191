"""What `write` gives for each shape of a sink's return value."""

import asyncio
from array import array
from collections import namedtuple

import numpy
import pandas
import pytest

from forebay import AsyncBatcher, Batcher, ForebayError, Rejected


def receipts_of(sink):
    with Batcher(sink, max_wait=60) as batcher:
        receipts = [batcher.submit(n) for n in (1, 2, 3)]
    return receipts, batcher.stats()


@pytest.mark.parametrize(
    "shape",
    [list, tuple, numpy.array, lambda xs: array("i", xs), lambda xs: pandas.Series(xs, index=[9, 8, 7])],
)
def test_a_sequence_as_long_as_the_batch_is_its_results(shape):
    receipts, _ = receipts_of(lambda batch: shape([2 * n for n in batch]))
    assert [receipt.result() for receipt in receipts] == [2, 4, 6]


def test_each_row_of_a_matrix_is_a_result():
    receipts, _ = receipts_of(lambda batch: numpy.outer(batch, [1, 10]))
    assert [list(receipt.result()) for receipt in receipts] == [[1, 10], [2, 20], [3, 30]]


def test_an_exception_in_a_tuple_makes_a_dead_letter():
    receipts, stats = receipts_of(lambda batch: ("a", ValueError(), "c"))
    assert (stats.written, stats.dead) == (2, 1)
    with pytest.raises(Rejected):
        receipts[1].result()


@pytest.mark.parametrize(
    "returned",
    [
        [],
        (3, []),
        "abc",
        {"a": 1, "b": 2, "c": 3},
        numpy.array(3),
        numpy.int64(3),
        namedtuple("Reply", "a b c")(1, 2, 3),
        pandas.DataFrame(numpy.eye(3)),
    ],
    ids=lambda returned: type(returned).__name__,
)
def test_other_values_are_no_results(returned):
    receipts, stats = receipts_of(lambda batch: returned)
    assert [receipt.result() for receipt in receipts] == [None] * 3
    assert stats.written == 3


@pytest.mark.parametrize("shape", [list, numpy.array])
def test_the_wrong_length_is_written_and_raises_with_both_lengths(shape):
    receipts, stats = receipts_of(lambda batch: shape(batch[:2]))
    assert (stats.written, stats.dead, stats.retries) == (3, 0, 0)
    for receipt in receipts:
        with pytest.raises(ForebayError, match=r"was written.* 2 results for 3 items") as caught:
            receipt.result()
        assert receipt.done() and not isinstance(caught.value, Rejected)


def test_every_awaited_write_raises_for_the_wrong_length():
    async def sink(batch):
        return [*batch, 0]

    async def main():
        async with AsyncBatcher(sink) as batcher:
            return await asyncio.gather(*map(batcher.write, range(50)), return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(main())} == {ForebayError}
