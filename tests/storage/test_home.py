"""The dead letters of batchers that have no `dir`."""

import logging
import os
import runpy
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from prometheus_client import CollectorRegistry

from forebay import BadItem, Batcher, DeadLetters, Rejected, Unavailable, Unwritten
from forebay.integrations.prometheus import Collector
from tests.batcher.support import until
from tests.cli.test_dead import run

PROGRAM = """
from forebay import BadItem

saved, mended = [], []

def save(batch):
    if not mended:
        raise BadItem("no")
    saved.extend(batch)
"""


def refuse(batch):
    raise BadItem("no")


class Program:
    """It has left one letter, and has been mended since."""

    def __init__(self, folder, item, **options):
        folder.mkdir()
        self.file = folder / "app.py"
        self.file.write_text(PROGRAM)
        self._names = names = runpy.run_path(str(self.file))
        self.save, self.saved = names["save"], names["saved"]
        with Batcher(self.save, **options) as batcher:
            batcher.put(item)
        names["mended"].append(True)


def test_a_retry_leaves_the_letters_of_another_program_with_a_sink_of_that_name(tmp_path, forebay_home):
    orders, clicks = Program(tmp_path / "orders", "order"), Program(tmp_path / "clicks", "click")
    store = DeadLetters(forebay_home / "save")
    for written in (1, 0):
        done = store.retry(orders.save)
        assert (done.written, done.left, orders.saved) == (written, 1, ["order"])
        assert f"the letters of {clicks.file} were not sent" in done.error
    assert (store.retry(clicks.save)[:4], clicks.saved, len(store)) == ((1, 0, 0, 0), ["click"], 0)


def test_another_sink_gets_the_letters_of_one_program_at_a_time(tmp_path, forebay_home):
    orders, _ = Program(tmp_path / "orders", "order"), Program(tmp_path / "clicks", "click")
    folder, out = str(forebay_home / "save"), tmp_path / "out.jsonl"
    assert "--program" in run("dead", "retry", folder, "--to", f"jsonl://{out}", status=1).stderr
    assert str(orders.file) in run("dead", "show", folder, "--program", str(orders.file)).stdout
    saved, store = [], DeadLetters(folder)
    assert (store.retry(saved.extend, program=str(orders.file)).written, saved) == (1, ["order"])
    assert (store.retry(saved.extend).written, saved) == (1, ["order", "click"])


@pytest.mark.parametrize("how", ["-c", "-"])
def test_programs_with_no_file_are_told_apart(forebay_home, how):
    source = """
import sys
from forebay import BadItem, Batcher, DeadLetters
def save(batch):
    if sys.argv[1] == "put":
        raise BadItem("no")
    print(*batch)
if sys.argv[1] == "put":
    with Batcher(save) as batcher:
        batcher.put("{item}")
else:
    print(DeadLetters(sys.argv[1]).retry(save).left)
"""

    def run(item, argument):
        code = source.format(item=item)
        command = [sys.executable, how, *([code] if how == "-c" else []), argument]
        return subprocess.run(command, input=code, text=True, capture_output=True, check=True).stdout

    run("order", "put")
    run("click", "put")
    assert run("order", forebay_home / "save").split() == ["order", "1"]


def test_programs_that_chose_one_name_share_their_letters(tmp_path, forebay_home):
    old, new = (Program(tmp_path / each, each, name="events") for each in ("old", "new"))
    assert DeadLetters(forebay_home / "events").retry(new.save).written == 2
    assert (old.saved, new.saved) == ([], ["old", "new"])


def test_a_new_process_logs_and_exports_the_letters_that_the_last_one_left(forebay_home, caplog):
    def down(batch):
        raise Unavailable("down")

    old = Batcher(down, name="events")
    old.put_many(range(201))
    with pytest.raises(Unwritten):
        old.close(timeout=0)
    os.utime(forebay_home / "events" / "dead-letters.sqlite3", (0, 0))  # so that its count is kept
    caplog.clear()
    registry = CollectorRegistry()

    def stored():
        return registry.get_sample_value("forebay_stored_dead_letters", {"batcher": "events"})

    with Batcher(refuse, name="events") as new:
        Collector(new, registry=registry)
        message = (
            f"events: dead letters from earlier: 201; list them with: forebay dead list {forebay_home}/events"
        )
        assert caplog.record_tuples == [("forebay", logging.WARNING, message)]
        assert (stored(), new.stats().dead) == (201, 0)
        new.put(1)
        new.flush()
        assert stored() == 202
        DeadLetters(forebay_home / "events").purge()
        assert stored() == 0


def test_a_start_with_no_letters_logs_nothing_and_makes_no_folder(forebay_home, caplog):
    with Batcher(refuse) as batcher:
        assert batcher.stored_dead_letters() == 0
    assert (caplog.text, list(forebay_home.iterdir())) == ("", [])


@pytest.mark.timeout(25)
def test_a_locked_store_holds_up_neither_a_start_nor_the_count(forebay_home):
    with Batcher(refuse, name="events") as old:
        old.put(1)
    with closing(sqlite3.connect(forebay_home / "events" / "dead-letters.sqlite3")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with Batcher([].extend, name="events") as new:
            new.write(1)
    assert new.stored_dead_letters() == 1


def test_write_is_rejected_even_if_its_letter_cannot_be_stored_yet(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.write_text("a file, so no folder can be made here")
    monkeypatch.setenv("FOREBAY_HOME", str(home))
    with Batcher(refuse) as batcher:
        for item in (1, 2):
            with pytest.raises(Rejected, match="held until its dead letter can be stored") as rejected:
                batcher.write(item, timeout=20)
            assert isinstance(rejected.value.__cause__, BadItem)
        assert (batcher.stats().pending, batcher.stats().health) == (2, "broken")
        home.unlink()
        until(lambda: batcher.stats().dead == 2)
    assert [letter.item for letter in DeadLetters(home / "refuse")] == [1, 2]
