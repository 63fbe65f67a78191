"""Refusals, lasting 5xx replies, keys that back off, stalled calls, and what `close` waits for."""

import asyncio
import logging
import math
import re

import pytest

from forebay import BadItem, Batcher, Parcel, Rejected, Results, Retry, Unavailable, Unwritten
from forebay.engine import stall_watch
from forebay.engine.core import figures
from forebay.errors import Refusal, ServerError
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import Sink, VirtualBatcher, poison, until, virtually
from tests.batcher.test_failure import Mystery, dead, down_until, http_error


@pytest.mark.parametrize("error", [Refusal(code="23502"), http_error(400), http_error(413)])
def test_a_destination_that_refuses_everything_is_broken_until_it_is_mended(error, caplog):
    batcher, sink, _ = down_until(300, error)
    batcher.put_many(range(2000))
    batcher.advance(1)
    stats = batcher.stats()
    assert (stats.health, stats.refusing, stats.dead, stats.suspects >= 100) == ("broken", 1, 0, True)
    batcher.advance(400)
    assert (sink.items, batcher.stats().health) == (list(range(2000)), "ok")
    assert [record.levelname for record in caplog.records if "refuses every" in record.message][:1] == [
        "ERROR"
    ]


def test_the_hold_ends_at_the_retry_limit_unless_the_source_keeps_the_items():
    batcher, _, _ = down_until(math.inf, Refusal(), retry=Retry().for_stored_items())
    batcher.put_many(range(200))
    batcher.advance(899)
    assert dead(batcher) == []
    batcher.advance(2)
    assert (dead(batcher), batcher.stats().health) == (list(range(200)), "ok")
    batcher, sink, _ = down_until(5000, Refusal())
    batcher.put_parcel(Parcel(range(200), range(200), kept=True))
    batcher.advance(6000)
    assert sink.items == list(range(200))


@pytest.mark.parametrize("options", [{}, {"hold_refusals": False}, {"classify": lambda error: BadItem}])
def test_a_long_run_of_refused_items_costs_only_itself(options):
    with ManualBatcher(sink := Sink(poison(*range(10, 400), error=Refusal)), **options) as batcher:
        batcher.put_many(range(1000))
    assert (dead(batcher), sink.items) == (list(range(10, 400)), [*range(10), *range(400, 1000)])
    assert (batcher.now == 0) == bool(options)


def test_refusals_that_differ_are_not_held():
    with ManualBatcher(Sink(lambda batch: Refusal(code=str(batch[0] % 2)))) as batcher:
        batcher.put_many(range(300))
    assert dead(batcher) == list(range(300))


def test_a_write_hears_of_its_refusal_at_once():
    batcher = ManualBatcher(Sink(lambda batch: Refusal() if "bad" in batch else Unavailable()), max_wait=60)
    with pytest.raises(Rejected):
        batcher.write("bad")
    assert batcher.now == 0


def test_a_waiting_caller_hears_of_a_refusal_though_the_rest_of_its_batch_meets_an_outage():
    batcher = ManualBatcher(Sink(lambda batch: Refusal() if "bad" in batch else Unavailable()), max_wait=0)
    receipt = batcher.submit("bad")
    batcher.put("good")
    with pytest.raises(Rejected):
        receipt.result()


@pytest.mark.parametrize(
    "retry", [Retry(), Retry(give_up_after=None), Retry(attempts=3), Retry(give_up_after=0)]
)
def test_an_item_that_draws_a_500_costs_only_itself(retry):
    sink = Sink(lambda batch: http_error(500) if 70 in batch else None)
    batcher = ManualBatcher(sink, retry=retry)
    batcher.put_many(range(100))
    batcher.advance(1000)
    assert (dead(batcher), sink.items) == ([70], [*range(70), *range(71, 100)])


@pytest.mark.parametrize("has_ledger", [False, True])
def test_after_a_lost_reply_a_5xx_splits_a_batch_only_if_the_sink_has_a_ledger(has_ledger):
    errors = [TimeoutError()]
    sink = Sink(lambda batch: errors.pop() if errors else ServerError() if 7 in batch else None)
    sink.has_ledger = has_ledger
    batcher = ManualBatcher(sink)
    batcher.put_many(range(10))
    batcher.advance(1000)
    assert dead(batcher) == ([7] if has_ledger else list(range(10)))


