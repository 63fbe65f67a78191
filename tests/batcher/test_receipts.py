"""A busy batch takes items with receipts without the lock. Each receipt must still get its own outcome."""

import asyncio
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from forebay import Full, Rejected, Results
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import NEVER, Sink, VirtualBatcher, assert_balanced, poison, virtually
from tests.bytecodes import SOME_THEN_ALL, ctrl_c_at, interrupt_at


def echo(batch):
    return Results(ValueError() if item == "bad" else ("echo", item) for item in batch)


@pytest.mark.parametrize("batch_size", [3, 20, 500])
def test_among_plain_puts_each_receipt_gets_its_own_result(batch_size):
    batcher, receipts = ManualBatcher(echo, batch_size=batch_size), []
    for number in range(1200):
        if number % 3:
            receipts.append(batcher.submit({1: None, 2: "bad"}.get(number % 50, number)))
        else:
            batcher.put(number)
    assert batcher.close().written == 1200 - len(batcher.dead_letters)
    for receipt in receipts:
        if receipt.item == "bad":
            with pytest.raises(Rejected):
                receipt.result()
        else:
            assert receipt.result() == ("echo", receipt.item)


def test_a_write_hurries_a_busy_batch():
    batcher = ManualBatcher(echo, max_wait=NEVER)
    batcher.put_many(range(30))
    assert batcher.write("now") == ("echo", "now")
    assert batcher.now == 0


def test_a_receipt_tells_of_its_items_drop():
    batcher = ManualBatcher(echo, capacity=40, overflow="drop_oldest", max_wait=NEVER)
    receipts = [batcher.submit(number) for number in range(70)]
    assert [receipt.done() for receipt in receipts] == [True] * 30 + [False] * 40
    batcher.close()
    assert [receipt.result() for receipt in receipts[30:]] == [("echo", each) for each in range(30, 70)]


@virtually
async def test_many_writers_share_batches_and_none_sits_out_max_wait():
    async def sink(batch):
        return echo(batch)

    async def writer(first):
        for number in range(first, first + 10):
            assert await batcher.write(number) == ("echo", number)

    async with VirtualBatcher(sink, max_wait=NEVER) as batcher:
        await asyncio.gather(*map(writer, range(0, 1000, 10)))
    assert batcher.stats().batches == 10
    assert asyncio.get_running_loop().time() < 1


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("call", ["submit", "stats"])
@pytest.mark.parametrize("intruder", ["Ctrl-C", "submit", "submit, then Ctrl-C", "stats"])
@SOME_THEN_ALL
def test_an_intruder_at_every_bytecode_mixes_up_no_receipts(call, intruder, stride):
    for number in count(len(intruder) % stride, stride):
        batcher = ManualBatcher(echo, max_wait=NEVER, dead_letters=pytest.fail)
        receipts = [batcher.submit(item) for item in [*range(20), None]]

        def intrude(batcher=batcher, receipts=receipts):
            if intruder == "stats":
                batcher.stats()
            if "submit" in intruder:
                with suppress(Full):
                    receipts.append(batcher.submit("intruder"))

        def disturbed(batcher=batcher, receipts=receipts):
            if call == "submit":
                receipts.append(batcher.submit("disturbed"))
            else:
                batcher.stats()

        if "Ctrl-C" in intruder:
            reached = ctrl_c_at(number, disturbed, first=intrude)
        else:
            reached = interrupt_at(number, intrude, disturbed)
        receipts += [batcher.submit(item) for item in range(20, 23)]
        assert_balanced(stats := batcher.close())
        assert [each.result() for each in receipts] == [("echo", each.item) for each in receipts]
        assert 0 <= stats.written - len(receipts) <= ("Ctrl-C" in intruder and call == "submit")
        if not reached:
            break
    assert number > 10


@pytest.mark.parametrize("call", ["put", "submit"])
@pytest.mark.parametrize("gap", [1, 20, 120])
@SOME_THEN_ALL
def test_a_handlers_puts_keep_their_order_while_a_window_opens(call, gap, stride):
    def both_came(position):
        sink, turns = Sink(), iter(["first", "second"])
        with ManualBatcher(sink, max_wait=NEVER, dead_letters=pytest.fail) as batcher:
            batcher.put_many(range(15))
            put = getattr(batcher, call)
            came = interrupt_at(position, lambda: put(next(turns)), partial(put, 15), position + gap)
        assert not came or [item for item in sink.items if isinstance(item, str)] == ["first", "second"]
        return came

    assert sum(map(both_came, range(0, 800, stride))) > 100 / stride
    assert not both_came(800)


def test_a_receipt_holds_the_row_as_it_was_submitted():
    batcher, row, receipts = ManualBatcher(Sink(poison({"n": 1})), snapshot=dict), {}, []
    for row["n"] in range(3):
        receipts.append(batcher.submit(row))
    with pytest.raises(Rejected) as caught:
        receipts[1].result()
    assert caught.value.item == {"n": 1}
