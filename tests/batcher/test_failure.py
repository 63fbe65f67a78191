"""Retry, split, evidence and giving up, on a manual clock."""

import errno
import logging
import math
import sqlite3
import urllib.error
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import (
    BadItem,
    Broken,
    Full,
    Parcel,
    Rejected,
    Results,
    Retry,
    StillPending,
    TooLarge,
    Unavailable,
    Unwritten,
)
from forebay.engine.classify import classify
from forebay.engine.log import RateLimitedLog
from forebay.testing.manual import ManualBatcher
from tests.batcher.support import Sink, poison


class Mystery(Exception):
    pass


def dead(batcher):
    return [letter.item for letter in batcher.dead_letters]


def down_until(moment, error, **options):
    times = []

    def fault(batch):
        times.append(batcher.now)
        return error if batcher.now < moment else None

    sink = Sink(fault)
    batcher = ManualBatcher(sink, **options)
    return batcher, sink, times


@pytest.mark.parametrize("error", [BadItem, sqlite3.IntegrityError])
@pytest.mark.parametrize("count", [1, 2, 7, 64, 100])
def test_one_bad_item_costs_a_logarithmic_number_of_calls(count, error):
    for bad in range(count):
        sink = Sink(poison(bad, error=error))
        with ManualBatcher(sink) as batcher:
            batcher.put_many(range(count))
        assert (sink.items, dead(batcher)) == ([item for item in range(count) if item != bad], [bad])
        assert len(sink.calls) <= 2 * math.ceil(math.log2(count)) + 1
        assert len({call.id for call in sink.calls}) == len(sink.calls)
        assert batcher.now == 0


@pytest.mark.parametrize("error", [ConnectionError(), Unavailable(), Broken(), Mystery(), KeyError("typo")])
@pytest.mark.parametrize("seconds", [0.05, 1, 7, 60, 600])
@pytest.mark.parametrize("options", [{}, {"concurrency": 3, "key": lambda item: item % 5}])
def test_an_outage_makes_no_dead_letters_and_keeps_order(error, seconds, options):
    batcher, sink, _ = down_until(seconds, error, batch_size=50, max_wait=0, **options)
    batcher.put_many(range(500))
    batcher.advance(seconds + 60)
    key = options.get("key", lambda item: 0)
    assert (sorted(sink.items, key=key), dead(batcher)) == (sorted(range(500), key=key), [])
    assert batcher.stats().health == "ok"


@pytest.mark.parametrize(
    ("error", "health"), [(ConnectionError(), "retrying"), (Broken("no table"), "broken")]
)
def test_backoff_grows_to_its_cap_however_many_puts_come(error, health):
    batcher, sink, times = down_until(math.inf, error, retry=Retry(initial=1, max_delay=8), batch_size=2)
    for item in range(600):
        batcher.put(item)
        batcher.advance(0.1)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert all(min(2**n, 8) / 2 <= gap <= min(2**n, 8) for n, gap in enumerate(gaps))
    assert len(set(gaps[3:])) == len(gaps[3:]) > 3
    assert len({call.id for call in sink.calls}) == 1
    assert [call.attempt for call in sink.calls] == list(range(1, len(times) + 1))
    assert (batcher.stats().health, batcher.stats().splits) == (health, 0)


def test_an_unrecognised_outage_is_probed_at_most_100_times_a_second_however_fast_it_fails():
    batcher, _, times = down_until(math.inf, Mystery(), retry=Retry(initial=1, max_delay=1))
    batcher.put_many(range(5000))
    batcher.advance(20)
    assert 1000 < len(times) < 20 * 100 + 100
    assert (dead(batcher), batcher.stats().suspects > 1000) == ([], True)


def test_retry_after_holds_back_every_worker_and_even_close():
    errors = [Unavailable(retry_after=2)]
    times = []
    sink = Sink(lambda batch: times.append(batcher.now) or (errors.pop() if errors else None))
    with ManualBatcher(sink, batch_size=1, concurrency=3) as batcher:
        batcher.put_many("abc")
    assert times == [0, 2, 2, 2]


