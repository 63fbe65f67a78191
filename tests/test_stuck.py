import threading
from types import SimpleNamespace

import pytest

from forebay import Unavailable
from forebay.waiting import stuck


@pytest.fixture
def clock(monkeypatch):
    """Stands for the stop event too, so that a backoff moves the time on."""
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.wait = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(stuck, "time", clock)
    return clock


def down_until(clock, seconds):
    def call():
        if clock.now < seconds:
            raise Unavailable("down")
        return "up"

    return call


def test_a_stall_is_timed_from_the_last_progress_and_not_while_idle():
    stall = stuck.Stall()
    progress = [0, 0, 0, 1, 1, None, None, 1]
    assert [stall.seconds(each, now) for now, each in enumerate(progress)] == [0, 1, 2, 0, 1, 0, 0, 0]


@pytest.mark.parametrize(("limit", "seconds"), [(None, 15), (0, 0), (60, 60)])
def test_a_server_that_never_answers_is_given_up_at_the_limit(clock, limit, seconds):
    with pytest.raises(Unavailable):
        stuck.Outage(limit).call(down_until(clock, 1000), clock)
    assert clock.now == pytest.approx(seconds)


def test_a_server_that_has_answered_is_waited_for_until_a_stop(clock):
    outage, stop = stuck.Outage(), threading.Event()
    assert outage.call(down_until(clock, 5), clock) == "up"
    assert outage.call(down_until(clock, 1000), clock) == "up"
    stop.set()
    with pytest.raises(Unavailable):
        outage.call(down_until(clock, 2000), stop)
