"""Each item is written once, by the process that accepted it."""

import signal

import pytest

START_METHODS = ["fork", "forkserver", "spawn"]


def test_put_before_fork_and_put_in_child_each_arrive_once(program):
    program.run("""
        events = Batcher(record, max_wait=NEVER)
        for number in range(100):
            events.put(number)
        assert events._state.window is not None, "the lock-free path must be open for this test"
        note("accepted", *range(100))
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            events.put("parent")
            note("accepted", "parent")
        else:
            events.put("child")
            note("accepted", "child")
            assert events.stats().accepted == 1
    """)
    assert len(program.written) == 102
    assert set(program.notes_by_pid("written")) == set(program.notes_by_pid("accepted"))
    assert program.stderr == ""


def test_a_child_that_never_puts_leaves_the_parents_items_and_sink_alone(program):
    program.run("""
        with Batcher(Closing(), max_wait=NEVER) as events:
            events.put("a")
            if not (child := os.fork()):
                assert events.flush().accepted == 0
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
    """)
    assert program.notes_by_pid("written") == [(program.process.pid, "a"), (program.process.pid, "closed")]


def test_each_process_opens_and_closes_its_own_connection(program):
    program.run("""
        class Sink:
            def open(self):
                self.connection = os.getpid()
                note("calls", "open")

            def __call__(self, batch):
                assert self.connection == os.getpid()
                note("calls", "write")

            def close(self):
                assert self.connection == os.getpid()
                note("calls", "close")

        events = Batcher(Sink())
        for generation in range(3):
            events.write(generation)
            if generation < 2 and (child := os.fork()):
                assert os.waitpid(child, 0)[1] == 0
                break
    """)
    calls = {}
    for pid, call in program.notes_by_pid("calls"):
        calls.setdefault(pid, []).append(call)
    assert list(calls.values()) == [["open", "write", "close"]] * 3


@pytest.mark.parametrize("place", ["lock", "sink"])
def test_fork_while_another_thread_holds_the_lock_or_is_in_the_sink(program, place):
    program.run(
        """
        parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

        def stay():
            inside.set()
            forked.wait()

        def sink(batch):
            if sys.argv[1] == "sink" and os.getpid() == parent:
                stay()
            record(batch)

        events = Batcher(sink, max_wait=0)
        events.put("parent")
        if sys.argv[1] == "lock":
            threading.Thread(target=events._engine.core.run, args=(stay,)).start()
        inside.wait()
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            forked.set()
        else:
            events.put("child")
            assert events.flush().written == 1
        """,
        place,
    )
    assert sorted(program.written) == ["child", "parent"]


def test_a_fork_that_runs_no_hooks_is_noticed(program):
    """The worker waits on a pipe, since Python 3.14 can crash in a child that inherits a wait for a lock."""
    program.run("""
        import ctypes

        def sink(batch):
            if batch == ["in flight"]:
                inside.set()
                os.read(held, 1)
            record(batch)

        inside, (held, release) = threading.Event(), os.pipe()
        events = Batcher(sink, batch_size=1, key=len)
        events.put_many(["in flight", "queued"])
        inside.wait()
        time.sleep(0.05)  # without Python's hooks, no other thread may be asking for the GIL
        if child := ctypes.PyDLL(None).fork():
            assert os.waitpid(child, 0)[1] == 0
            os.write(release, b"!")
        else:
            events.put("child")
            events.close()
            os._exit(0)
    """)
    assert program.written == ["child", "in flight", "queued"]


@pytest.mark.parametrize("first_to_die", ["parent", "child"])
def test_dir_across_fork_replays_only_the_items_of_the_process_that_died(program, first_to_die):
    program.run(
        """
        def first():
            events = Batcher(record, dir="spool", name="events", max_wait=NEVER)
            events.put("parent")
            role = "parent" if os.fork() else "child"
            if role == "child":
                events.put("child")
            note(role, "ready")
            wait_for(lambda: os.path.exists("child.notes"))
            if role == sys.argv[1]:
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for(lambda: os.path.exists("written.notes"))
            events.close()
            note("closed", role)
            os._exit(0)

        if not os.fork():
            first()
        wait_for(lambda: os.path.exists("child.notes"))
        while not os.path.exists("closed.notes"):
            with Batcher(record, dir="spool", name="events") as events:
                events.flush()
            time.sleep(0.02)
        with Batcher(record, dir="spool", name="events") as events:
            assert events.stats().recovered == 0
        """,
        first_to_die,
    )
    assert sorted(program.written) == ["child", "parent"]