def test_a_key_that_backs_off_frees_its_worker_and_its_retry_after_holds_it_alone():
    sink = Sink(lambda batch: Unavailable(retry_after=20) if batch.key == 0 and batcher.now < 20 else None)
    batcher = ManualBatcher(sink, key=lambda item: item % 4)
    batcher.put_many(range(40))
    batcher.advance(19)
    assert (len(sink.items), len(sink.calls)) == (30, 4)
    assert batcher.close().written == 40


def test_when_many_keys_fail_they_back_off_together():
    batcher, sink, times = down_until(100, Unavailable(), key=int)
    batcher.put_many(range(1000))
    batcher.advance(99)
    assert len(times) < 60
    batcher.advance(32)
    assert sorted(sink.items) == list(range(1000))


def test_a_shard_that_is_down_loses_nothing_while_another_works():
    sink = Sink(lambda batch: Mystery() if batch.key and batcher.now < 10 else None)
    batcher = ManualBatcher(sink, key=lambda item: item % 2)
    for item in range(600):
        batcher.put(item)
        batcher.advance(0.05)
    assert (batcher.close().written, dead(batcher)) == (600, [])


@pytest.mark.parametrize(("seconds", "outwaited"), [(8, True), (60, True), (61, False)])
def test_close_outwaits_a_retry_after_of_up_to_a_minute(seconds, outwaited):
    batcher, sink, _ = down_until(1, Unavailable(retry_after=seconds))
    batcher.put_many(range(5000))
    try:
        batcher.close()
    except Unwritten:
        assert batcher.now == pytest.approx(5)
    assert len(sink.items) == (5000 if outwaited else 0)


@pytest.mark.parametrize(
    ("error", "count", "seconds"), [(Unavailable(8), 1, 61), (Mystery(), 5000, 35), (Mystery(), 9, 6)]
)
def test_close_gives_up_on_a_sink_that_never_recovers(error, count, seconds):
    batcher, _, _ = down_until(math.inf, error)
    batcher.put_many(range(count))
    with pytest.raises(Unwritten):
        batcher.close()
    assert seconds - 5.1 <= batcher.now <= seconds + 0.1
    assert {letter.cause for letter in batcher.dead_letters} == {"shutdown"}


def test_a_limit_of_zero_gives_up_at_once_whatever_retry_after_says():
    batcher, _, _ = down_until(
        math.inf, Unavailable(retry_after=600), retry=Retry(give_up_after=0), batch_size=1
    )
    batcher.put_many("ab")
    assert (batcher.close().dead, batcher.now) == (2, 0)


def test_with_dir_only_a_limit_that_was_given_applies(tmp_path):
    assert Batcher(print, dir=tmp_path, retry=Retry(max_delay=5)).options.retry.give_up_after is None
    assert Batcher(print, dir=tmp_path, retry=Retry(give_up_after=900)).options.retry.give_up_after == 900


@pytest.mark.parametrize("kind", [list, Results])
def test_errors_among_results_are_recognised(kind):
    outcomes = {"a": ["A"], "b": [ConnectionRefusedError(), "B"], "c": [http_error(400)]}
    with ManualBatcher(Sink(lambda batch: kind(outcomes[item].pop(0) for item in batch))) as batcher:
        receipts = [batcher.submit(item) for item in "abc"]
    assert ([each.result() for each in receipts[:2]], dead(batcher)) == (["A", "B"], ["c"])


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_batcher_that_fills_in_mid_batch_gets_each_item_once(wrapped):
    receiver = ManualBatcher(sink := Sink(), capacity=50, overflow="reject")
    sender = ManualBatcher((lambda batch: receiver.put_many(batch)) if wrapped else receiver.put_many)
    sender.put_many(range(200))
    for _ in range(10):
        sender.advance(30)
        receiver.flush()
    assert (sink.items, sender.stats().written) == (list(range(200)), 200)


