"""Each case is a script of its own: it forks with threads running, and may patch the interpreter."""

import subprocess
import sys
from textwrap import dedent

import pytest

from tests import needs

PRELUDE = """
import os, sys, threading, time, traceback
from forebay import Batcher, Broken
from forebay.sinks import SQLite
from forebay.process import sqlite_fork
from forebay.process.sqlite_fork import no_fork

path = sys.argv[1]
sink = SQLite(path, "events", create=True)

def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def is_open():
    file = os.stat(path)
    for descriptor in range(3, 64):
        try:
            if os.path.samestat(os.fstat(descriptor), file):
                return True
        except OSError:
            pass
    return False
"""
PATCH = "from gevent import monkey; monkey.patch_all()\n"


def run(sqlite, script, before="", after=""):
    source = before + PRELUDE + after + dedent(script)
    subprocess.run([sys.executable, "-W", "ignore", "-c", source, sqlite.path], check=True, timeout=120)


@pytest.mark.parametrize("gevent", [None, "before", "after"])
def test_children_forked_in_mid_flow_inherit_no_connection_and_can_write(sqlite, gevent):
    if gevent:
        needs.module("gevent")
    script = """
        def child_writes():
            assert not is_open()
            sink([{"id": -1}])

        with Batcher(sink, batch_size=5, concurrency=2) as batcher:
            batcher.write({"id": 0})
            assert is_open()
            for first in range(1, 1000, 100):
                batcher.put_many({"id": id} for id in range(first, first + 100))
                in_child(child_writes)
    """
    run(sqlite, script, **({gevent: PATCH} if gevent else {}))
    assert sqlite.ids() == [-1] * 10 + list(range(1001))
    assert sqlite.sql("PRAGMA integrity_check") == [("ok",)]


def test_a_fork_waits_for_a_use_which_may_nest_meanwhile(sqlite):
    script = """
        inside, steps = threading.Event(), []

        def use():
            with no_fork(path):
                inside.set()
                while not sqlite_fork._states.peek().forking:
                    time.sleep(0.001)
                with no_fork(path):
                    steps.append("nested")
                steps.append("done")

        def check():
            assert steps == ["nested", "done"]

        threading.Thread(target=use).start()
        inside.wait()
        with no_fork("another.db"):  # uses do not wait for one another
            pass
        in_child(check)
    """
    run(sqlite, script)


def test_a_child_forked_during_a_use_all_the_same_refuses_that_file_alone(sqlite):
    script = """
        sqlite_fork.FORK_PATIENCE = 0.01
        inside = threading.Event()

        def use_for_ever():
            with no_fork(path):
                inside.set()
                threading.Event().wait()

        def check():
            SQLite(path + "2", "events", create=True)([{"id": 1}])
            try:
                sink([{"id": 1}])
            except Broken as error:
                assert "forked while" in str(error)
            else:
                raise AssertionError("it wrote")

        threading.Thread(target=use_for_ever, daemon=True).start()
        inside.wait()
        in_child(check)
        sink([{"id": 2}])
    """
    run(sqlite, script)
    assert sqlite.ids() == [2]


def test_a_fork_waits_for_the_connections_that_another_fork_is_closing(sqlite):
    script = """
        closing, steps = threading.Event(), []

        class Holder:
            def close(self):
                if not closing.is_set():
                    closing.set()
                    time.sleep(0.2)  # time for a fork that does not wait to go ahead
                    steps.append("closed")

        def check():
            assert steps == ["closed"]

        sqlite_fork.close_before_fork(holder := Holder())
        threading.Thread(target=in_child, args=[lambda: None]).start()
        closing.wait()
        in_child(check)
    """
    run(sqlite, script)


def test_a_child_with_the_pid_of_a_dead_ancestor_starts_afresh(sqlite):
    script = """
        os.getpid = lambda: 77

        def check():
            writer = threading.Thread(target=sink, args=[[{"id": 1}]], daemon=True)
            writer.start()
            writer.join(20)

        in_child(check)
    """
    run(sqlite, script)
    assert sqlite.ids() == [1]


def test_under_uwsgi_nothing_stays_open_between_batches(sqlite):
    script = """
        sys.modules["uwsgi"] = sys
        sink([{"id": 1}])
        assert not is_open()
    """
    run(sqlite, script)