@pytest.mark.parametrize("method", START_METHODS)
def test_multiprocessing_children_have_delivered_when_they_are_joined(program, method):
    program.run(
        """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def slow(batch):
            time.sleep(0.05)
            record(batch)

        events = Batcher(slow, max_wait=NEVER)

        def put(item):
            events.put(item)

        def put_and_raise():
            put("raised")
            raise SystemExit(3)

        def put_late():
            def late():
                threading.main_thread().join()
                put("thread")

            threading.Thread(target=late).start()

        def count():
            with open("written.notes") as file:
                note("counts", len(file.readlines()))

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            put("parent")
            children = [context.Process(target=target) for target in (put_and_raise, put_late)]
            for child in children:
                child.start()
            for child in children:
                child.join()
            assert [child.exitcode for child in children] == [3, 0]
            count()
            with context.Pool(2) as pool:  # it ends its workers with SIGTERM
                pool.map(put, range(10), chunksize=1)
            count()
            with ProcessPoolExecutor(1, mp_context=context) as executor:
                list(executor.map(put, range(10, 20)))
            count()
        """,
        method,
    )
    assert program.notes("counts") == [2, 12, 22]
    assert sorted(program.written, key=str) == sorted(["parent", "raised", "thread", *range(20)], key=str)
    assert program.stderr == ""


def test_a_child_that_is_the_first_to_import_forebay_delivers(program):
    program.run(
        """
        import multiprocessing, threading
        from helpers import *

        def put(item):
            global events
            from forebay import Batcher

            events = Batcher(record, max_wait=NEVER)
            events.put(item)

        def put_late(item):
            threading.Thread(target=lambda: (threading.main_thread().join(), put(item))).start()

        for target in (put, put_late):
            child = multiprocessing.get_context("fork").Process(target=target, args=(target.__name__,))
            child.start()
            child.join()
        """,
        prelude="",
    )
    assert program.written == ["put", "put_late"]


def test_a_forked_child_saves_what_it_and_its_threads_put_and_cannot_write(program):
    program.run("""
        import multiprocessing

        give_up_sooner()
        events = Batcher(down, name="events")

        def work():
            events.put("main")
            threading.Thread(target=lambda: (threading.main_thread().join(), events.put("thread"))).start()

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
    """)
    assert program.saved("events") == ["main", "thread"]


def test_terminate_ends_a_child_that_has_only_just_been_forked(program):
    program.run("""
        import multiprocessing

        events = Batcher(record)
        events.put("parent")
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(NEVER,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
    """)
    assert program.written == ["parent"]


@pytest.mark.parametrize("use", ["never", "main thread", "other thread"])
def test_terminate_ends_a_child_whose_main_thread_does_not_wake(program, use):
    """As happens to a few workers in a hundred when a pool ends."""
    program.run(
        """
        import multiprocessing

        events = Batcher(record, max_wait=NEVER)

        def work():
            if sys.argv[1] == "main thread":
                events.put("child")
            elif sys.argv[1] == "other thread":
                thread = threading.Thread(target=events.put, args=("child",))
                thread.start()
                thread.join()
            threading.Thread(target=time.sleep, args=(NEVER,)).start()
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            ready()
            time.sleep(NEVER)

        events.put("parent")
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        wait_for(lambda: os.path.exists("ready.notes"))
        time.sleep(0.05)
        child.terminate()
        child.join()
        note("status", -child.exitcode)
        """,
        use,
    )
    assert program.notes("status") == [signal.SIGTERM]
    assert program.written == (["parent"] if use == "never" else ["child", "parent"])


def test_sigterm_to_a_grandchild_does_not_reach_the_child(program):
    program.run("""
        import multiprocessing

        events = Batcher(record, max_wait=NEVER)

        def work():
            events.put("child")
            if not (grandchild := os.fork()):
                events.put("grandchild")
                signal.raise_signal(signal.SIGTERM)
                idle()
            assert os.waitpid(grandchild, 0)[1] == signal.SIGTERM
            events.put("child again")

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == 0
    """)
    assert program.written == ["grandchild", "child", "child again"]


def test_an_async_batcher_moves_to_the_childs_loop(program):
    program.run("""
        import asyncio

        async def sink(batch):
            record(batch)

        events = AsyncBatcher(sink, max_wait=NEVER)

        async def in_child():
            await events.put("child")
            await events.flush()

        async def main():
            import multiprocessing

            await events.put("parent")
            child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(in_child()))
            child.start()
            child.join()
            await events.close()

        asyncio.run(main())
    """)
    assert program.written == ["child", "parent"]
    assert program.stderr == ""
