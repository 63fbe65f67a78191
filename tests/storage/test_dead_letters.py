import errno
import itertools
import json
import multiprocessing
import os
import pickle
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pytest

from forebay import Batcher, DeadLetters, StorageError, Unavailable, Unwritten
from forebay.engine.dead_letters import DeadLetterWriter
from forebay.storage.letters import pickles
from forebay.storage.letters.store import home
from tests.servers.process import wait_until
from tests.storage.items import RICH, Point, Reversed, Tripwire, letter


@pytest.fixture
def store(tmp_path):
    return DeadLetters(tmp_path / "dir")


def file_of(store):
    return store.path / "dead-letters.sqlite3"


def test_a_missing_store_is_empty_and_stays_missing(store):
    assert (len(store), list(store), store.groups(), store.purge(), store.add([])) == (0, [], [], 0, 0)
    assert (store.pins(), store.numbers("s"), store.retry(print).written) == ({}, set(), 0)
    assert not store.path.exists()


def test_a_letter_comes_back_as_it_went_in(store):
    details = {"attempts": 3, "maybe_written": True, "origin": "a.jsonl:7", "stream": "s", "number": 2**62}
    assert store.add([letter(RICH, **details)]) == 1
    assert list(DeadLetters(file_of(store))) == list(store) == [letter(RICH, id=1, **details)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store.path, file_of(store))] == [0o700, 0o600]


@pytest.mark.parametrize("raw", ["", '{"cut', "nul\0 and \ud800 and é\r\n", b"", b"\xff\x00\n"])
def test_unreadable_input_is_kept_exactly(store, raw):
    store.add([letter(raw, replayable=False, error="odd \udcff", origin="\udcff.jsonl:1")])
    (found,) = store
    assert (found.item, found.replayable, found.error) == (raw, False, "odd \\udcff")


def test_what_cannot_be_encoded_is_kept_as_its_repr(store):
    class Hostile:
        def __repr__(self):
            raise RuntimeError

    store.add([letter({"lock": threading.Lock()}), letter(Hostile()), letter("fine")])
    lock, hostile, fine = store
    assert [each.replayable for each in (lock, hostile, fine)] == [False, False, True]
    assert lock.item.startswith("{'lock': <unlocked")
    assert "Hostile object" in hostile.item


def test_an_item_with_no_json_form_is_still_replayable(store):
    cycle = []
    cycle.append(cycle)
    store.add([letter(cycle), letter({(1, 2): 3})])
    assert [json.loads(each.item) for each in store.previews()] == ["[[...]]", "{(1, 2): 3}"]
    assert all(each.replayable for each in store)


def test_an_item_whose_class_is_gone_comes_as_bytes(store, monkeypatch):
    store.add([letter(RICH), letter(1)])
    with monkeypatch.context() as patch:
        patch.delattr("tests.storage.items.Point")
        gone, fine = store
    assert (pickles.load_item(gone.item), gone.replayable) == (RICH, False)
    assert (fine.item, fine.replayable) == (1, True)


def test_looking_never_unpickles(store, tmp_path):
    store.add([letter(Tripwire(tmp_path / "tripped"))])
    assert (len(store), len(list(store.previews())), len(store.groups())) == (1, 1, 1)
    assert not (tmp_path / "tripped").exists()
    list(store)
    assert (tmp_path / "tripped").exists()


@pytest.mark.parametrize("which", ["folder", "file"])
def test_a_store_that_others_can_write_is_listed_but_not_unpickled(store, tmp_path, which):
    store.add([letter(Tripwire(tmp_path / "tripped"))])
    (store.path if which == "folder" else file_of(store)).chmod(0o777)
    assert len(list(store.previews())) == 1
    with pytest.raises(StorageError, match="others can write"):
        list(store)
    with pytest.raises(StorageError, match="others can write"):
        store.retry(print)
    assert not (tmp_path / "tripped").exists()


def test_a_codec_is_found_by_its_name_unless_it_is_an_instance(store):
    DeadLetters(store.path, codec=json).add([letter({"a": (1,)})])
    assert [each.item for each in store] == [{"a": [1]}]
    DeadLetters(store.path, codec=Reversed()).add([letter("abc")])
    with pytest.raises(StorageError, match="pass it as codec="):
        list(store)
    assert [each.item for each in DeadLetters(store.path, codec=Reversed())] == [{"a": [1]}, "abc"]


def test_an_identity_is_stored_once_and_pinned_if_ever_maybe_written(store):
    assert store.add([letter(n, stream="s", number=n) for n in (1, 2, 3)] + [letter(0), letter(0)]) == 5
    assert store.pins() == {}
    assert store.add([letter(n, stream="s", number=n, maybe_written=True) for n in (3, 2)]) == 2
    assert store.add([letter(2, stream="s", number=2)]) == 1
    assert (len(store), store.pins(), store.numbers("s")) == (5, {"s": 2}, {1, 2, 3})


