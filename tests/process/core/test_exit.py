"""A program that ends without `close` writes what it can, and saves and reports the rest."""

import signal

import pytest

THOUSAND = list(range(1000))


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit(7)", 7), ("raise ValueError", 1), ("raise KeyboardInterrupt", -signal.SIGINT)],
)
def test_a_script_that_puts_and_ends_delivers_everything(program, ending, status):
    program.run(
        f"""
        events = Batcher(Closing(), max_wait=NEVER, batch_size=300)
        events.put_many(range(1000))
        {ending}
        """,
        status=status,
    )
    assert program.written == [*THOUSAND, "closed"]
    assert "forebay" not in program.stderr


def test_what_cannot_be_written_is_saved_and_reported(program):
    program.run("""
        import logging

        logging.disable()
        give_up_sooner()
        events = Batcher(down, name="events")
        events.put_many(range(1000))
    """)
    assert program.saved("events") == THOUSAND
    assert "1000 items unwritten" in program.stderr
    assert "forebay dead list" in program.stderr


def test_with_dir_what_is_left_waits_for_the_next_start(program):
    source = """
        give_up_sooner()
        events = Batcher(globals()[sys.argv[1]], name="events", dir="spool")
        events.put(sys.argv[1])
    """
    program.run(source, "down")
    assert "left 1 items" in program.stderr
    program.run(source, "record")
    assert program.written == ["down", "record"]


@pytest.mark.parametrize(
    ("first_put", "sink"),
    [("before", "down"), ("at exit", "record"), ("at exit", "record_async"), ("at exit", "down")],
)
def test_exit_needs_no_new_thread(program, first_put, sink):
    program.run(
        """
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        async def record_async(batch):
            record(batch)

        give_up_sooner()
        events = Batcher(globals()[sys.argv[1]], name="events", max_wait=NEVER)
        if sys.argv[2] == "before":
            events.put_many(range(1000))
        else:
            atexit.register(events.put_many, range(1000))
        threading.Thread.start = refuse
        """,
        sink,
        first_put,
    )
    assert (program.saved("events") if sink == "down" else program.written) == THOUSAND


def test_threads_and_exit_hooks_can_still_put(program):
    program.run(
        """
        import atexit, threading
        from helpers import *

        atexit.register(lambda: events.put("hook from before the import"))
        from forebay import Batcher

        atexit.register(lambda: events.put("hook from after the import"))
        events = Batcher(Closing(), max_wait=NEVER)
        events.put("main")
        threading.Thread(target=lambda: (threading.main_thread().join(), events.put("thread"))).start()
        """,
        prelude="",
    )
    late = ["thread", "hook from after the import", "hook from before the import"]
    assert program.written == ["main", *late, "closed"]
    assert program.stderr == ""


def test_an_exit_hook_can_be_the_first_to_import_forebay(program):
    program.run(
        """
        import atexit
        from helpers import *

        @atexit.register
        def goodbye():
            global events
            from forebay import Batcher

            events = Batcher(record, max_wait=NEVER)
            events.put("goodbye")
        """,
        prelude="",
    )
    assert program.written == ["goodbye"]


def test_a_destructor_can_put_as_the_interpreter_is_torn_down(program):
    program.run("""
        class Last:
            def __init__(self):
                self.events = Batcher(record, max_wait=NEVER)

            def __del__(self):
                self.events.put("last")

        last = Last()
    """)
    assert program.written == ["last"]


def test_an_async_sink_can_look_up_a_name_at_exit(program):
    program.run("""
        import asyncio

        async def sink(batch):
            await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 80)
            record(batch)

        events = Batcher(sink, max_wait=NEVER)
        events.put("a")
    """)
    assert program.written == ["a"]


@pytest.mark.parametrize("order", ["0123", "2031"])
def test_batchers_that_feed_one_another_deliver_whatever_order_they_were_made_in(program, order):
    program.run(
        """
        def sink_for(place):
            return record if place == 3 else lambda batch: chain[place + 1].put_many(batch)

        chain = {}
        for place in map(int, sys.argv[1]):
            chain[place] = Batcher(sink_for(place), name=f"link{place}", max_wait=NEVER)
            chain[place].start()
        chain[0].put_many(range(1000))
        """,
        order,
    )
    assert program.written == THOUSAND
    assert program.stderr == ""


def test_dead_letters_and_a_sinks_last_words_can_go_to_another_batcher(program):
    program.run("""
        class Summing:
            def __call__(self, batch):
                pass

            def close(self):
                spare.put("total")

        give_up_sooner()
        failing = Batcher(down, dead_letters=lambda letter: spare.put(letter.item))
        spare = Batcher(record, max_wait=NEVER)
        summing = Batcher(Summing())
        spare.put("first")
        summing.put(1)
        failing.put("dead")
    """)
    assert program.written == ["first", "dead", "total"]


def test_dead_letters_that_go_to_a_batcher_which_also_fails_are_saved_by_it(program):
    program.run("""
        give_up_sooner()
        spare = Batcher(down, name="spare")
        failing = Batcher(down, dead_letters=lambda letter: spare.put(letter.item))
        spare.put("own")
        failing.put("dead")
    """)
    assert program.saved("spare") == ["own", "dead"]


def test_a_daemon_thread_that_never_stops_putting_does_not_hold_up_the_exit(program):
    program.run("""
        import itertools

        def produce():
            try:
                for number in itertools.count():
                    events.put(number)
            except Closed:
                pass

        events = Batcher(record)
        threading.Thread(target=produce, daemon=True).start()
        wait_for(lambda: events.stats().written)
    """)
    assert program.written == list(range(len(program.written)))
    assert program.stderr == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_the_wait_for_a_hung_sink_saves_the_items(program, number):
    program.start("""
        from forebay.model.deadlines import DEADLINES

        DEADLINES.after_interrupt = 0.05
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        events = Batcher(hang, name="events", max_wait=NEVER)
        events.put_many(range(10))
    """)
    program.signal_when("hung", number)
    program.wait()
    assert program.saved("events") == list(range(10))


@pytest.mark.parametrize("sink", ["record", "record_async", "down_async", "hang_async"])
def test_an_event_loop_that_ends_without_close_loses_nothing(program, sink):
    program.run(
        """
        import asyncio
        from forebay.model.deadlines import DEADLINES

        async def record_async(batch):
            await asyncio.sleep(0.01)
            record(batch)

        async def down_async(batch):
            down(batch)

        async def hang_async(batch):
            await asyncio.sleep(NEVER)

        DEADLINES.after_loop = 30 if "record" in sys.argv[1] else 0.05
        events = AsyncBatcher(globals()[sys.argv[1]], name="events", max_wait=NEVER, batch_size=30)
        for first in (0, 50):
            asyncio.run(events.put_many(range(first, first + 50)))
        """,
        sink,
    )
    if "record" in sink:
        assert program.written == list(range(100))
    else:
        assert program.saved("events") == list(range(100))
    assert ("100 items unwritten" in program.stderr) == ("record" not in sink)
    assert program.stderr == "" or sink != "record"
    assert "Traceback" not in program.stderr and "Warning" not in program.stderr
