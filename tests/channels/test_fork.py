"""A forked child starts empty, and the parent keeps what it had."""

import subprocess
import sys
import textwrap

import pytest

PREAMBLE = """
import os, signal, threading, traceback, warnings
from forebay import BoundedExecutor, Closed
from forebay.channels import Empty, bounded, broadcast, oneshot, watch

warnings.simplefilter("ignore", DeprecationWarning)  # of a fork with threads
gate = threading.Event()

def in_child(check):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(10)  # ends a child that hangs
    try:
        check()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def raises(kind, call, *args):
    try:
        call(*args)
    except kind:
        return True

def in_thread(call, *args):
    thread = threading.Thread(target=call, args=args, daemon=True)
    thread.start()
    return thread

def hold(lock):
    held = threading.Event()
    def holding():
        with lock:
            held.set()
            gate.wait()
    in_thread(holding)
    held.wait()

def until(condition):
    while not condition():
        gate.wait(0.001)
"""


def run(script):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize("kind", ["bounded(4)", "broadcast(4)", "watch(0)", "oneshot()"])
def test_a_lock_that_another_thread_held_does_not_hang_the_child(kind):
    run(f"""
        sender, receiver = {kind}
        hold(sender._channel.lock.lock)

        @in_child
        def _():
            sender.send(1)
            assert receiver.recv() == 1
    """)


@pytest.mark.parametrize("kind", ["bounded(1)", "broadcast(1)"])
def test_the_backlog_stays_with_the_parent(kind):
    said = run(f"""
        class Job:
            def __del__(self):
                print("collected", flush=True)

        sender, receiver = {kind}
        sender.send(Job())

        @in_child
        def _():
            assert raises(Empty, receiver.recv_nowait)
            assert (receiver.stats().length, receiver.stats().high_watermark) == (0, 0)
            sender.send_nowait("mine")
            assert receiver.recv() == "mine"

        print("parent", flush=True)
        assert isinstance(receiver.recv_nowait(), Job)
    """)
    assert said[0] == "parent"


def test_a_watch_keeps_its_value_and_a_oneshot_gives_its_own_to_the_parent():
    run("""
        setter, setting = watch("old")
        setter.send("new")
        reply, answer = oneshot()
        reply.send(42)

        @in_child
        def _():
            assert setting.changed_nowait() == "new"
            assert raises(Closed, answer.recv)

        assert answer.recv_nowait() == 42
    """)


def test_the_parents_waiters_and_permits_have_no_claim_in_the_child():
    run("""
        sender, receiver = bounded(1)
        permit = sender.reserve()
        threads = [in_thread(receiver.recv), in_thread(sender.send, "parent's")]
        until(lambda: sender.stats().blocked_receivers and sender.stats().blocked_senders)

        @in_child
        def _():
            sender.send_nowait("mine")
            assert receiver.recv_nowait() == "mine"

        permit.close()
        for thread in threads:
            thread.join()
    """)


def test_a_handle_dropped_in_the_child_closes_there_alone():
    run("""
        sender, receiver = bounded(1)

        @in_child
        def _():
            global sender
            del sender
            assert raises(Closed, receiver.recv)

        assert raises(Empty, receiver.recv_nowait)
    """)


def test_a_fork_by_the_thread_that_holds_the_lock():
    run("""
        sender, receiver = watch(None)
        sender.modify(lambda _: os.fork())
        if pid := receiver.changed_nowait():
            assert os.waitpid(pid, 0)[1] == 0
        else:
            signal.alarm(10)
            in_thread(sender.send, "later").join()
            assert receiver.get() == "later"
    """)


@pytest.mark.parametrize("overflow", ["block", "reject", "caller_runs"])
def test_an_executor_starts_empty_with_its_own_workers(overflow):
    said = run(f"""
        executor, running = BoundedExecutor(1, 1, {overflow!r}), threading.Event()
        executor.submit(lambda: (running.set(), gate.wait()))
        running.wait()
        waiting = executor.submit(os.write, 1, b"once ")
        try:
            @in_child
            def _():
                assert (executor.stats().running, executor.stats().length) == (0, 0)
                assert executor.submit(threading.get_ident).result() != threading.get_ident()
                assert list(executor.map(abs, [-1, -2, -3])) == [1, 2, 3]
                executor.shutdown()
        finally:
            gate.set()
        waiting.result()
    """)
    assert said == ["once"]


def test_an_executor_whose_workers_were_idle_or_whose_lock_was_held_runs_tasks():
    run("""
        executor = BoundedExecutor(2, 2)
        executor.submit(int).result()
        hold(executor._pool_for_pid()._lock)
        try:
            @in_child
            def _():
                assert executor.submit(os.getpid).result() == os.getpid()
        finally:
            gate.set()
    """)


def test_an_executor_that_was_shut_down_stays_so():
    run("""
        executor = BoundedExecutor(1, 1)
        executor.shutdown()

        @in_child
        def _():
            assert raises(Closed, executor.submit, int)
            assert raises(Closed, executor.map, int, "1")
    """)


def test_the_child_of_a_task_does_not_go_on_to_the_parents_tasks():
    said = run("""
        def fork():
            gate.wait()
            if pid := os.fork():
                os.waitpid(pid, 0)
            else:
                signal.alarm(10)
                # The worker's loop comes to this once it has passed over, or run, the next task.
                executor._pools.inherited()[0]._threads.submit(os._exit, 0)

        with BoundedExecutor(1, 1) as executor:
            executor.submit(fork)
            executor.submit(os.write, 1, b"once ")
            gate.set()
    """)
    assert said == ["once"]
