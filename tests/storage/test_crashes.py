"""An item that kills the process, and kills that no item caused. Each start is a forked child."""

import asyncio
import json
import logging
import os
import pickle
import signal
import threading
import time
import traceback
from unittest.mock import Mock

import pytest

from forebay import AsyncBatcher, BadItem, Batcher, DeadLetters, Unavailable
from forebay.engine.durability import crashes, spool_manager
from forebay.storage.spool.notes import Note
from tests.batcher.support import until
from tests.storage.spools import open_spool

KILLED = -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class App:
    """A program whose spool holds the numbers below `count`."""

    def __init__(self, tmp_path, count=100):
        self.dir, self.out, self.log = tmp_path / "dir", tmp_path / "out", tmp_path / "log"
        self.out.touch()
        spool = open_spool(self.dir)
        for number in range(count):
            spool.append(number, pickle.dumps(number))
        spool.close()
        [self.part] = self.dir.glob("spool/*")

    @property
    def written(self):
        return [int(line) for line in self.out.read_text().split()]

    def write(self, batch):
        with self.out.open("a") as file:
            file.write("".join(f"{item}\n" for item in batch))

    def killing_on(self, *items):
        return lambda batch: die() if set(items) & set(batch) else self.write(batch)

    def start(self, sink, meanwhile=lambda batcher: None, **options):
        """Gives the exit status."""

        async def on_loop():
            async with AsyncBatcher(sink, dir=self.dir, name="events", **options):
                pass

        if not (child := os.fork()):
            try:
                logging.getLogger("forebay").addHandler(logging.FileHandler(self.log))
                if asyncio.iscoroutinefunction(sink):
                    asyncio.run(on_loop())
                else:
                    with Batcher(sink, dir=self.dir, name="events", **options) as batcher:
                        meanwhile(batcher)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def starts_until_it_lives(self, sink, most=8, **options):
        for count in range(1, most + 1):
            if (status := self.start(sink, **options)) != KILLED:
                assert status == 0
                return count
        pytest.fail(f"it still dies after {most} starts")

    def notes(self):
        return json.loads((self.part / "notes").read_text().partition("\n")[0])

    def letters(self):
        return [(letter.item, letter.cause, letter.maybe_written) for letter in DeadLetters(self.dir)]


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setattr(crashes, "PAUSE_SECONDS", 0.02)
    return App(tmp_path)


