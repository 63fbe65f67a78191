"""`forebay pipe` under the real logrotate: every line once, or a failing status that names the gap."""

import gzip
import os
import shutil
import signal
import subprocess
from itertools import count

import pytest

from forebay import DeadLetters
from tests import needs
from tests.cli.piping import DB, append, finish, ids, lines, load, piping, until, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

MODES = [
    "create",
    "create compress",
    "create compress delaycompress",
    "copytruncate",
    "copytruncate compress",
    "copytruncate compress delaycompress",
]


def rotate(mode, keep=9, name="app.log"):
    """With a configuration and a state file of its own."""
    settings = "\n".join([f"rotate {keep}", *mode.split()]).replace("=", " ")
    write(f'"{os.path.abspath(name)}" {{\n{settings}\n}}\n', "logrotate.conf")
    os.chmod("logrotate.conf", 0o600)
    program = needs.program("logrotate")
    subprocess.run([program, "--force", "--state", "logrotate.state", "logrotate.conf"], check=True)


@pytest.mark.parametrize("mode", [*MODES, "create extension=.log", "copytruncate compress extension=.log"])
def test_rotation_between_runs(mode):
    numbers = count(1)

    def log():
        append(lines([next(numbers)]), "app.log")

    log()
    load("app.log")
    log()
    rotate(mode)
    load("app.log")  # the new file is empty
    for _ in range(3):
        log()
        rotate(mode)
    log()
    load("app.log")
    load("app.log*")
    assert ids() == [1, 2, 3, 4, 5, 6]