@pytest.mark.parametrize(
    "bad", [[0], [9], [10], [49], [3, 4, 5], [8, 9, 10, 11], [5, 25, 26], list(range(10, 35))]
)
@pytest.mark.parametrize("error", [Mystery, ValueError])
@pytest.mark.parametrize(
    "options", [{}, {"concurrency": 2}, {"key": lambda item: item % 2}, {"batch_size": 1}]
)
def test_evidence_finds_exactly_the_bad_items(bad, error, options):
    sink = Sink(poison(*bad, error=error))
    batcher = ManualBatcher(sink, **{"batch_size": 10, **options})
    batcher.put_many(range(60))
    for later in range(60, 120):  # evidence is the sink taking another item
        batcher.advance(10)
        batcher.put(later)
    batcher.flush()
    assert sorted(dead(batcher)) == bad
    assert {letter.cause for letter in batcher.dead_letters} == {
        "overtaken" if "key" in options else "bad_item"
    }
    if "concurrency" not in options:
        key = options.get("key", lambda item: 0)
        assert sorted(sink.items, key=key) == sorted(
            (item for item in range(120) if item not in bad), key=key
        )


def test_a_lone_item_with_an_unknown_error_waits_for_evidence():
    sink = Sink(poison("odd", error=Mystery))
    batcher = ManualBatcher(sink)
    batcher.put("odd")
    batcher.advance(60)
    assert (dead(batcher), batcher.stats().health) == ([], "retrying")
    batcher.put("fine")
    batcher.advance(30)
    assert (dead(batcher), sink.items, batcher.stats().suspects) == ([], ["fine"], 1)
    batcher.put_many(["also fine", "fine again"])
    batcher.advance(0)
    assert (dead(batcher), batcher.stats().health) == (["odd"], "ok")


def test_a_bad_item_does_not_take_down_those_that_failed_only_in_an_outage():
    def fault(batch):
        return Mystery() if batcher.now < 100 else RuntimeError() if 0 in batch else None

    sink = Sink(fault)
    batcher = ManualBatcher(sink)
    batcher.put_many(range(100))
    batcher.advance(300)
    assert (dead(batcher), sorted(sink.items)) == ([0], list(range(1, 100)))
    assert batcher.stats().out_of_order <= 1


def test_a_typo_in_the_sink_costs_nothing():
    batcher, sink, _ = down_until(300, TypeError("typo"), batch_size=1)
    batcher.put_many(range(100))
    batcher.advance(400)
    assert (dead(batcher), sink.items) == ([], list(range(100)))


def test_a_typo_costs_callers_of_write_at_most_seven_items():
    batcher, sink, _ = down_until(1000, TypeError("typo"))
    for item in range(20):
        with pytest.raises(Rejected if item < 7 else StillPending):
            batcher.write(item)
    batcher.advance(60)
    sink.fault = lambda batch: None
    batcher.flush(60)
    assert (dead(batcher), sorted(sink.items)) == (list(range(7)), list(range(7, 20)))


def test_a_sure_bad_item_is_never_doubted():
    with ManualBatcher(Sink(lambda batch: BadItem("no"))) as batcher:
        batcher.put_many(range(40))
    assert dead(batcher) == list(range(40))


def test_after_a_lost_reply_the_same_batch_is_resent_before_any_split():
    errors = [TimeoutError()]
    sink = Sink(lambda batch: errors.pop() if errors else poison(2)(batch))
    with ManualBatcher(sink) as batcher:
        batcher.put_many(range(4))
    first, second = sink.calls[:2]
    assert (first, first.id, first.spans) == (second, second.id, second.spans)
    assert [identity for batch in sink.batches for identity in batch.identities()] == [
        first.identities()[item] for item in (0, 1, 3)
    ]
    assert batcher.dead_letters[0].maybe_written


def test_the_floor_never_passes_an_item_that_may_be_sent_again():
    sink = Sink(lambda batch: TimeoutError() if 3 in batch else None)
    forgotten = []
    sink.forget = forgotten.extend
    with ManualBatcher(sink, batch_size=1, retry=Retry(attempts=1)) as batcher:
        batcher.put_many(range(6))
    assert [list(call.floors.values()) for call in sink.calls] == [[0], [1], [2], [3], [3], [3]]
    assert forgotten == []
    with ManualBatcher(sink) as batcher:
        batcher.put(0)
    assert forgotten == [sink.calls[-1].spans[0].stream]


def test_too_large_shrinks_batches_which_then_grow_back():
    limit = 30
    sink = Sink(lambda batch: TooLarge() if len(batch) > limit or -1 in batch else None)
    batcher = ManualBatcher(sink, batch_size=100)
    batcher.put_many(range(1000))
    batcher.flush()
    assert sink.items == list(range(1000)) and len(sink.calls) - len(sink.batches) <= 4
    limit = 100
    batcher.put_many(range(30_000))
    batcher.flush()
    assert len(sink.batches[-2]) == 100
    batcher.put_many([1, -1, 2])
    batcher.flush()
    assert dead(batcher) == [-1]