def test_the_item_is_set_aside_and_each_start_says_what_is_happening(app):
    assert app.starts_until_it_lives(app.killing_on(50)) == 6
    assert app.written == [number for number in range(100) if number != 50]
    assert app.letters() == [(50, "crashed", True)]
    assert [line for line in app.log.read_text().splitlines() if "ended while" in line] == [
        "events: an earlier process ended while writing spooled items 0 to 99; "
        "sending them in 25 parts, to find out whether one of them kills the process",
        "events: an earlier process ended while writing spooled items 48 to 51; "
        "sending them in 4 parts, to find out whether one of them kills the process",
        "events: an earlier process ended while writing spooled item 50 alone; "
        "trying it again after a pause (death 1 of the 3 that make it a dead letter)",
        "events: an earlier process ended while writing spooled item 50 alone; "
        "trying it again after a pause (death 2 of the 3 that make it a dead letter)",
        "events: 3 processes have ended while writing spooled item 50 alone; "
        'setting it aside as a dead letter with the cause "crashed"',
    ]
    assert not list(app.dir.glob("spool/*"))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1, "concurrency": 4},
        {"batch_size": 7, "capacity": 10},
        {"key": lambda item: item % 5, "concurrency": 3},
        {"partition_by": lambda item: item, "concurrency": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_items_that_are_written_at_the_same_time_are_not_blamed(app, options):
    def sink(batch):
        time.sleep(0.002)  # so that calls overlap, if the batcher lets them
        app.killing_on(50)(batch)

    app.starts_until_it_lives(sink, **options)
    assert (set(app.written), app.letters()) == (set(range(100)) - {50}, [(50, "crashed", True)])


def test_an_async_sink_is_covered_too(app):
    async def sink(batch):
        app.killing_on(99)(batch)

    app.starts_until_it_lives(sink)
    assert (app.written, app.letters()) == (list(range(99)), [(99, "crashed", True)])


def test_two_such_items_are_found_behind_a_bad_one(app):
    def sink(batch):
        if 3 in batch:
            raise BadItem("no")
        app.killing_on(20, 80)(batch)

    app.starts_until_it_lives(sink, most=16)
    assert set(app.written) == set(range(100)) - {3, 20, 80}
    assert sorted(app.letters()) == [(3, "bad_item", False), (20, "crashed", True), (80, "crashed", True)]


def test_an_item_that_kills_the_decoder_is_kept_as_bytes_and_can_be_retried(app):
    class Codec:
        dumps = pickle.dumps

        def loads(data):
            return die() if (item := pickle.loads(data)) == 50 else item

    app.starts_until_it_lives(app.write, codec=Codec)
    assert (len(app.written), app.letters()) == (99, [(pickle.dumps(50), "crashed", True)])
    assert DeadLetters(app.dir).retry(app.write).written == 1
    assert sorted(app.written) == list(range(100))


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("fault", ["outage", "hang", "hang at close"])
def test_ten_kills_that_no_item_caused_make_no_letter(tmp_path, monkeypatch, fault, count):
    app, called = App(tmp_path, count), threading.Event()
    if fault == "hang":
        monkeypatch.setattr(crashes, "NOTE_SECONDS", 0.01)
        monkeypatch.setattr(spool_manager, "POLL", 0.01)

    def sink(batch):
        called.set()
        if fault == "outage":
            raise Unavailable("down")
        threading.Event().wait()

    def kill_in_time(batcher):
        assert called.wait(20)
        if fault == "outage":
            until(lambda: batcher.stats().retries)
        elif fault == "hang":
            until(lambda: app.notes() == [])
        else:
            batcher.close(timeout=0)
        die()

    assert [app.start(sink, kill_in_time) for _ in range(10)] == [KILLED] * 10
    assert app.start(app.write) == 0
    assert (app.written, app.letters()) == (list(range(count)), [])
    assert "ended while" not in app.log.read_text()


def test_a_program_that_keeps_dying_as_it_starts_does_not_blame_the_first_item(tmp_path, monkeypatch):
    app, called = App(tmp_path, 1), threading.Event()
    monkeypatch.setattr(crashes, "PAUSE_SECONDS", 3600)

    def slow_sink(batch):
        called.set()
        threading.Event().wait()

    def die_at_once(batcher):
        called.wait(0.05 if app.log.read_text().count("alone") > seen else 20)
        die()

    for _ in range(6):
        seen = app.log.read_text().count("alone") if app.log.exists() else 0
        assert app.start(slow_sink, die_at_once) == KILLED
    assert (app.start(app.write), app.written, app.letters()) == (0, [0], [])


def test_two_kills_that_happen_to_come_during_the_same_item_make_no_letter(tmp_path, monkeypatch):
    app = App(tmp_path, 1)
    monkeypatch.setattr(crashes, "PAUSE_SECONDS", 0.02)
    assert [app.start(lambda batch: die()) for _ in range(2)] == [KILLED] * 2
    assert (app.start(app.write), app.written, app.letters()) == (0, [0], [])


@pytest.mark.parametrize(("deaths", "seconds"), [(1, 1), (2, 2), (3, 0)])
def test_each_death_makes_the_pause_longer_until_the_verdict(deaths, seconds):
    spool = Mock(notes=lambda stream: [Note(7, 7, False, deaths)])
    notes = crashes.CrashNotes(spool, Mock(), lambda: 0)
    notes.adopt("stream")
    assert (notes.take_pause("stream"), notes.verdict("stream", 7) is None) == (seconds, deaths < 3)


def test_the_pause_outlasts_the_call_that_the_last_process_died_in(app, monkeypatch):
    """So a supervisor that always kills a hanging process after the same time kills it in the pause."""
    monkeypatch.setattr(spool_manager, "POLL", 0.01)
    (app.part / "notes").write_text("[[0, 3, 0, 0]]")

    def kill_later(batcher):
        until(lambda: any(note[:4] == [0, 0, False, 1] and note[4] >= 100 for note in app.notes()))
        die()

    assert app.start(lambda batch: threading.Event().wait(), kill_later) == KILLED
    began, calls = time.monotonic(), []
    with Batcher(lambda batch: calls.append(time.monotonic()), dir=app.dir, name="events"):
        pass
    assert calls[0] - began >= 0.2


@pytest.mark.parametrize("text", ["", "[[0, 9", "[[5, 1, 0, 9]]", "[3]", '[["a", 1, 0, 0]]', "\0" * 20])
def test_damaged_notes_are_ignored(app, text):
    (app.part / "notes").write_text(text)
    with Batcher(app.write, dir=app.dir, name="events"):
        pass
    assert (app.written, app.letters()) == (list(range(100)), [])
