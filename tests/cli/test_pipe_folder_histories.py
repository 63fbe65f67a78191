"""Random histories of a folder, checked against a model that knows what each file really is.

No run writes a row that it should not, status 0 leaves none unwritten, and each refusal has a cause.
"""

import gzip
import json
import os
import random
import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from tests.cli.killing import run, run_killed, seeds, table
from tests.cli.piping import lines

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TEXTS = {
    "jsonl": lines,
    "csv": lambda ids: "id\n" + "".join(f"{id}\n" for id in ids),
    "json": lambda ids: json.dumps([{"id": id} for id in ids]),
}


@dataclass(eq=False)
class File:
    name: str
    ids: list
    done: int = 0
    """How many of its rows have been written, or skipped as a copy."""
    edited: bool = False
    """Rows were written from its path that it no longer starts with."""
    maybe_edited: bool = False
    """A run may have read such rows, without writing them."""
    # Since the last run that loaded it to its end:
    renamed: bool = False
    changed: bool = False
    compressed: bool = False
    reload: bool = False


class History:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.format = self.chance.choice(list(TEXTS))
        self.files, self.removed, self.rows = [], [], []
        self.numbers, self.clock = count(1), count(10**9, 10)
        self.loaded_texts, self.read_texts = set(), set()
        self.was_killed = self.may_have_gap = False

    def new_name(self):
        return f"in/{self.chance.choice('abcdefgh')}{next(self.numbers)}x.{self.format}"

    def new_ids(self):
        return [next(self.numbers) for _ in range(self.chance.randint(1, 5))]

    def save(self, file):
        text = TEXTS[self.format](file.ids).encode()
        Path(file.name).write_bytes(gzip.compress(text) if file.name.endswith(".gz") else text)
        os.utime(file.name, (0, next(self.clock)))

    def add(self, ids=None, **fields):
        self.files.append(File(fields.pop("name", None) or self.new_name(), ids or self.new_ids(), **fields))
        self.save(self.files[-1])

    def copy(self, file):
        self.add(list(file.ids))

    def copy_start(self, file):
        self.add(file.ids[: self.chance.randint(1, len(file.ids))])

    def copy_and_extend(self, file):
        self.add(file.ids + self.new_ids())

    def append(self, file):
        file.ids, file.changed = file.ids + self.new_ids(), True
        self.save(file)

    def edit(self, file):
        if not file.renamed:  # a file with another name and another text is a new file
            file.ids[self.chance.randrange(file.done or len(file.ids))] = next(self.numbers)
            file.edited, file.changed = file.done > 0, True
            file.maybe_edited = file.maybe_edited or self.was_killed
            self.save(file)

    def rename(self, file):
        if not (file.edited or file.maybe_edited or file.compressed or file.reload):
            name = self.new_name() + ".gz" * file.name.endswith(".gz")
            os.rename(file.name, name)
            file.name, file.renamed = name, True

    def compress(self, file):
        if not file.renamed:
            old = file.name
            file.name = old.removesuffix(".gz") if old.endswith(".gz") else f"{old}.gz"
            file.compressed = True
            self.save(file)
            os.remove(old)

    def remove(self, file):
        os.remove(file.name)
        self.files.remove(file)
        self.removed += [] if file.renamed else [file]

    def replace_removed(self, _):
        if self.removed:
            old = self.removed.pop()
            self.add(name=old.name, edited=old.done > 0, maybe_edited=True, done=0)

    def has_cause(self, file):
        others = {tuple(other.ids) for other in self.files if other is not file}
        is_copy = tuple(file.ids) in self.read_texts | others
        is_new = not file.done or (file.renamed and file.changed)
        return file.edited or file.maybe_edited or (file.renamed and file.changed) or (is_new and is_copy)

    def check_rows(self, skip_copies, refused):
        """`refused` is None after a kill."""
        rows = table()
        added, self.rows = rows[len(self.rows) :], rows
        assert {name for name, _ in added} <= {file.name for file in self.files}
        begun = []
        for file in self.files:
            ids = [id for name, id in added if name == file.name]
            is_unknown = file.edited or (file.renamed and file.changed and file.done)
            if ids and file.reload and (is_unknown or file.maybe_edited) and ids[0] == file.ids[0]:
                file.done, file.edited, is_unknown = 0, False, False
            assert not (ids and file.edited), file
            assert ids == file.ids[file.done : file.done + len(ids)], file
            if ids and not file.done and not file.reload:
                assert tuple(file.ids) not in [*self.loaded_texts, *begun], f"{file} is a copy"
                begun.append(tuple(file.ids))
            file.done += len(ids)
            if ids:
                file.maybe_edited = file.renamed = file.changed = file.compressed = False
            if refused is None:
                continue
            if file.name in refused:
                assert self.has_cause(file), file
                assert not file.reload, file
                continue
            assert not file.edited, file
            if file.done < len(file.ids):
                assert (skip_copies, file.reload, self.has_cause(file)) == (True, False, True), file
                file.done = len(file.ids)
            elif ids and not file.reload:
                self.loaded_texts.add(tuple(file.ids))
            file.maybe_edited = file.renamed = file.changed = file.compressed = file.reload = False

    def arguments(self, skip_copies):
        reloads = [word for file in self.files if file.reload for word in ("--reload", file.name)]
        return ["in", *reloads, *["--skip-copies"] * skip_copies]

    def run(self, skip_copies=False):
        """Gives the files that were refused."""
        result = run(*self.arguments(skip_copies))
        errors = re.findall("^Error: (.*)", result.stderr, re.MULTILINE)
        refused = {found[1] for error in errors if (found := re.search(r"--reload (\S+)", error))}
        gaps = [error for error in errors if error.startswith("lines may be missing")]
        assert (result.exit_code, len(errors)) == (int(bool(errors)), len(refused) + len(gaps)), result.stderr
        assert self.was_killed or not gaps, result.stderr
        self.check_rows(skip_copies, refused)
        self.read_texts |= {tuple(file.ids) for file in self.files if file.name not in refused}
        return [file for file in self.files if file.name in refused]

    def kill(self):
        skip_copies, self.was_killed = self.chance.random() < 0.2, True
        run_killed(self.chance.randint(1, 10), *self.arguments(skip_copies))
        self.check_rows(skip_copies, None)
        self.read_texts |= {tuple(file.ids) for file in self.files}
        if skip_copies:  # the table does not show which files it had skipped
            self.run(skip_copies)

    def play(self):
        os.mkdir("in")
        changes = [self.copy, self.copy_start, self.copy_and_extend, self.append, self.append, self.edit]
        changes += [self.rename, self.compress, self.remove, self.replace_removed, lambda _: self.add()]
        self.add()
        for _ in range(4):
            for _ in range(self.chance.randint(0, 4)):
                self.chance.choice(changes)(self.chance.choice(self.files))
                if not self.files:
                    self.add()
            if self.chance.random() < 0.3:
                self.kill()
            else:
                for file in self.run(skip_copies=self.chance.random() < 0.3):
                    file.reload = self.chance.random() < 0.5
        for file in self.run():
            file.reload = True
        if any(file.reload for file in self.files):
            assert self.run() == []


@pytest.mark.parametrize("seed", seeds(quick=12))
def test_a_history_of_a_folder(seed):
    History(seed).play()
