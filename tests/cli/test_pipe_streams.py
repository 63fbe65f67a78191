"""`forebay pipe` as a process: stdin, FIFOs, signals and terminals."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from forebay import DeadLetters
from tests.cli.piping import DB, finish, function, ids, lines, load, noted, pipe, piping, send, until, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HELD = "note(rows)\nwhile not os.path.exists('go'): time.sleep(0.01)"


def test_a_slow_pipe_is_written_as_it_comes():
    with piping("-", *DB, "--json", "--dir", "state") as process:
        send(process, "starting\n" + lines([1]) + '{"id"')
        until(lambda: ids() == [1])
        send(process, ': 2}\n{"id": 3}')
        process.stdin.close()
        status, figures, _ = finish(process)
    assert (status, figures["read"], ids()) == (3, 4, [1, 2, 3])
    assert [(letter.origin, letter.item) for letter in DeadLetters("state")] == [("stdin:1", "starting")]


def test_an_array_on_stdin_gets_one_message():
    with piping("-", *DB) as process:
        _, stderr = process.communicate('[\n{"id": 1},\n{"id": 2}\n]\n')
    assert (process.returncode, len(stderr.splitlines()), ids()) == (1, 1, [])
    assert "JSON array" in stderr


def test_a_fifo_is_read_until_its_writer_leaves():
    os.mkfifo("fifo")
    with piping("fifo", *DB) as process:
        write(lines([1, 2]), "fifo")
        assert finish(process)[0] == 0
    assert ids() == [1, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_drains_the_open_batch(number):
    with piping("-", *DB, "--json", "--batch-size", 3, "--max-wait", 3600) as process:
        send(process, lines(range(5)))
        until(lambda: len(ids()) == 3)
        status, figures, stderr = finish(process, number)
    assert (status, figures["written"], ids()) == (0, 5, [0, 1, 2, 3, 4])
    assert "5 written" in stderr.splitlines()[-1]


def test_ctrl_c_during_the_imports_ends_quietly():
    write("raise KeyboardInterrupt\n", "click.py")  # found first, in the current folder
    with piping("-", *DB) as process:
        assert finish(process) == (1, None, "Aborted!\n")


@pytest.mark.parametrize("command", ["dead export state", "dead list state", "pipe in.jsonl builtins:print"])
def test_a_closed_stdout_ends_a_command_quietly(command):
    write("bad\n" + lines([1]))
    load("in.jsonl", status=3)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as stdout:
        ended = subprocess.run(
            [sys.executable, "-m", "forebay", *command.split()], stdout=stdout, stderr=subprocess.PIPE
        )
    assert ended.returncode == 1
    assert ended.stderr.endswith(b"whose reader has left\n") if "pipe" in command else not ended.stderr


def test_the_drain_outlives_the_reader_of_stderr():
    with piping("-", function("note(rows)"), "--batch-size", 3, "--max-wait", 3600) as process:
        send(process, lines(range(5)))
        until(noted)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert noted() == [[0, 1, 2], [3, 4]]


def test_the_drain_outlives_the_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with piping(
        "-", function("note(rows)"), "--batch-size", 3, "--max-wait", 3600, stderr=terminal
    ) as process:
        os.close(terminal)
        send(process, lines(range(5)))
        until(noted)
        os.close(screen)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0
    assert noted() == [[0, 1, 2], [3, 4]]


def test_a_file_that_is_stopped_short_is_not_a_success():
    write(lines(range(1000)))
    with piping("in.jsonl", function(HELD), "--json", "--capacity", 10) as process:
        until(noted)
        process.terminate()
        assert "Stopping" in process.stderr.readline()
        Path("go").touch()
        status, figures, stderr = finish(process)
    assert status == 1
    assert figures["read"] == figures["written"] == sum(map(len, noted())) < 1000
    assert "stay in in.jsonl" in stderr


@pytest.mark.parametrize("keep", [(), ("--dir", "state")])
@pytest.mark.parametrize("flags", [("--overflow", "reject"), ("--put-timeout", 0.2)])
def test_a_stream_that_may_not_wait_fails_and_keeps_each_line_that_it_read(flags, keep, forebay_home):
    dest = function(HELD)
    with piping("-", dest, "--json", "--capacity", 10, *flags, *keep) as process:
        send(process, lines(range(100)))
        assert "no room" in process.stderr.readline()
        Path("go").touch()
        status, figures, stderr = finish(process)
    assert (status, figures["read"]) == (1, 100)
    assert flags[0] in stderr.splitlines()[-1]
    if keep:
        write("")
        assert pipe("in.jsonl", dest, *keep).exit_code == 0
    dead = [letter.item["id"] for letter in DeadLetters(forebay_home / "save")]
    assert [id for batch in noted() for id in batch] + dead == list(range(100))
    assert not (keep and dead)


def test_a_file_heeds_put_timeout_and_says_that_it_ignores_overflow():
    write(lines(range(1000)))
    flags = "--json", "--capacity", 10, "--overflow", "reject", "--put-timeout", 0.2
    with piping("in.jsonl", function(HELD), *flags) as process:
        assert "--overflow is for stdin" in process.stderr.readline()
        assert "no room" in process.stderr.readline()
        Path("go").touch()
        status, figures, stderr = finish(process)
    assert (status, figures["rejected"], figures["dead"]) == (1, 0, 0)
    assert "stay in in.jsonl" in stderr


def test_a_second_signal_saves_the_rest_without_waiting(forebay_home):
    with piping("-", function(HELD), "--json") as process:
        send(process, lines(range(5)))
        until(noted)
        process.send_signal(signal.SIGINT)
        assert "Stopping" in process.stderr.readline()
        status, figures, _ = finish(process, signal.SIGINT)
    assert (status, figures["dead"]) == (1, 5)
    assert {(x.cause, x.maybe_written) for x in DeadLetters(forebay_home / "save")} == {("shutdown", True)}


def test_a_terminal_shows_a_bar_while_stdout_stays_json(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    write(lines(range(10)))
    screen, terminal = pty.openpty()
    shown = b""
    with piping("in.jsonl", *DB, "--json", stderr=terminal) as process, open(screen, "rb", 0) as reader:
        os.close(terminal)
        with suppress(OSError):  # how Linux says that the other end has closed
            while more := reader.read(4096):
                shown += more
        assert process.stdout.read().startswith('{"read": 10,')
    assert b"100%" in shown
    assert b"Read 10 in" in shown
