"""A user's wrapper forwards all that a SQL sink can do, and is never bypassed."""

import sys
import threading
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import ModuleType

import pytest
from click.testing import CliRunner

from forebay import Batcher, DeadLetters, SinkTraits, Unavailable
from forebay.cli import main
from forebay.sinks import HTTP, Elasticsearch, JSONLines, SQLite
from tests.storage.items import letter, query

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TABLE = "CREATE TABLE events (id INTEGER PRIMARY KEY, zip TEXT, n INTEGER)"
REFUSE = "CREATE TRIGGER refuse BEFORE INSERT ON events WHEN new.n < 0 BEGIN SELECT RAISE(ABORT, 'no'); END"


class Masking:
    """Hides all but the start of each row's zip."""

    def __init__(self, sink):
        self.sink = sink

    def __getattr__(self, name):
        return getattr(self.sink, name)

    def __call__(self, batch):
        batch[:] = [row | {"zip": row["zip"][:2]} for row in batch]
        return self.sink(batch)


def upsert():
    return SQLite("app.db", "events", key="id", on_conflict="update")


def command(*arguments, exits=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == exits, result.output
    return result.output


def zips():
    return query("app.db", "SELECT zip FROM events ORDER BY id")


@pytest.fixture
def app(monkeypatch):
    query("app.db", TABLE)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "wrapped_app", module := ModuleType("wrapped_app"))
    module.sink = Masking(upsert())
    return module


def test_a_wrapper_has_every_trait_but_the_way_to_make_the_sink_again():
    sink = upsert()
    own, forwarded = SinkTraits.of(sink), SinkTraits.of(Masking(Masking(sink)))
    names = [trait.name for trait in fields(own)]
    differing = {name for name in names if getattr(own, name) != getattr(forwarded, name)}
    assert differing == {"sink", "is_built_in", "destination"}
    assert forwarded.updates and forwarded.has_ledger and forwarded.destination is None


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: print, (False, False, True)),
        (upsert, (True, True, False)),
        (lambda: SQLite("app.db", "events", ledger=False), (False, False, False)),
        (lambda: JSONLines("out.jsonl"), (False, False, False)),
        (lambda: HTTP("http://127.0.0.1/"), (False, False, True)),
        (lambda: HTTP("http://127.0.0.1/", id_field="id"), (False, True, True)),
        (lambda: Elasticsearch("http://127.0.0.1/", "logs"), (True, True, True)),
    ],
)
def test_each_sink_declares_how_its_destination_behaves(make, expected):
    traits = SinkTraits.of(make())
    assert (traits.updates, traits.drops_repeats, traits.items_cause_server_errors) == expected


def test_an_attribute_that_means_something_else_is_no_trait():
    class Counter:
        updates, batch_size, path, close, name = 1, "large", 7, "soon", None

        def __call__(self, batch):
            pass

    sink = partial(Counter())
    assert SinkTraits.of(sink.func) == SinkTraits(sink.func, name="Counter")
    assert SinkTraits.of(sink).name == "Counter"


def test_the_ledger_skips_what_a_wrapper_replays_from_dir():
    class LosesReplies(Masking):
        def __call__(self, batch):
            super().__call__(batch)
            committed.set()
            raise Unavailable(maybe_written=True)

    query("app.db", "CREATE TABLE events (id, zip)")
    committed = threading.Event()
    first = Batcher(LosesReplies(SQLite("app.db", "events")), dir="dir", batch_size=3)
    first.put_many({"id": n, "zip": "02134"} for n in range(3))
    assert committed.wait(30)
    first.close(0.2)
    with Batcher(Masking(SQLite("app.db", "events")), dir="dir") as second:
        pass
    assert (second.stats().recovered, zips()) == (3, ["02"] * 3)


def test_pipe_and_dead_retry_go_through_the_wrapper(app):
    query("app.db", REFUSE)
    Path("in.csv").write_text("id,zip,n\n1,94110,1\n2,10001,-1\n")
    command("pipe", "in.csv", "wrapped_app:sink", "--dir", "dir", exits=3)
    assert zips() == ["94"]  # the column's type came through the wrapper, so the cell stayed text
    query("app.db", "DROP TRIGGER refuse")
    query("app.db", "INSERT INTO events VALUES (2, 'newer', 5)")
    command("dead", "retry", "dir", exits=3)
    assert zips() == ["94", "newer"]
    assert "wrapped_app:sink" in command("dead", "retry", "dir", "--overwrite")
    assert zips() == ["94", "10"]


def test_the_letters_of_a_wrapped_sink_are_not_sent_to_its_url(app):
    query("app.db", REFUSE)
    with Batcher(Masking(upsert()), dir="dir") as batcher:
        batcher.put({"id": 1, "zip": "94110", "n": -1})
    assert "--to" in command("dead", "retry", "dir", exits=2)


def test_a_retry_keeps_every_wrapper(app):
    class Upper(Masking):
        def __call__(self, batch):
            batch[:] = [row | {"zip": row["zip"].upper()} for row in batch]
            return self.sink(batch)

    (store := DeadLetters("dir")).add([letter({"id": 1, "zip": "sw1a"})])
    assert store.retry(Upper(app.sink)).written == 1
    assert zips() == ["SW"]


def test_a_wrapper_that_hides_its_sink_is_refused_rather_than_bypassed(app):
    class Hiding:
        def __getattr__(self, name):
            return getattr(app.sink, name)

        def __call__(self, batch):
            return app.sink(batch)

    (store := DeadLetters("dir")).add([letter({"id": 1, "zip": "94110"})])
    with pytest.raises(ValueError, match="give it a for_retry"):
        store.retry(Hiding())
    assert store.count() == 1
