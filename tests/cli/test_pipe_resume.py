"""`forebay pipe --dir` and `--follow`: each line once, whatever happens to the file or the process."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from forebay import DeadLetters
from tests.cli.piping import DB, append, finish, function, ids, lines, noted, pipe, piping, until, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

RESUMED = (*DB, "--dir", "state", "--json")
KILLED_AFTER_COMMIT = """import os
from forebay.sinks import SQLite
table = SQLite("events.db", "events", create=True)
def save(rows):
    table(rows)
    if os.path.exists("die"):
        os.remove("die")
        os.kill(os.getpid(), 9)
"""


def run(*flags, name="in.jsonl", status=0):
    """How many lines it read."""
    result = pipe(name, *RESUMED, *flags)
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)["read"]


def test_a_grown_file_is_read_from_where_it_was_left():
    write(lines(range(700)))
    assert (run(), run()) == (700, 0)
    append("\nbad\n" + lines([700]))
    assert (run(status=3), run()) == (2, 0)
    assert ids() == list(range(701))
    assert [letter.origin for letter in DeadLetters("state")] == ["in.jsonl:702"]


@pytest.mark.parametrize("between", ["\n", "\r\n", ""])
def test_a_last_row_with_no_newline_is_written_once(between):
    write('{"id": 1}\n{"id": 2}')
    assert (run(), run()) == (2, 0)
    append(between + lines([3]) + "bad\n")
    run(status=3)
    assert ids() == [1, 2, 3]
    assert not between or [letter.origin for letter in DeadLetters("state")] == ["in.jsonl:4"]


@pytest.mark.parametrize("before", [[], [1]])
def test_a_half_written_line_is_a_dead_letter_until_it_is_finished(before):
    write(lines(before) + '{"id": 2')
    for _ in range(2):
        run(status=3)
        assert len(DeadLetters("state")) == 1
    append("2}\n" + lines([3]))
    run()
    assert (ids(), len(DeadLetters("state"))) == ([*before, 22, 3], 0)


@pytest.mark.parametrize("new", [range(200, 210), range(200, 300), range(200, 900)])
def test_a_replaced_file_is_refused_until_it_is_reloaded(new):
    write(lines(range(100, 200)))
    run()
    write(lines(new))
    refused = pipe("in.jsonl", *RESUMED)
    assert (refused.exit_code, refused.stderr.endswith("pass --reload in.jsonl\n")) == (1, True)
    assert (run("--reload", "in.jsonl"), run("--reload", "in.jsonl"), run()) == (len(new), 0, 0)
    assert ids() == [*range(100, 200), *new]


def test_a_file_overwritten_while_it_is_read_is_not_spliced(monkeypatch):
    monkeypatch.setattr("forebay.sources.files.content.BLOCK_BYTES", len(lines(range(100, 110))))
    write(lines(range(100, 200)))
    write(lines(range(200, 300)), "new")
    dest = function("note(rows)\nif rows[0]['id'] == 100: __import__('shutil').copy('new', 'in.jsonl')")
    result = pipe("in.jsonl", dest, "--capacity", 5)
    assert (result.exit_code, sum(noted(), [])) == (1, list(range(100, 110)))  # noqa: RUF017
    assert "overwritten" in result.stderr


def test_an_edited_file_is_neither_skipped_nor_doubled_unasked():
    write(lines(range(1000, 3000)))
    run()
    write(lines(range(1000, 3000)).replace("2000", "9999"))
    result = pipe("in.jsonl", *RESUMED)
    assert (result.exit_code, len(ids())) == (1, 2000)
    assert "--reload in.jsonl" in result.stderr
    assert (run("--from-start"), run(), len(ids())) == (2000, 0, 4000)


@pytest.mark.parametrize(
    ("rotate", "name"), [(os.rename, "in-2026-03-01.jsonl"), (shutil.copy, "in.jsonl.1")]
)
def test_a_file_rotated_between_runs_is_finished_first(rotate, name):
    write(lines([1]))
    run()
    append(lines([2]))
    rotate("in.jsonl", name)
    write(lines([3]))
    assert (run(), run(), ids()) == (2, 0, [1, 2, 3])


@pytest.mark.parametrize("first_survives", [True, False])
def test_files_that_came_and_went_between_runs_are_read_in_order(first_survives):
    def write_on(day, text, name):
        write(text, name)
        os.utime(name, (day * 86400, day * 86400))

    write_on(1, lines([-1]), "in.jsonl.12")  # from before the first run
    write_on(2, lines([1]), "in.jsonl")
    run()
    os.remove("in.jsonl")
    if first_survives:
        write_on(3, lines([1, 2]), "in.jsonl.11")
    for day, id, ending in [(4, 3, ".10"), (4, 4, ".9"), (5, 5, "-20260302"), (6, -2, ".bak"), (7, 6, "")]:
        write_on(day, lines([id]), f"in.jsonl{ending}")
    write_on(8, lines([6]), "in.jsonl.1")  # copied, and not yet truncated
    run(status=0 if first_survives else 1)
    assert (run(), ids()) == (0, [1, 2, 3, 4, 5, 6] if first_survives else [1, 3, 4, 5, 6])


@pytest.mark.parametrize("replaced", [False, True])
def test_a_kill_between_a_commit_and_its_checkpoint(replaced):
    write(KILLED_AFTER_COMMIT, "dying.py")
    write(lines(range(100)), "app.log")
    Path("die").touch()
    arguments = ("app.log", "dying:save", "--dir", "state", "--batch-size")
    with piping(*arguments, 30) as process:
        assert finish(process)[0] == -signal.SIGKILL
    assert ids() == list(range(30))
    if replaced:
        write(lines(range(500, 600)), "app.log")
    with piping(*arguments, 7) as process:
        status, _, stderr = finish(process)
    assert status == (1 if replaced else 0)
    assert ids() == ([*range(30), *range(500, 600)] if replaced else list(range(100)))
    assert ("is gone" in stderr) == replaced


def test_kills_at_random_moments_leave_each_line_once():
    chance, total = random.Random(4), 20_000
    write("".join("bad\n" if id % 1000 == 999 else lines([id]) for id in range(total)))
    for goal in sorted(chance.sample(range(total - 1000), 5)):
        with piping("in.jsonl", *RESUMED, "--batch-size", chance.randint(20, 200)):
            until(lambda: len(ids()) > goal)  # noqa: B023
    pipe("in.jsonl", *RESUMED)
    assert ids() == [id for id in range(total) if id % 1000 != 999]
    assert len(DeadLetters("state")) == 20


def test_a_second_pipe_on_the_same_file_is_refused():
    write(lines([1]))
    with piping("in.jsonl", *RESUMED, "--follow"):
        until(ids)
        result = pipe("in.jsonl", *RESUMED)
    assert (result.exit_code, ids()) == (1, [1])
    assert "another forebay pipe" in result.stderr


@pytest.mark.parametrize("flags", [(), ("--dir", "state")])
def test_follow_through_half_lines_rotation_and_truncation(flags):
    def reaches(last):
        until(lambda: last in ids())
        assert ids() == list(range(1, last + 1))

    write("")
    with piping("in.jsonl", *DB, "--follow", "--json", *flags) as process:
        append(lines([1]) + '{"id"')
        reaches(1)
        append(": 2}\n" + '{"id": "taken back')
        reaches(2)
        os.truncate("in.jsonl", len(lines([1, 2])))
        append(lines([3]))
        reaches(3)

        os.rename("in.jsonl", "in.jsonl.1")
        write("")
        append(lines([4]), "in.jsonl.1")
        reaches(4)
        append('{"id": 5}', "in.jsonl.1")
        append(lines([6]))
        reaches(6)

        write(lines([6, 7]), "longer")
        os.replace("longer", "in.jsonl")
        reaches(7)

        write(lines([6, 7, 8]), "in.jsonl.2")
        write(lines(range(9, 20)) + '{"id": 2')
        reaches(19)
        status, figures, _ = finish(process, signal.SIGTERM)
    assert (status, figures["read"], figures["dead"]) == (0, 19, 0)
    if flags:
        append("0}\n")
        assert (run(), ids()) == (1, list(range(1, 21)))


def test_follow_misses_no_file_that_comes_and_goes_during_an_outage():
    write(lines([1, 2, 3]))
    dest = function("note(rows)\nwhile not os.path.exists('go'): time.sleep(0.01)")
    with piping("in.jsonl", dest, "--follow", "--capacity", 1) as process:
        until(noted)
        for id in (4, 5):
            write(lines([id]), "new")
            os.replace("new", "in.jsonl")
            if not os.path.isdir(descriptors := f"/proc/{process.pid}/fd"):
                pytest.skip("needs /proc to see that the new file has been opened")
            until(lambda: any(has_file(each) for each in Path(descriptors).iterdir()))
        Path("go").touch()
        until(lambda: len(noted()) == 5)
    assert noted() == [[1], [2], [3], [4], [5]]


@pytest.mark.parametrize("truncated", [False, True])
def test_follow_misses_no_file_that_it_never_saw_at_the_path(truncated):
    write(lines([1, 2, 3]))
    os.utime("in.jsonl", (1000, 1000))
    dest = function("note(rows)\nwhile not os.path.exists('go'): time.sleep(0.01)")
    with piping("in.jsonl", dest, "--follow", "--capacity", 1) as process:
        until(noted)
        (shutil.copy2 if truncated else os.rename)("in.jsonl", "in.jsonl.2")
        write(lines([4]), "in.jsonl.1")
        write(lines([5]))
        Path("go").touch()
        until(lambda: [5] in noted())
        assert finish(process, signal.SIGTERM)[0] == 0
    assert noted() == [[1], [2], [3], [4], [5]]


def has_file(descriptor):
    try:
        return descriptor.samefile("in.jsonl")
    except FileNotFoundError:
        return False
