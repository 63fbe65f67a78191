"""SIGTERM and SIGHUP drain, and then kill as they would have. Nobody else's handler is displaced."""

import os
import signal
import time

import pytest

from tests.process.program import as_process_1

KILLED = -signal.SIGTERM
EACH_SIGNAL = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
PUT_LOOP = """
import itertools

def put_for_ever(put):
    for number in itertools.count():
        put(number)
        note("accepted", number)
        if number == 700:
            ready()
"""


def assert_all_accepted_were_written(program):
    """The signal may come between a put and the note of it."""
    written, accepted = program.written, program.notes("accepted")
    assert written == list(range(len(written)))
    assert len(written) - len(accepted) in (0, 1)


@EACH_SIGNAL
def test_a_signal_drains_and_the_process_dies_by_it(program, number):
    program.start("""
        events = Batcher(Closing(), max_wait=NEVER)
        thread = threading.Thread(target=events.put_many, args=(range(100),))
        thread.start()
        thread.join()
        idle()
    """)
    program.signal_when("ready", number)
    program.wait(-number)
    assert program.written == [*range(100), "closed"]
    assert program.stderr == ""


@pytest.mark.parametrize("options", ["", "dir='spool'", "capacity=10"])
def test_sigterm_stops_a_put_loop_quietly(program, options):
    program.start(PUT_LOOP + f"put_for_ever(Batcher(record, {options}).put)")
    program.signal_when("ready")
    program.wait(KILLED)
    assert_all_accepted_were_written(program)
    assert program.stderr == ""


@pytest.mark.parametrize(
    "put", ["await events.put(number)", "events.put_nowait(number)", "plain.put(number)"]
)
def test_sigterm_leaves_the_loop_running_for_an_async_sink(program, put):
    program.start(f"""
        import asyncio, itertools

        async def sink(batch):
            await asyncio.sleep(0.05)
            record(batch)

        events, plain = AsyncBatcher(sink, name="events", max_wait=NEVER), Batcher(record)

        async def main():
            await events.put("first")
            for number in itertools.count():
                {put}
                note("accepted", number)
                ready()
                await asyncio.sleep(0.001)

        asyncio.run(main())
    """)
    program.signal_when("ready")
    program.wait(KILLED)
    # `put_nowait` cannot be held, so in the end it raises `Closed`, and this program lets that end its loop.
    saved = program.saved("events") if "nowait" in put and "dead letters" in program.stderr else []
    assert "first" in program.written
    assert set(program.notes("accepted")) <= {*program.written, *saved}


def test_sigterm_saves_within_8_seconds_whatever_hangs(program):
    program.start("""
        class HangsOnClose(Closing):
            def close(self):
                hang([])

        batchers = [
            Batcher(hang, name="hung"),
            Batcher(down, name="down"),
            Batcher(hang, name="spooled", dir="spool"),
            Batcher(HangsOnClose(), max_wait=NEVER),
            Batcher(down, name="unsaved", dead_letters=hang),
        ]
        for batcher in batchers:
            batcher.put_many(range(100))
        idle()
    """)
    program.signal_when("ready")
    began = time.monotonic()
    program.process.send_signal(signal.SIGTERM)  # a second one changes nothing
    program.wait(KILLED)
    assert time.monotonic() - began < 10, "the process must be dead before the usual SIGKILL"
    assert program.saved("hung") == program.saved("down") == program.written == list(range(100))
    assert "'spooled' left 100 items" in program.stderr
    assert "'unsaved' closed with 100 items unwritten, and 100 could not be saved" in program.stderr


def test_an_ignored_sighup_stays_ignored(program):
    program.run("""
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        events = Batcher(record, max_wait=NEVER)
        events.put("a")
        signal.raise_signal(signal.SIGHUP)
        events.put("b")
    """)
    assert program.written == ["a", "b"]


def test_closing_the_terminal_saves_though_nothing_can_be_printed(program):
    program.run("""
        import pty

        child, terminal = pty.fork()
        if not child:
            give_up_sooner()
            batchers = [Batcher(down, name=name, max_wait=NEVER) for name in ("first", "second")]
            for batcher in batchers:
                batcher.put_many(range(100))
            while True:
                print("working", flush=True)
        os.read(terminal, 1)
        os.close(terminal)
        assert os.waitpid(child, 0)[1] == signal.SIGHUP
    """)
    assert program.saved("first") == program.saved("second") == list(range(100))


@EACH_SIGNAL
def test_a_batcher_that_only_another_thread_ever_touches_is_drained(program, number):
    program.start(
        """
        import os, signal, threading
        from helpers import *

        def work():
            from forebay import Batcher

            events = Batcher(record, max_wait=NEVER)
            events.put("a")
            if not (child := os.fork()):
                signal.raise_signal(signal.SIGTERM)  # which must not reach the parent
                os._exit(1)
            assert os.waitpid(child, 0)[1] == signal.SIGTERM
            events.put("b")
            idle()

        threading.Thread(target=work).start()
        """,
        prelude="",
    )
    program.signal_when("ready", number)
    program.wait(-number)
    assert program.written == ["a", "b"]
    assert program.stderr == ""


