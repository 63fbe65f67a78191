"""A remedy names an option in a program, and its flag in a command."""

import sqlite3
from contextlib import closing

import pytest

from forebay import DeadLetters
from forebay.sinks import SQLite
from tests.cli.piping import DB, function, lines, pipe, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_a_workers_error_names_flags_only_while_the_command_runs():
    with closing(sqlite3.connect("events.db")) as db:
        db.execute("CREATE TABLE events (id)")
    write('{"id": 1}\n{"id": 2, "plan": "free"}\n')
    assert pipe("in.jsonl", *DB, "--extra", "error", "--dir", "state").exit_code == 3
    (letter,) = DeadLetters("state")
    assert letter.error.endswith("or pass --create, --extra ignore or --extra-column")
    with pytest.raises(ValueError, match='pass key=, such as key="id"'):
        SQLite("events.db", "events", on_conflict="update")


def test_an_option_that_has_no_flag_is_not_given_one():
    write(lines([1]))
    result = pipe("in.jsonl", function("raise forebay.Broken(forebay.model.spelling.spell('size=len'))"))
    assert result.stderr.endswith("size=len\n")


def test_a_users_own_words_are_left_alone():
    write(lines([1]))
    result = pipe("in.jsonl", function("raise forebay.Broken('no account with id=1, name=amara')"))
    assert result.stderr.endswith("no account with id=1, name=amara\n")
