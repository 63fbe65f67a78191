"""What a newcomer gets wrong with `dead`, `spool` and `top`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from forebay import DeadLetters
from forebay.cli import main
from forebay.storage.spool.survey import Survey
from tests.cli.piping import finish, function, lines, noted, pipe, piping, send, until, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HUNG = "note(rows)\ntime.sleep(600)"


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@contextmanager
def running(*arguments, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "forebay", *arguments]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def state(in_tmp_path):
    """A dir with three dead letters."""
    write(lines(range(3)))
    assert pipe("in.jsonl", function("raise forebay.BadItem('no')"), "--dir", "state").exit_code == 3
    return "state"


@pytest.mark.parametrize("folder", [(), ("events",)])
def test_without_a_folder_it_says_where_to_look(folder, forebay_home):
    result = run("dead", "list", *folder)
    assert result.exit_code == 2
    assert f"forebay dead list {forebay_home}" in result.stderr


@pytest.mark.parametrize("command", ["show", "export", "purge"])
def test_the_folder_above_has_none_and_points_to_the_right_one(command, state):
    result = run("dead", command, ".")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "0 dead letters" in result.stderr
    assert "forebay dead list state" in result.stderr


def test_an_id_may_be_written_as_it_is_listed(state):
    assert run("dead", "export", state, "#2").stdout == run("dead", "export", state, 2).stdout != ""
    assert "not a valid letter number" in run("dead", "export", state, "out.jsonl").stderr


@pytest.mark.parametrize("command", [("dead", "retry"), ("spool", "drain")])
def test_a_generator_is_refused_as_a_destination(command, state):
    result = run(*command, state, "--to", function("yield rows"))
    assert result.exit_code == 2
    assert "remove the yield" in result.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("command", [("spool", "info"), ("dead", "export")])
def test_output_to_a_full_disk_gets_one_message(command, state):
    with open("/dev/full", "w") as full, running(*command, state, stdout=full) as process:
        said = process.stderr.read()
        assert process.wait(60) != 0
    assert said.startswith("Error: [Errno 28] No space left on device\n")
    assert "Traceback" not in said


def test_ctrl_c_in_a_retry_says_what_is_left(state):
    with running("dead", "retry", state, "--to", function(HUNG)) as process:
        until(noted)
        process.send_signal(signal.SIGINT)
        assert "3 dead letters still in the store" in process.stderr.readline()
    assert DeadLetters(state).count() == 3


def test_ctrl_c_ends_a_drain_and_the_items_stay():
    with piping("-", function("raise forebay.Broken('no')"), "--dir", "state") as process:
        send(process, lines(range(3)))
        assert finish(process)[0] == 1
    with running("spool", "drain", "state", "--to", function(HUNG), "--json") as process:
        until(noted)
        status, figures, said = finish(process, signal.SIGINT)
    assert (status, figures["pending"]) == (1, 3)
    assert said.endswith("The rest stay in the spool.\n")
    assert sum(part.pending for part in Survey("state").parts()) == 3


def test_the_list_of_commands_cuts_no_sentence_short():
    assert "...\n" not in run("--help").stdout.partition("Commands:")[2]