def test_rotation_while_following():
    names = [f"{index}.log" for index in range(len(MODES))]
    for name in names:
        write("", name)
    with piping("*.log", *DB, "--follow", "--dir", "state") as process:
        for step in range(4):
            for index, (name, mode) in enumerate(zip(names, MODES, strict=True)):
                first = index * 10_000 + step * 1000
                append(lines(range(first, first + 500)), name)
                if step:
                    rotate(mode, name=name)
            if step != 2:
                until(lambda: len(ids()) >= (step + 1) * 500 * len(MODES))  # noqa: B023
        status, _, said = finish(process, signal.SIGTERM)
    assert status == 0, said
    for index in range(len(MODES)):
        expected = [index * 10_000 + step * 1000 + id for step in range(4) for id in range(500)]
        assert [id for id in ids() if id // 10_000 == index] == expected


@pytest.mark.parametrize("mode", ["create compress", "copytruncate"])
@pytest.mark.parametrize(("first", "keep"), [([1], 0), ([1], 2), ([], 2)])
def test_a_file_that_was_rotated_out_unread_is_a_gap(mode, first, keep):
    write(lines(first), "app.log")
    load("app.log")
    for id in (2, 3, 4):
        append(lines([id]), "app.log")
        rotate(mode, keep)
    append(lines([5]), "app.log")
    said = load("app.log", status=1).splitlines()[-1]
    assert said.startswith("Error: lines may be missing: ")
    assert "app.log" in said
    load("app.log")
    assert ids() == [*first, *([3, 4] if keep else []), 5]


def test_a_gap_is_reported_when_the_rotated_files_are_sources_too():
    write(lines([1]), "app.log")
    load("app.log*")
    rotate("create", keep=1)
    load("app.log*")
    for id in (2, 3):
        append(lines([id]), "app.log")
        rotate("create", keep=1)
    assert "lines may be missing" in load("app.log*", status=1)
    assert ids() == [1, 3]


@pytest.mark.parametrize("is_copy", [True, False])
def test_a_counter_before_the_suffix_makes_a_log_only_if_that_file_has_the_lines_read(is_copy):
    write(lines([1]))
    load("in.jsonl")
    write(lines([1, 2] if is_copy else [2]), "in.1.jsonl")
    write(lines([3]))
    assert ("--reload" in load("in.jsonl", status=0 if is_copy else 1)) != is_copy
    assert ids() == ([1, 2, 3] if is_copy else [1])


@pytest.mark.parametrize(
    ("mode", "rotated"),
    [
        ("create extension=.log", None),
        ("create compress extension=.log", "app.1.log.gz"),
        ("copytruncate extension=.log", "app.1.log"),
        ("create olddir=old", "old/app.log.1"),
        ("copytruncate compress olddir=old", "old/app.log.1.gz"),
    ],
)
def test_lines_rotated_out_of_a_log_that_was_empty_are_loaded_or_reported(mode, rotated):
    os.mkdir("old")
    write("", "app.log")
    os.utime("app.log", (0, 0))
    load("app.log")
    append(lines([1]), "app.log")
    rotate(mode)
    append(lines([2]), "app.log")
    if rotated:
        assert f"{rotated} may be its rotated copy" in load("app.log", status=1)
        load("app.log", rotated)
    else:
        load("app.log")
    assert sorted(ids()) == [1, 2]


@pytest.mark.parametrize("mode", ["create", "create compress", "copytruncate"])
def test_lines_that_pass_through_a_log_that_was_always_empty_are_a_gap(mode):
    write("", "app.log")
    os.utime("app.log", (0, 0))
    load("app.log")
    for id in (1, 2):
        append(lines([id]), "app.log")
        rotate(mode, keep=1)
    assert "lines may be missing" in load("app.log", status=1)
    load("app.log")
    assert ids() == [2]


def test_an_empty_log_that_gets_its_first_lines_beside_another_workers_log_is_no_gap():
    write("", "app.log")
    load("app.log")
    write(lines([1]), "app.log")
    write(lines([2]), "app-2.log")
    load("app.log")
    assert ids() == [1]


def test_an_empty_log_that_was_moved_out_of_sight_is_a_gap():
    os.mkdir("logs")
    os.mkdir("archive")
    write("", "logs/app.log")
    load("logs/app.log")
    append(lines([1]), "logs/app.log")
    rotate("create olddir=../archive", name="logs/app.log")
    append(lines([2]), "logs/app.log")
    assert "lines may be missing" in load("logs/app.log", status=1)


@pytest.mark.parametrize("mode", ["create", "create compress"])
def test_a_follower_reads_the_lines_that_a_slow_writer_adds_to_a_rotated_file(mode):
    with open("app.log", "a", buffering=1) as slow, piping("app.log", *DB, "--follow") as process:
        slow.write(lines([1]))
        until(ids)
        rotate(mode, keep=1)
        append(lines([2]), "app.log")
        until(lambda: 2 in ids())  # so the follower has moved on
        slow.write(lines([3, 4]))
        rotate(mode, keep=1)
        append(lines([5]), "app.log")
        until(lambda: 5 in ids())
        status, _, said = finish(process, signal.SIGTERM)
    assert (status, sorted(ids())) == (0, [1, 2, 3, 4, 5]), said


def test_logs_that_are_not_of_one_rotation_are_never_taken_for_one_another():
    names = ["web-1.log", "web-2.log", "a/app.log", "b/app.log"]
    for name in names:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        write(lines([0]), name)
    load(*names)
    for name in names:
        append(lines([1]), name)
        rotate("create compress", name=name)
    load(".")
    assert sorted(ids()) == [0] * 4 + [1] * 4


def test_of_rotated_files_with_the_same_time_the_highest_counter_comes_first():
    write(lines([1]), "app.log")
    os.utime("app.log", (0, 0))
    load("app.log")
    for id, name in enumerate(["app.3.log", "app.2.log", "app.1.log", "app.log"], 1):
        write(lines([id]), name)
        os.utime(name, (0, 1))
    load("app.log")
    assert ids() == [1, 2, 3, 4]


def test_files_named_like_the_one_that_has_the_last_content_were_rotated_too():
    write(lines([1]), "app.log")
    load("app.log")
    os.rename("app.log", "app-2026-03-01.log")
    for age, (name, id) in enumerate([("app-2026-03-02.log", 2), ("app-7.log", -1), ("app.log", 3)], 1):
        write(lines([id]), name)
        os.utime(name, (0, os.path.getmtime("app-2026-03-01.log") + age))
    load("app.log")
    assert ids() == [1, 2, 3]


def test_the_backups_of_an_edited_file_are_not_taken_for_rotated_files():
    write(lines([1, 2]))
    load("in.jsonl")
    for version in (1, 2):
        shutil.copy("in.jsonl", f"in-{version}.jsonl")
        write(lines([1, 2 + version]))
    assert "was edited" in load("in.jsonl", status=1)
    assert ids() == [1, 2]


def test_a_missing_number_among_the_rotated_files_is_a_gap():
    write(lines([1]), "app.log")
    load("app.log")
    for id in (2, 3):
        rotate("create")
        append(lines([id]), "app.log")
    os.remove("app.log.1")
    assert "app.log.1 is gone" in load("app.log", status=1)


def test_content_that_was_moved_to_another_source_is_no_gap():
    os.mkdir("old")
    write(lines([1]), "app.log")
    load("app.log")
    write(gzip.compress(lines([1, 2]).encode()), "old/app.log.1.gz")
    write(lines([3]), "app.log")
    load("app.log", "old")
    assert sorted(ids()) == [1, 2, 3]


def test_a_copy_and_its_truncated_original_are_loaded_once():
    write(lines([1, 2]), "app.log")
    load("app.log")
    rotate("copytruncate")
    append(lines([3]), "app.log")
    assert "app.log.1 (a copy of app.log)" in load("app.log.1", "app.log")
    assert ids() == [1, 2, 3]


def test_a_copy_that_lacks_lines_which_were_read_is_neither_a_gap_nor_loaded_again():
    write(lines(range(1000)), "app.log")
    load("app.log")
    write(lines(range(998)), "app.log.1")
    write(lines([1000]), "app.log")
    load("app.log")
    load("app.log*")
    assert ids() == list(range(1001))


@pytest.mark.parametrize("mode", ["create", "copytruncate"])
def test_a_log_may_start_with_the_same_line_each_time(mode):
    write(lines([0]), "app.log")
    for id in (1, 2):
        load("app.log")
        append(lines([id]), "app.log")
        rotate(mode)
        append(lines([0]), "app.log")
    load("app.log")
    assert ids() == [0, 1, 0, 2, 0]


@pytest.mark.parametrize("lost", [0, 10])
def test_the_nuls_that_a_writer_leaves_after_a_truncation_are_no_part_of_its_line(lost):
    with open("app.log", "wb", buffering=0) as writer:
        writer.write(lines(range(1000)).encode())
        load("app.log")
        shutil.copy("app.log", "app.log.1")
        writer.write(b"x" * lost)
        os.truncate("app.log", 0)
        writer.write(lines([1000]).encode())
    assert ("10 bytes" in load("app.log", status=1 if lost else 0)) == bool(lost)
    assert (ids(), len(DeadLetters("state"))) == (list(range(1001)), 0)


def test_a_follower_names_a_gap_and_a_refused_file_at_once_and_goes_on():
    write(lines([1]), "app.log")
    with piping("*.log", "*.csv", *DB, "--follow") as process:
        until(ids)
        write(lines([2]), "app.log")
        assert "replaced" in process.stderr.readline()
        assert "lines may be missing" in process.stderr.readline()
        write('id,n\n3,"7,777"\n', "new")
        os.rename("new", "in.csv")
        assert 'in.csv:2: the value in column "n" is ambiguous' in process.stderr.readline()
        until(lambda: ids() == [1, 2])
        assert finish(process, signal.SIGTERM)[0] == 1


def test_a_link_that_is_pointed_elsewhere_is_followed():
    def point_at(day, text):
        os.mkdir(day)
        write(text, f"{day}/a.log")
        os.symlink(day, "next")
        os.replace("next", "now")

    point_at("mon", lines([1]))
    with piping("now/a.log", *DB, "--follow", "--dir", "state") as process:
        until(ids)
        point_at("tue", lines([3]))
        append(lines([2]), "mon/a.log")
        until(lambda: 3 in ids())
        assert finish(process, signal.SIGTERM)[0] == 0
    append(lines([4]), "tue/a.log")
    point_at("wed", lines([5]))
    load("now/a.log")
    assert ids() == [1, 2, 3, 4, 5]