@pytest.mark.parametrize("error", [ConnectionError("refused"), Mystery("refused")])
@pytest.mark.parametrize(("retry", "moment"), [(Retry(), 900), (Retry(attempts=2), 1)])
def test_past_the_retry_limit_a_batch_gives_way(error, retry, moment):
    batcher, sink, _ = down_until(math.inf, error, retry=retry, batch_size=3)
    batcher.put_many(range(3))
    batcher.advance(moment)
    assert [(each.item, each.cause) for each in batcher.dead_letters] == [
        (item, "gave_up") for item in range(3)
    ]
    assert "refused" in batcher.dead_letters[0].error
    sink.fault = lambda batch: None
    assert batcher.write("next") is None


def test_results_retry_only_the_unavailable_items():
    outcomes = {"a": ["A"], "b": [Unavailable(), "B"], "c": [Mystery("c is bad")]}
    sink = Sink(lambda batch: Results(outcomes[item].pop(0) for item in batch))
    with ManualBatcher(sink) as batcher:
        a, b, c = map(batcher.submit, "abc")
    assert (sink.calls, a.result(), b.result(), dead(batcher)) == ([list("abc"), ["b"]], "A", "B", ["c"])
    with pytest.raises(Rejected):
        c.result()


def test_results_of_the_wrong_length_are_not_resent():
    sink = Sink(lambda batch: Results([None]))
    with ManualBatcher(sink) as batcher:
        batcher.put_many("ab")
    assert [(each.item, each.maybe_written) for each in batcher.dead_letters] == [("a", True), ("b", True)]
    assert len(sink.calls) == 1


def http_error(status, **headers):
    error = Mystery()
    error.response = SimpleNamespace(status_code=status, headers=headers)
    return error


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (TimeoutError(), "unavailable"),
        (sqlite3.InterfaceError(), "unavailable"),
        (sqlite3.DataError(), "refusal"),
        (sqlite3.OperationalError(), "unavailable"),
        (ZeroDivisionError(), "unrecognised"),
        (Full(), "unavailable"),
        (http_error(503), "unavailable"),
        (http_error(413), "too_large"),
        (http_error(401), "broken"),
        (urllib.error.HTTPError("url", 422, "no", {}, None), "refusal"),
        (SystemExit(404), "unrecognised"),
    ],
)
def test_default_rules(error, kind):
    assert classify(error).kind == kind


def test_classify_comes_before_the_defaults_unless_it_fails():
    assert classify(OSError(), [lambda error: BadItem]).kind == "bad_item"
    assert (
        classify(Mystery(), [lambda error: None, lambda error: Unavailable(retry_after=3)]).retry_after == 3
    )
    assert classify(ConnectionError(), [lambda error: 1 / 0]).kind == "unavailable"
    assert classify(http_error(429, **{"Retry-After": "7"})).retry_after == 7


def test_a_sink_that_cannot_open_blames_no_item():
    def open_sink():
        sink.events.append("open")
        if batcher.now < 10:
            raise ValueError("bad settings")

    sink = Sink()
    sink.open = open_sink
    batcher = ManualBatcher(sink)
    batcher.put_many("ab")
    batcher.advance(5)
    assert (batcher.stats().health, sink.calls) == ("broken", [])
    batcher.advance(30)
    assert batcher.close().written == 2
    assert sink.events[-3:] == ["open", "write", "close"]


def test_an_item_stays_pending_while_its_dead_letter_cannot_be_stored():
    def store(letter):
        if broken:
            raise OSError(errno.ENOSPC, "disk full")
        letters.append(letter.item)

    broken, letters = True, []
    batcher = ManualBatcher(Sink(lambda batch: BadItem()), dead_letters=store, capacity=2)
    batcher.put_many("ab")
    with pytest.raises(Full, match="broken"):
        batcher.put("c")
    broken = False
    batcher.advance(30)
    assert (letters, batcher.stats().health) == (["a", "b"], "ok")
    broken = True
    batcher.put("d")
    with pytest.raises(Unwritten, match="cannot be stored: OSError") as caught:
        batcher.close()
    assert (caught.value.items, caught.value.stats.pending) == (["d"], 1)
    assert "disk full" in caught.value.stats.last_error


def test_close_cuts_backoff_short_and_gives_up_after_five_seconds():
    batcher, sink, _ = down_until(101, ConnectionError())
    batcher.put("a")
    batcher.advance(100)
    assert (batcher.close().written, sink.items) == (1, ["a"])
    batcher, sink, _ = down_until(math.inf, ConnectionError("gone"))
    batcher.put("a")
    batcher.advance(100)
    with pytest.raises(Unwritten):
        batcher.close()
    assert batcher.now == pytest.approx(105)
    assert [(each.cause, "gone" in each.error) for each in batcher.dead_letters] == [("shutdown", True)]


