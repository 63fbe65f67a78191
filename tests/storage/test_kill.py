"""Real `kill -9`, at random moments, into a table with no key. FOREBAY_KILL_ROUNDS sets how often."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from forebay import Batcher, DeadLetters
from forebay.sinks import SQLite
from tests.servers.process import wait_until
from tests.storage.items import query

ROUNDS = int(os.environ.get("FOREBAY_KILL_ROUNDS", "20"))


class Victim:
    def __init__(self, parent, tmp_path, serial):
        self.parent, self.first = parent, serial * 10**7
        self.log = tmp_path / f"{serial}.log"
        self.log.touch()
        self.pid = self._ask("start", self.first, serial, self.log)

    def _ask(self, *words):
        print(*words, file=self.parent.stdin, flush=True)
        return int(self.parent.stdout.readline())

    def kill(self, random):
        """Gives the ids that it had acknowledged, and the one that it may have been putting."""
        wait_until(lambda: self.log.stat().st_size, "the producer")
        time.sleep(random.choice([0.02, 0.3]) * random.random())
        assert self._ask("kill", self.pid) == -signal.SIGKILL
        acknowledged = [int(line) for line in self.log.read_text().split("\n")[1:-1]]
        self.log.unlink()
        return acknowledged, self.first + len(acknowledged)


@pytest.mark.timeout(60 + 5 * ROUNDS)
@pytest.mark.parametrize("workers", [1, 2])
def test_every_acknowledged_id_is_there_exactly_once(tmp_path, workers):
    database, random = tmp_path / "app.db", Random(workers)
    query(database, "CREATE TABLE events (id, good CHECK (good))")
    acknowledged, unsure, running = set(), set(), []
    command = [sys.executable, Path(__file__).with_name("victim.py"), tmp_path / "dir", database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        for serial in range(ROUNDS + workers - 1):
            running.append(Victim(parent, tmp_path, serial))
            while running and (len(running) == workers or serial == ROUNDS + workers - 2):
                ids, last = running.pop(random.randrange(len(running))).kill(random)
                acknowledged.update(ids)
                unsure.add(last)
    with Batcher(SQLite(database, "events"), dir=tmp_path / "dir"):
        pass

    dead = [letter.item["id"] for letter in DeadLetters(tmp_path / "dir")]
    found = Counter(query(database, "SELECT id FROM events") + dead)
    print(
        f"{ROUNDS} kills, {workers} at a time: {len(acknowledged):,} acknowledged, {len(dead):,} of them bad"
    )
    assert len(acknowledged) > ROUNDS
    assert acknowledged - found.keys() == set()
    assert [number for number, times in found.items() if times > 1] == []
    assert found.keys() - acknowledged <= unsure
    assert all(number % 211 == 210 for number in dead)
    assert not list((tmp_path / "dir").rglob("*.seg"))