def test_filters_groups_and_ids_that_are_never_reused(store):
    store.add([letter(1), letter(2, cause="gave_up", error="down"), letter(3)])
    assert [group[:3] for group in store.groups()] == [("bad_item", "no good", 2), ("gave_up", "down", 1)]
    assert [each.item for each in store.select(ids=[2, 3], cause="bad_item")] == [3]
    assert (store.purge(ids=[]), store.purge(cause="gave_up"), store.purge()) == (0, 1, 2)
    store.add([letter(4)])
    assert [each.id for each in store] == [4]
    with pytest.raises(ValueError, match="choose one of"):
        store.purge(cause="bad")


@pytest.mark.parametrize("size", [10, 1050, 20_000])
def test_the_file_keeps_to_its_bound_and_a_purge_gives_the_space_back(tmp_path, size):
    store = DeadLetters(tmp_path, max_bytes=200_000)
    letters = [letter("x" * size, stream="s", number=n) for n in range(3000)]
    stored = store.add(letters)
    assert [each.number for each in store] == list(range(stored))
    assert 150_000 < file_of(store).stat().st_size <= 200_000
    with pytest.raises(StorageError, match="forebay dead purge"):
        store.add(letters[stored:])
    assert store.add(letters[:2]) == 2
    store.purge()
    assert file_of(store).stat().st_size < 30_000
    assert store.add(letters[-1:]) == 1


@pytest.mark.parametrize(
    ("make", "codec"),
    [
        (str, None),
        (lambda text: {"text": text, **RICH}, None),
        (lambda text: Point(text, 1), None),
        (str, json),
    ],
    ids=["text", "a dict with an object in it", "an object", "a JSON codec"],
)
def test_each_item_is_stored_once(tmp_path, make, codec):
    store, items = DeadLetters(tmp_path, codec=codec), [make(f"{n:020000}") for n in range(100)]
    store.add([letter(item) for item in items])
    assert file_of(store).stat().st_size < 1.1 * 100 * 20_000
    assert [each.item for each in store] == items
    assert all(f"{n:020000}" in each.item for n, each in enumerate(store.previews()))


@pytest.mark.parametrize("codec", [None, pickle])
def test_in_a_hurry_an_object_is_stored_without_its_fields(tmp_path, codec, monkeypatch):
    shared = ["text"]
    item = {"point": Point(shared, shared), "rich": RICH}
    monkeypatch.setattr(pickles, "_standard", lambda *_, **__: pytest.fail("too slow"))
    (store := DeadLetters(tmp_path, codec=codec)).add([letter(item)], hurry_at=0)
    assert [each.item for each in store] == [item]
    ((shown, whole),) = store.exports()
    assert "without its fields" in shown.item and not whole


@pytest.mark.parametrize(
    ("codec", "item"), [(None, [datetime.now(UTC), Decimal(1), uuid4(), {"a": (1,)}]), (json, {"a": [1]})]
)
def test_in_a_hurry_standard_values_can_still_be_exported(tmp_path, codec, item):
    (store := DeadLetters(tmp_path, codec=codec)).add([letter(item)], hurry_at=0)
    store.add([letter(item)])
    first, second = [(json.loads(each.item), whole) for each, whole in store.exports()]
    assert first == second and first[1] and [each.item for each in store] == [item, item]


def test_saving_at_close_hurries_once_its_share_of_the_time_is_gone(forebay_home, monkeypatch):
    def down(batch):
        raise Unavailable

    hurry_after = DeadLetterWriter.hurry_after
    monkeypatch.setattr(DeadLetterWriter, "hurry_after", lambda self, seconds: hurry_after(self, 0))
    batcher = Batcher(down, name="events")
    batcher.put(Point(1, 2))
    with pytest.raises(Unwritten):
        batcher.close(timeout=0)
    store = DeadLetters(forebay_home / "events")
    wait_until(store.count)
    assert [(each.item, whole) for each, (_, whole) in zip(store, store.exports(), strict=True)] == [
        (Point(1, 2), False)
    ]


def test_letters_added_at_shutdown_are_not_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.storage.letters.store._BYTES_PER_COMMIT", 100_000)
    store = DeadLetters(tmp_path, max_bytes=50_000)
    letters = [letter("x" * 1000, stream="s", number=n, attempts=n % 3) for n in range(500)]
    assert store.add(letters, unbounded=True) == 500
    assert [replace(each, id=None) for each in store] == letters


def test_a_store_that_was_tampered_with_runs_no_code_when_it_is_shown(store, tmp_path):
    store.add([letter(1)])
    with closing(sqlite3.connect(file_of(store))) as connection, connection:
        connection.execute("UPDATE letters SET data = ?", [pickle.dumps(Tripwire(tmp_path / "tripped"))])
    assert [each.replayable for each in store.previews()] == [False]
    assert not (tmp_path / "tripped").exists()


