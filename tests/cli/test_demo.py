"""The demo runs on the real clock, so these check what holds at any speed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from forebay.cli import main
from forebay.cli.demo import loops
from forebay.cli.demo.database import SimulatedDatabase
from forebay.cli.demo.scenarios import SCENARIOS
from tests import needs


def demo(*words):
    return CliRunner().invoke(main, ["demo", *map(str, words)])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def run(names):
        command = [sys.executable, "-m", "forebay", "demo", "--json", *names]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    folder, names = tmp_path_factory.mktemp("demo"), list(SCENARIOS)
    with ThreadPoolExecutor() as pool:  # they mostly sleep
        parts = list(pool.map(run, [names[start::3] for start in range(3)]))
    assert not list(folder.iterdir())
    return {name: runs for part in parts for name, runs in part.items()}


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "overflow"])
def test_forebay_loses_nothing_and_keeps_its_bounds(results, name):
    figures = results[name]["forebay"]
    assert figures["accepted"] == results[name]["hand-rolled"]["accepted"] > 0
    assert figures["written"] == figures["accepted"] - (name == "bad-row")
    assert figures["lost"] == 0
    if SCENARIOS[name].has_plot:
        assert figures["largest_batch"] <= loops.BATCH_SIZE
        assert figures["most_held"] <= loops.CAPACITY
    else:
        assert figures["written_twice"] == 0


def test_each_hand_rolled_loop_shows_its_fault(results):
    loop = {name: runs.get("hand-rolled") for name, runs in results.items()}
    assert loop["unbounded-batch"]["largest_batch"] > loops.BATCH_SIZE
    assert loop["unbounded-in-flight"]["most_held"] > loops.CAPACITY
    assert loop["restarting-timer"]["longest_wait"] > results["restarting-timer"]["forebay"]["longest_wait"]
    assert all(loop[name]["lost"] > 0 for name in ("bad-row", "outage", "shutdown", "kill"))


def test_each_policy_accounts_for_the_whole_burst(results):
    policies = results["overflow"]
    for figures in policies.values():
        assert figures["written"] + figures["refused"] + figures["dropped"] == 3000
        assert figures["most_in_memory"] <= loops.CAPACITY
    assert [name for name, figures in policies.items() if figures["refused"]] == ["reject"]
    assert [name for name, figures in policies.items() if figures["dropped"]] == [
        "drop_newest",
        "drop_oldest",
    ]


@pytest.mark.parametrize("loop", [loops.Loop, loops.TakeEverything, loops.TimeoutPerGet, loops.ThreeTries])
def test_the_hand_rolled_loops_work_while_nothing_fails(loop):
    database = SimulatedDatabase()
    assert database.measure(loop(database.write), 250, 0).figures["lost"] == 0
    assert database.written == list(range(250))


def test_it_prints_a_table_and_draws_a_plot(tmp_path, monkeypatch):
    needs.module("matplotlib")
    monkeypatch.chdir(tmp_path)
    result = demo("bad-row", "--plot")
    assert ["forebay", "999", "1", "0"] in [line.split() for line in result.stdout.splitlines()]
    assert (tmp_path / "forebay-demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "words", [["flood"], ["--plot", "outage"], ["--plot", "missing/plot.png"], ["kill", "--plot", "plot.png"]]
)
def test_mistakes_are_refused_before_anything_runs(words):
    needs.module("matplotlib")
    result = demo(*words)
    assert (result.exit_code, result.stdout) == (2, "")


def test_the_help_names_every_scenario():
    assert set(SCENARIOS) <= set(demo("--help").stdout.split())