def test_what_can_never_work_is_refused_at_once():
    for sink, options in [(lambda: None, {}), (print, {"key": lambda: 0}), (print, {"call_timeout": 1})]:
        with pytest.raises(ValueError, match=r"one argument|async sink"):
            Batcher(sink, **options)
    batcher = ManualBatcher(Sink())
    batcher.put_many(range(100))
    for put in (batcher.put, batcher.submit):
        with pytest.raises(ValueError, match="timeout is '5'"):
            put(1, timeout="5")
    assert batcher.stats().accepted == 100


def test_a_call_that_hangs_on_a_thread_is_logged_with_nobody_asking(monkeypatch, caplog):
    monkeypatch.setattr(stall_watch, "STALLED_AFTER", 0.01)
    monkeypatch.setattr(figures, "STALLED_AFTER", 0.01)
    with Batcher(sink := Sink(stalled=True), max_wait=0) as batcher:
        batcher.put(1)
        until(lambda: "has stalled" in caplog.text)
        assert batcher.stats().health == "stalled"
        sink.gate.set()
    assert "recovered" in caplog.text


@virtually
async def test_call_timeout_cancels_a_stalled_call_and_marks_it(caplog):
    async def hang(batch):
        await asyncio.sleep(10_000)

    letters = []

    async def keep(letter):
        letters.append(letter)

    async with VirtualBatcher(hang, call_timeout=40, retry=Retry(attempts=1), dead_letters=keep) as batcher:
        await batcher.put(1)
        await asyncio.sleep(29)
        assert (batcher.stats().health, caplog.text) == ("ok", "")
        await asyncio.sleep(2)
        assert (batcher.stats().health, caplog.records[0].levelno) == ("stalled", logging.ERROR)
        await asyncio.sleep(10)
    assert [(each.maybe_written, "call_timeout" in each.error) for each in letters] == [(True, True)]


@pytest.mark.parametrize("options", [{}, {"partition_by": lambda item: item % 7}])
def test_with_no_retry_limit_an_item_whose_result_is_always_a_500_does_not_block_the_rest(options):
    sink = Sink(lambda batch: Results(http_error(500) if item == 3 else None for item in batch))
    batcher = ManualBatcher(sink, batch_size=10, retry=Retry(give_up_after=None), **options)
    batcher.put_many(range(100))
    batcher.advance(1000)
    assert (dead(batcher), batcher.stats().written) == ([3], 99)


@pytest.mark.parametrize("retry", [Retry(attempts=1), Retry(attempts=2), Retry(give_up_after=0)])
def test_under_a_tight_retry_limit_a_value_error_still_costs_only_its_item(retry):
    with ManualBatcher(sink := Sink(poison(7, 60)), retry=retry) as batcher:
        batcher.put_many(range(100))
    assert (dead(batcher), len(sink.items)) == ([7, 60], 98)


def test_an_item_that_always_draws_a_409_costs_only_itself():
    batcher = ManualBatcher(sink := Sink(lambda batch: http_error(409) if 7 in batch else None))
    batcher.put_many(range(100))
    batcher.advance(1000)
    assert (dead(batcher), len(sink.items)) == ([7], 99)


@virtually
async def test_call_timeout_cancels_an_open_that_hangs_and_no_item_may_have_been_written():
    class NeverOpens:
        async def open(self):
            await asyncio.sleep(10_000)

        async def __call__(self, batch):
            raise AssertionError

    async def keep(letter):
        letters.append((letter.cause, "call_timeout" in letter.error, letter.maybe_written))

    letters = []
    async with VirtualBatcher(
        NeverOpens(), call_timeout=1, retry=Retry(attempts=2), dead_letters=keep
    ) as batcher:
        await batcher.put(1)
    assert letters == [("gave_up", True, False)]


def test_a_5xx_from_open_makes_no_suspect():
    def open_sink():
        if batcher.now < 2000:
            raise http_error(503)

    sink = Sink()
    sink.open = open_sink
    batcher = ManualBatcher(sink, retry=Retry(give_up_after=None))
    batcher.put_many(range(10))
    batcher.advance(2100)
    assert (sink.calls, batcher.stats().splits) == ([list(range(10))], 0)