@pytest.mark.parametrize(
    ("template", "groups"),
    [
        ('InvalidTextRepresentation: invalid input syntax for type integer: "{word}"\nCONTEXT: {n}', 1),
        ("IntegrityError: (1062, \"Duplicate entry '{word}' for key 'PRIMARY'\")", 1),
        ("ValueError: no user called {word}", 1),
        ("KeyError: '{word}'", 1),
        ("not JSON: expected value at line 1 column {n}", 1),
        ('NotNullViolation: null value in column "c{two}" of relation "t"\nDETAIL: ({n}, {word})', 2),
        ("Refusal: https://host/~1a answered 40{two}: {word}@example.com is unknown", 2),
        ("Refusal: a value does not fit its column's type (SQLSTATE 2200{two}): bad: '{word}'", 2),
        ('Refusal: a row fails a check (SQLSTATE 23514): "c{two}_check": Failing row contains ({word})', 2),
        ("Refusal: a value does not fit (error 136{two}): Incorrect value: '{word}' at row {n}", 2),
        ("Refusal: a row breaks a constraint (SQLITE_CONSTRAINT_CHECK): failed: c{n} > 0", 1),
    ],
)
def test_letters_are_grouped_whatever_values_their_errors_quote(store, template, groups):
    words = map("".join, itertools.product("abcdefg", repeat=3))
    errors = [template.format(n=n, word=next(words), two=n % 2) for n in range(300)]
    store.add([letter(0, error="not JSON: a lone surrogate"), *(letter(1, error=error) for error in errors)])
    found = store.groups()
    assert [group.letters for group in found] == [300 // groups] * groups + [1]
    assert found[0].error == errors[0]


def test_one_error_with_many_bare_values_does_not_hide_the_others_of_its_class(store):
    errors = [f"BadItem: user {name} is unknown" for name in "abcdefghijklmnop"]
    errors += ["BadItem: the date is in the future"] * 3 + ["BadItem: amount -5 is negative"]
    store.add([letter(0, error=error) for error in errors])
    assert [group.letters for group in store.groups()] == [16, 3, 1]


def test_a_tiny_bound_takes_what_it_can(tmp_path):
    with pytest.raises(StorageError, match="max_dead"):
        DeadLetters(tmp_path / "a", max_bytes=1).add([letter(1)])
    assert 0 < DeadLetters(tmp_path / "b", max_bytes=2000).add([letter(1)] * 500) < 500


def test_iteration_covers_many_pages_and_ends_though_letters_keep_coming(store):
    store.add([letter((n, "x" * 100_000)) for n in range(20)])
    seen = []
    for each in store:
        seen.append(each.item[0])
        store.add([letter("late")])
    assert seen == list(range(20))


def add_some(path, stream):
    for number in range(10):
        DeadLetters(path).add([letter(number, stream=stream, number=number)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_processes_share_a_new_store(store):
    fork = multiprocessing.get_context("fork")
    with ThreadPoolExecutor(3) as threads:
        added = [threads.submit(add_some, store.path, f"thread {n}") for n in range(3)]
        children = [fork.Process(target=add_some, args=(store.path, f"child {n}")) for n in range(3)]
        for child in children:
            child.start()
        for child, future in zip(children, added, strict=True):
            child.join()
            future.result()
    assert len(store) == 60


def test_a_newer_a_foreign_and_a_damaged_file_are_each_named(store, tmp_path):
    store.add([letter(1)])
    with closing(sqlite3.connect(file_of(store))) as newer, closing(sqlite3.connect(tmp_path / "app")) as app:
        newer.execute("PRAGMA user_version = 4")
        app.execute("CREATE TABLE letters (id)")
    (tmp_path / "junk").write_bytes(b"junk" * 500)
    for path, cause in [(store.path, "upgrade"), ("app", "not a dead-letter store"), ("junk", "damaged")]:
        with pytest.raises(StorageError, match=cause):
            DeadLetters(tmp_path / path).add([letter(2)])


def test_a_folder_that_cannot_be_made_raises(store, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EROFS, "read-only")

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(OSError, match="read-only"):
        store.add([letter(1)])


def test_home_keeps_names_apart_and_inside(forebay_home, monkeypatch, tmp_path):
    names = ["events", "a/b", "a_b", "a:b", "..", ".", "../x", "é", "è", "\0", "x" * 300, "x" * 301, "\ud800"]
    paths = [home(name) for name in names]
    assert paths[0] == forebay_home / "events"
    assert len(set(paths)) == len(names)
    assert all(path.resolve().parent == forebay_home.resolve() and len(path.name) < 120 for path in paths)
    assert not list(forebay_home.iterdir())
    monkeypatch.delenv("FOREBAY_HOME")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert home("events") == tmp_path / "forebay" / "events"


def test_a_store_that_cannot_be_reached_does_not_read_as_empty(store):
    store.path.symlink_to(store.path)  # unlike a folder's mode, this stops root too
    with pytest.raises(OSError, match="symbolic links"):
        len(store)
