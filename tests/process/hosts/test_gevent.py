import signal

import pytest

from tests import needs
from tests.process.program import PRELUDE

PATCH = "import gevent.monkey; gevent.monkey.patch_all()\n"
MAKE = """
def slow(batch):
    time.sleep(0.02)
    record(batch)

events = Batcher(slow, name="events", max_wait=NEVER, batch_size=50, capacity=100, dir=sys.argv[1] or None)
"""
PRELUDES = {"before import": PATCH + PRELUDE + MAKE, "after construction": PRELUDE + MAKE + PATCH}


@pytest.fixture(params=PRELUDES)
def prelude(request):
    needs.module("gevent")
    return PRELUDES[request.param]


@pytest.mark.parametrize("folder", ["", "spool"])
def test_items_arrive_and_other_greenlets_keep_running(program, prelude, folder):
    program.run(
        """
        def produce(first):
            for number in range(first, first + 100):
                events.put(number)

        def sink_is_stuck_until_another_greenlet_runs(batch):
            released.wait()

        gevent.joinall([gevent.spawn(produce, first) for first in range(0, 500, 100)], raise_error=True)
        assert events.flush().written == 500
        with Batcher(sink_is_stuck_until_another_greenlet_runs, capacity=1) as tight:
            for wait in (lambda: tight.put(2), tight.flush, lambda: tight.write(3)):
                released = threading.Event()
                tight.put(1)
                gevent.spawn_later(0.01, released.set)
                wait()
                tight.flush()
        events.put(500)
        """,
        folder,
        prelude=prelude,
    )
    assert sorted(program.written) == list(range(501))
    assert program.stderr == ""


def test_sigterm_drains(program, prelude):
    program.start("events.put_many(range(10)); ready(); gevent.sleep(NEVER)", "", prelude=prelude)
    program.signal_when("ready")
    program.wait(-signal.SIGTERM)
    assert program.written == list(range(10))
    assert program.stderr == ""


def test_sigterm_saves_though_a_greenlet_never_yields(program, prelude):
    program.start(
        """
        from forebay.model.deadlines import DEADLINES

        DEADLINES.sigterm_writing = DEADLINES.failing_sink = 0.1
        events.put_many(range(10))
        ready()
        while True:
            pass
        """,
        "",
        prelude=prelude,
    )
    program.signal_when("ready")
    program.wait(-signal.SIGTERM)
    assert program.saved("events") == list(range(10))


@pytest.mark.parametrize("state", ["queued", "in flight"])
def test_the_parents_worker_does_not_run_on_in_a_child(program, prelude, state):
    program.run(
        """
        events.put_many(range(10 if sys.argv[2] == "queued" else 50))
        while sys.argv[2] == "in flight" and not events.stats().in_flight:
            time.sleep(0)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            events.write(1000)
        """,
        "",
        state,
        prelude=prelude,
    )
    assert sorted(program.written) == [*range(10 if state == "queued" else 50), 1000]
    assert program.stderr == ""


def test_starting_a_subprocess_does_not_wait_for_the_sink(program):
    needs.module("gevent")
    program.run(
        """
        import subprocess
        import forebay.process.gevent

        forebay.process.gevent.FORK_PATIENCE = NEVER
        inside, done = threading.Event(), threading.Event()
        with Batcher(lambda batch: (inside.set(), done.wait(), record(batch)), max_wait=0) as events:
            events.put(1)
            inside.wait()
            subprocess.run(["true"], check=True)
            done.set()
        """,
        prelude=PATCH + PRELUDE,
    )
    assert program.written == [1]


def test_a_worker_that_started_before_the_patch_goes_on(program):
    needs.module("gevent")
    program.run(
        "events.write(0)\n" + PATCH + "gevent.sleep(0); events.write(1); events.put(2)",
        "",
        prelude=PRELUDE + MAKE,
    )
    assert program.written == [0, 1, 2]