@virtually
async def test_a_timed_out_call_is_an_outage_whatever_the_client_raises():
    async def hang(batch):
        try:
            await asyncio.sleep(10_000)
        except asyncio.CancelledError:
            raise BadItem("interrupted") from None

    async def keep(letter):
        letters.append(letter)

    letters = []
    async with VirtualBatcher(hang, call_timeout=1, retry=Retry(attempts=1), dead_letters=keep) as batcher:
        await batcher.put(1)
    assert [(each.cause, each.maybe_written) for each in letters] == [("gave_up", True)]


@virtually
async def test_a_batcher_whose_put_many_is_cancelled_in_mid_batch_gets_each_item_once():
    async def slow(batch):
        await asyncio.sleep(1)
        written.extend(batch)

    written = []
    receiver = VirtualBatcher(slow, capacity=50)
    async with receiver, VirtualBatcher(receiver.put_many, call_timeout=1.5) as sender:
        await sender.put_many(range(200))
        await sender.flush()
    assert written == list(range(200))


def test_the_log_and_the_figures_say_which_items_are_held_why_and_until_when(caplog):
    batcher, _, _ = down_until(math.inf, Mystery("about secret"), name="rows")
    batcher.put_parcel(Parcel(["secret"] * 5, range(5), origin="rows.csv:{}".format))
    batcher.advance(200)
    holding = batcher.stats().holding
    assert holding.startswith("5 items (rows.csv:0, rows.csv:1, rows.csv:2 and 2 more), since either they")
    assert "Mystery" in holding and holding.endswith("the time limit is in 700 s")
    lines = [line for line in caplog.messages if line.startswith("rows: holding 5 items (rows.csv:0, ")]
    assert 2 <= len(lines) <= 4 and "secret" not in holding + caplog.text


@pytest.mark.parametrize(
    ("error", "options", "says"),
    [
        (Refusal(), {}, r"^200 items \(\w{8}-0, .* every item is refused .* the time limit is in 800 s$"),
        (TimeoutError(), {"key": type}, r"^200 items \(a batch of 200 from \w{8}-0\), .* another 800 s; the"),
        (
            Mystery(),
            {"retry": Retry(give_up_after=None)},
            "until later items show which; there is no time limit",
        ),
    ],
)
def test_each_kind_of_hold_says_what_ends_it(error, options, says):
    batcher, _, _ = down_until(150, error, max_wait=0, **options)
    batcher.put_many(range(200))
    batcher.advance(100)
    assert re.search(says, batcher.stats().holding), batcher.stats().holding
    batcher.advance(100)
    assert batcher.stats().holding is None


def test_an_item_that_was_blamed_before_needs_no_new_proof():
    batcher = ManualBatcher(sink := Sink(poison(*range(50), error=Mystery)))
    batcher.put_parcel(Parcel(range(51), range(51), blamed=True))
    batcher.advance(1)
    assert (dead(batcher), sink.items) == (list(range(50)), [50])


def test_the_third_stop_at_a_limit_means_too_large():
    (over_limit := Unavailable()).over_limit = True
    with ManualBatcher(sink := Sink(lambda batch: over_limit if len(batch) > 5 else None)) as batcher:
        batcher.put_many(range(10))
    assert ([len(call) for call in sink.calls], sink.items) == ([10, 10, 10, 5, 5], list(range(10)))


def test_a_sink_can_declare_that_no_item_causes_its_server_errors():
    sink = Sink()
    sink.items_cause_server_errors = False
    batcher = ManualBatcher(sink)
    sink.fault = lambda batch: ServerError() if batcher.now < 300 else None
    batcher.put_many(range(10))
    assert (batcher.flush(400).splits, sink.items) == (0, list(range(10)))


def test_close_finds_the_item_that_draws_a_500():
    with ManualBatcher(sink := Sink(lambda batch: http_error(500) if 70 in batch else None)) as batcher:
        batcher.put_many(range(100))
    assert (dead(batcher), len(sink.items)) == ([70], 99)