@EACH_SIGNAL
def test_a_later_handler_that_restores_ours_and_signals_again_dies_after_the_drain(program, number):
    program.start(
        """
        def mine(number, frame):
            note("handled", "now")
            signal.signal(number, earlier)
            os.kill(os.getpid(), number)

        events = Batcher(Closing(), max_wait=NEVER)
        earlier = signal.signal(int(sys.argv[1]), mine)
        events.put("a")
        idle()
        """,
        int(number),
    )
    program.signal_when("ready", number)
    program.wait(-number)
    assert (program.written, program.notes("handled")) == (["a", "closed"], ["now"])


def test_a_program_that_ends_during_the_drain_still_dies_by_the_signal(program):
    program.run(
        """
        def sink(batch):
            wait_for(lambda: ending)
            time.sleep(0.1)
            record(batch)

        ending = False
        events = Batcher(sink, max_wait=NEVER)
        events.put("a")
        signal.raise_signal(signal.SIGTERM)
        ending = True
        """,
        status=KILLED,
    )
    assert program.written == ["a"]


def test_sigterm_ends_process_1(program):
    program.start("events = Batcher(record, max_wait=NEVER); events.put('a'); idle()", wrapper=as_process_1())
    program.wait_for("ready")
    assert program.notes_by_pid("ready")[0][0] == 1
    os.killpg(program.process.pid, signal.SIGTERM)  # unshare itself ignores it, and passes on the status
    program.wait(128 + signal.SIGTERM)
    assert program.written == ["a"]


def test_importing_changes_no_handler_and_closing_restores_the_default(program):
    program.run(
        """
        import signal

        def handlers():
            return [signal.getsignal(number) for number in signal.valid_signals()]

        before = handlers()
        from forebay import Batcher

        assert handlers() == before
        with Batcher(len, handle_sigterm=False) as events:
            events.put(1)
            assert handlers() == before
        with Batcher(len), Batcher(len) as second:
            second.close()
            assert handlers() != before
        assert handlers() == before
        """,
        prelude="",
    )


@pytest.mark.parametrize("when", ["before", "after"])
def test_another_handler_is_never_displaced(program, when):
    program.run(
        """
        def mine(number, frame):
            if callable(earlier):
                earlier(number, frame)
            note("handled", "now")

        if sys.argv[1] == "before":
            earlier = signal.signal(signal.SIGTERM, mine)
        events = Batcher(record)
        if sys.argv[1] == "after":
            earlier = signal.signal(signal.SIGTERM, mine)
        events.put("a")
        signal.raise_signal(signal.SIGTERM)
        events.put("b")
        events.close()
        signal.raise_signal(signal.SIGTERM)
        """,
        when,
    )
    assert program.notes("handled") == ["now", "now"]
    assert program.written == ["a", "b"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_handler_that_was_set_in_c_is_never_displaced(program, when):
    program.run(
        """
        import faulthandler

        if sys.argv[1] == "before":
            faulthandler.register(signal.SIGTERM, all_threads=False)
        events = Batcher(record)
        if sys.argv[1] == "after":
            faulthandler.register(signal.SIGTERM, all_threads=False)
        events.put("a")
        signal.raise_signal(signal.SIGTERM)
        events.close()
        signal.raise_signal(signal.SIGTERM)
        """,
        when,
    )
    assert program.stderr.count("most recent call first") == 2


@pytest.mark.parametrize("options", ["", "dir='spool'"])
@pytest.mark.parametrize("handling", ["events.close()", "sys.exit()"])
def test_a_users_handler_can_close_or_exit_in_the_middle_of_a_put(program, handling, options):
    source = f"""
events = Batcher(record, {options})
signal.signal(signal.SIGTERM, lambda *_: {handling})
try:
    put_for_ever(events.put)
except Closed:
    pass
"""
    program.start(PUT_LOOP + source)
    program.signal_when("ready")
    program.wait()
    assert_all_accepted_were_written(program)
    assert program.stderr == ""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("os._exit(3)", 3),
        ("signal.signal(number, signal.SIG_DFL); os.kill(os.getpid(), number)", KILLED),
        ("os.kill(os.getpid(), 0)", 0),
    ],
    ids=["exit", "_exit", "kill", "return"],
)
def test_a_users_handler_can_close_and_end_the_process_while_the_lock_is_held(program, ending, status):
    program.run(
        f"""
        def handle(number, frame):
            events.close()
            {ending}

        events = Batcher(Closing(), max_wait=NEVER)
        signal.signal(signal.SIGTERM, handle)
        events.put_many(range(100))
        events._engine.core.run(signal.raise_signal, signal.SIGTERM)
        assert sys.getprofile() is None
        """,
        status=status,
    )
    assert program.written == [*range(100), "closed"]


def test_sigterm_works_on_a_python_without_ctypes(program):
    program.start(
        """
        import sys

        sys.modules["_ctypes"] = None
        from forebay import Batcher
        from helpers import *

        events = Batcher(record, max_wait=NEVER)
        events.put("a")
        idle()
        """,
        prelude="",
    )
    program.signal_when("ready")
    program.wait(KILLED)
    assert program.written == ["a"]
    assert program.stderr == ""