@pytest.mark.parametrize(
    ("held", "end"), [(0, "); retrying"), (1, "1 item and retrying"), (2, "2 items and retrying")]
)
def test_the_log_of_an_outage_counts_items_only_if_some_are_held(caplog, held, end):
    RateLimitedLog("rows", lambda: 0).failing("the sink", classify(ConnectionError()), held)
    assert caplog.messages[0].endswith(end)


def test_the_log_does_not_blame_the_sink_for_one_bad_item(caplog):
    batcher = ManualBatcher(Sink(lambda batch: KeyError("id") if 3 in batch else None))
    batcher.put_many(range(10))
    batcher.advance(30)
    assert dead(batcher) and "a write failed (KeyError" in caplog.text
    assert "the sink is failing" not in caplog.text and "recovered" not in caplog.text


def test_logs_tell_an_outage_once_and_never_quote_an_item(caplog):
    caplog.set_level(logging.INFO, "forebay")
    batcher, sink, _ = down_until(150, Mystery("about secret"), retry=Retry(max_delay=1), name="rows")
    batcher.put("secret")
    batcher.advance(200)
    holds = [line for line in caplog.messages if "holding 1 item" in line]
    lines = [line for line in caplog.messages if line not in holds]
    assert len(holds) == 3  # once a minute
    assert len(lines) == 4 and "the sink or an item is at fault" in lines[0]
    assert "a write is still failing" in lines[1] and "writes resumed" in lines[3]
    caplog.clear()
    sink.fault = lambda batch: BadItem("about secret")
    for _ in range(100):
        batcher.put("secret")
        batcher.flush()
    batcher.close()
    assert [(record.levelname, record.args[1]) for record in caplog.records] == [("ERROR", 1), ("ERROR", 99)]
    assert "secret" not in " ".join(lines + holds + caplog.messages)


@pytest.mark.parametrize("batch_size", [1, 10, 50])
@pytest.mark.parametrize("failures", range(1, 8))
def test_a_blip_of_unknown_errors_is_never_probed(failures, batch_size):
    sink = Sink(lambda batch: Mystery() if len(sink.calls) <= failures else None)
    with ManualBatcher(sink, batch_size=batch_size) as batcher:
        batcher.put_many(range(100))
    assert sink.items == list(range(100))


@pytest.mark.parametrize(
    ("error", "first"), [(ValueError, 0), (ValueError, 100), (ValueError, 130), (Mystery, 130)]
)
def test_a_long_run_of_bad_items_does_not_strand_the_good_ones_at_close(error, first):
    bad = range(first, first + (60 if first else 40))
    with ManualBatcher(Sink(poison(*bad, error=error)), batch_size=100) as batcher:
        batcher.put_many(range(1000))
    assert dead(batcher) == list(bad)


def test_one_oversized_item_does_not_shrink_later_batches():
    sink = Sink(poison(40, error=TooLarge))
    with ManualBatcher(sink, batch_size=100) as batcher:
        batcher.put_many(range(300))
    assert (dead(batcher), [len(batch) for batch in sink.batches[-2:]]) == ([40], [100, 100])


@given(st.lists(st.integers(0, 7), max_size=80), st.integers(1, 12), st.booleans())
def test_any_sequence_of_answers_settles_every_item_once(script, batch_size, keyed):
    def answer(batch):
        choices = [Mystery(), Mystery(), KeyError(), ConnectionError(), TooLarge(), None, Results([])]
        return [*choices, Results(BadItem() for _ in batch)][script.pop() if script else 5]

    sink = Sink(answer)
    batcher = ManualBatcher(sink, batch_size=batch_size, key=(lambda item: item % 2) if keyed else None)
    script = [each for each in script for _ in range(1 if each else 12)]  # outages outlast the quick retries
    batcher.put_many(range(30))
    stats = batcher.flush(timeout=10**6)
    assert stats.written + len(set(dead(batcher))) == stats.written + stats.dead == 30
    assert "Index" not in (stats.last_error or "")


def test_by_default_what_its_source_keeps_is_never_given_up():
    batcher, sink, _ = down_until(5000, ConnectionError())
    batcher.put_parcel(Parcel("ab", [1, 2], kept=True))
    batcher.advance(6000)
    assert sink.items == ["a", "b"]
