"""Random histories of a log that is rotated as logrotate would, with runs and kills in between.

No line is written twice, a line that is missing fails a run, and no run fails unless one may be missing.
"""

import gzip
import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest

from tests.cli.killing import run, run_killed, seeds, table
from tests.cli.piping import append, lines, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

NAMES = {"counter": "app.log.{age}", "date": "app.log-2026{serial:04}", "extension": "app.{age}.log"}


class History:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.naming = chance.choice(list(NAMES))
        self.copies = chance.random() < 0.5
        self.compress_from = chance.choice([1, 2, 99])
        self.keep = chance.choice([2, 3, 99, 99])
        self.source = chance.choice(["app.log", "app*"])
        self.numbers, self.serials, self.clock = count(1), count(1), count(10**9, 10)
        self.logged, self.rotated, self.late = [], [], {}
        self.may_have_gap = self.gap_reported = self.was_unread = False

    def touch(self, name):
        os.utime(name, (0, next(self.clock)))

    def log(self, name="app.log"):
        ids = [next(self.numbers) for _ in range(self.chance.randint(1, 5))]
        self.logged += ids
        append(lines(ids), name)
        self.touch(name)
        return ids

    def log_late(self):
        """A writer has yet to move on from the renamed file."""
        if self.rotated and not self.copies and self.compress_from > 1 and not os.path.getsize("app.log"):
            name, serial = self.rotated[0]
            # If no run has seen a line, this leaves the same files as two rotations by copytruncate would.
            self.may_have_gap |= not self.logged and len(self.rotated) == 1
            self.late.setdefault(serial, []).extend(self.log(name))

    def rotate(self):
        older, self.rotated = [("app.log", next(self.serials)), *self.rotated], []
        for age, (old, serial) in reversed(list(enumerate(older, 1))):
            if age > self.keep:
                os.remove(old)
                self.may_have_gap = True
                # As the manual says, nothing shows that a deleted file grew after its rotation.
                self.logged = [id for id in self.logged if id not in self.late.get(serial, ())]
                continue
            name = NAMES[self.naming].format(age=age, serial=serial) + ".gz" * old.endswith(".gz")
            if old == "app.log" and self.copies:
                shutil.copy(old, name)
                self.touch(name)
            else:
                os.rename(old, name)
            if old == "app.log":
                write("", old)
                self.touch(old)
            if age >= self.compress_from and not name.endswith(".gz"):
                write(gzip.compress(Path(name).read_bytes()), f"{name}.gz")
                shutil.copystat(name, f"{name}.gz")
                os.remove(name)
                name += ".gz"
            self.rotated.insert(0, (name, serial))
        # Once an empty file has been copied or compressed, nothing shows which rotated file it became.
        self.may_have_gap |= self.was_unread and (self.copies or self.compress_from < 99)

    def written(self):
        ids = [id for _, id in table()]
        assert len(ids) == len(set(ids))
        return ids

    def run(self):
        result = run(self.source)
        if result.exit_code:
            assert (result.exit_code, self.may_have_gap) == (1, True), result.stderr
            assert result.stderr.count("Error: ") == result.stderr.count("Error: lines may be missing")
        missing = set(self.logged) - set(self.written())
        assert result.exit_code or self.gap_reported or not missing, result.stderr
        self.logged = [id for id in self.logged if id not in missing]
        self.may_have_gap = self.gap_reported = False
        self.was_unread = not os.path.getsize("app.log")

    def kill(self):
        # The kill may come too late, so that the run reports its gaps.
        self.gap_reported |= run_killed(self.chance.randint(1, 8), self.source) == 1
        self.was_unread = True
        self.written()

    def play(self):
        write("", "app.log")
        self.touch("app.log")
        if self.chance.random() < 0.7:
            self.log()
        self.run()
        for _ in range(4):
            for _ in range(self.chance.randint(0, 5)):
                self.chance.choice([self.log, self.log, self.log, self.rotate, self.rotate, self.log_late])()
            (self.kill if self.chance.random() < 0.3 else self.run)()
        self.run()


@pytest.mark.parametrize("seed", seeds(quick=12))
def test_a_history_of_a_log(seed):
    History(seed).play()
