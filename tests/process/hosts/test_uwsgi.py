"""uWSGI forks without running Python's fork hooks, and handles signals in C."""

import re
import signal
import sys
from pathlib import Path

import pytest

from forebay import Batcher, DeadLetters
from tests import needs

READY = "(accepting)..."
"""uWSGI logs this as it runs a worker's hook."""


def serve(host, *options, **settings):
    place = "--http-socket", host.address, "--virtualenv", sys.prefix, "--module", "wsgi_app", "--need-app"
    graceful = "--hook-master-start", "unix_signal:15 gracefully_kill_them_all"
    workers = "--master", "--processes", 2, "--hook-accepting", "print:"
    host.serve(needs.program("uwsgi"), *place, *graceful, *workers, *options, **settings)
    host.wait_for_workers(2, READY)


@pytest.mark.parametrize("sink", ["function", "built-in"])
def test_prefork_workers_deliver_and_so_does_the_master_which_runs_no_exit_hook(host, sink):
    serve(host, SINK=sink, PUT_AT_IMPORT="yes")
    host.send(range(100))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(100, *((number, host.process.pid) for number in range(-40, 0)))


@pytest.mark.parametrize("settings", [{}, {"DIR": "spool"}, {"SINK": "connected"}], ids=str)
def test_where_it_must_the_master_forks_with_no_thread_of_ours(host, settings):
    """With one, a worker on Python 3.14 crashes when it collects garbage or waits for a lock."""
    serve(host, PUT_AT_IMPORT="yes", AS_ON_3_14="yes", **settings)
    host.send(range(20))
    assert all(host.get("/?locks") for _ in range(4)), host.log
    assert "threads after import: 1\n" in host.log
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(20, *((number, host.process.pid) for number in range(-40, 0)))


@pytest.mark.parametrize("settings", [{}, {"AS_ON_3_14": "yes"}], ids=str)
def test_the_master_writes_what_one_batcher_hands_to_another(host, settings):
    serve(host, PUT_AT_IMPORT="yes", SINK="chained", **settings)
    assert host.rows() == [(number, host.process.pid) for number in range(-40, 0)]


@pytest.mark.parametrize("settings", [{}, {"AS_ON_3_14": "yes"}, {"HANG": "yes"}], ids=str)
def test_the_master_saves_what_the_sink_does_not_take_and_workers_start(host, settings, forebay_home):
    serve(host, SINK="down in master", **settings)
    host.send(range(10))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(10)
    letters = list(DeadLetters(forebay_home / "events"))
    assert sorted(letter.item["id"] for letter in letters) == list(range(-40, 0))
    assert [letter.item["id"] for letter in letters if letter.maybe_written] == [-5] * ("HANG" in settings)


def test_a_put_in_the_master_returns_only_when_our_thread_is_asleep(host):
    """A worker hangs if it is forked while a thread is asking for the GIL."""
    serve(host, SINK="flaky")
    assert host.log.index("recovered") < host.log.index("threads after import")


def test_with_dir_the_master_leaves_there_what_the_sink_does_not_take(host):
    serve(host, SINK="down in master", AS_ON_3_14="yes", DIR="spool")
    host.send(range(10))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(10)
    left = []
    with Batcher(left.extend, name="events", dir=host.folder / "spool"):
        pass
    assert sorted(row["id"] for row in left) == list(range(-40, 0))


@pytest.mark.parametrize("options", [["--lazy-apps"], ["--threads", 2]], ids=["lazy", "threads"])
def test_workers_deliver_on_a_graceful_stop(host, options):
    serve(host, *options)
    host.send(range(100))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(100)


def test_recycled_workers_deliver(host):
    serve(host, "--max-requests", 20, "--min-worker-lifetime", 0)
    host.send(range(60))
    host.wait_for_workers(2, READY, max_requests=20)
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(60)
    assert len({pid for _, pid in host.acknowledged}) > 2


def test_a_worker_that_is_told_to_stop_while_it_drains_finishes_first(host):
    serve(host, SINK="signalled")
    host.send(range(10))
    assert host.stop() == 0
    host.assert_none_lost_or_doubled(10)


def test_only_the_main_thread_takes_the_signal_to_stop(host):
    """Its handler drains on the thread that takes it, and the batcher's own cannot wait for itself."""

    def takers():
        blocked = (re.search(r"SigBlk:\s*(\w+)", path.read_text())[1] for path in threads.glob("*/status"))
        return sorted(not int(mask, 16) >> (signal.SIGHUP - 1) & 1 for mask in blocked)

    if not Path("/proc/self").exists():
        needs.missing("/proc")
    serve(host)
    host.send([0])
    threads = Path(f"/proc/{host.acknowledged[0][1]}/task")
    host.wait_until(lambda: takers() == [False, True], "the batcher's thread to block it")
