"""Counters equal the raw table's counts whenever a reader looks, by `Tables` and by a transaction."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import pytest

from forebay import Batcher, DeadLetters
from tests.orm import metering
from tests.orm.commits import CommitRelay
from tests.orm.shop import DRIVERS

pytestmark = pytest.mark.slow

CASES = [
    *((name, way) for name in DRIVERS for way in ("tables", "function", "resent")),
    ("django-postgres", "function"),
    ("django-mariadb", "resent"),
    ("sync-mariadb", "function"),
    ("async-postgres", "resent"),
]
every_case = pytest.mark.parametrize(("shop", "way"), CASES, indirect=["shop"])

# One statement, so that both tables are read as of one moment.
DISAGREEMENTS = (
    "SELECT tenant FROM (SELECT tenant, 1 AS n FROM events UNION ALL SELECT tenant, -calls FROM totals) t "
    "GROUP BY tenant HAVING sum(n) <> 0"
)


@contextmanager
def reader(shop):
    def look():
        looks = 0
        while not done.wait(0.03):
            assert shop.db.sql(DISAGREEMENTS) == []
            looks += 1
        return looks

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        try:
            yield
        finally:
            done.set()
    assert looking.result() > 0 and shop.db.sql(DISAGREEMENTS) == []


def run_workers(plan, shop, way, folder, runs):
    """Gives each worker's number of puts. The last batcher here writes what they have left."""
    command = [sys.executable, "-m", metering.__name__, plan, shop.library, shop.url, way, folder, str(runs)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as program:
        try:
            puts = json.loads(program.communicate(timeout=100 + 30 * runs)[0])  # MySQL may be emulated
        finally:
            with suppress(ProcessLookupError):
                os.killpg(program.pid, signal.SIGKILL)
    with Batcher(metering.make_sink(shop, way), dir=folder, retry=metering.QUICKLY):
        pass
    return puts


def assert_each_event_is_settled_once(shop, folder, put, in_doubt=()):
    stored, letters = shop.db.ids(), list(DeadLetters(folder))
    good = {event["id"] for event in put if event["tenant"] != metering.BAD_TENANT}
    bad = {event["id"] for event in put} - good
    assert len(stored) == len(set(stored))
    assert set(stored) - set(in_doubt) == good - set(in_doubt)
    assert bad and {letter.item["id"] for letter in letters} - set(in_doubt) == bad - set(in_doubt)


@every_case
def test_counters_agree_through_kills_lost_commit_replies_and_bad_rows(shop, way, tmp_path):
    """FOREBAY_KILL_ROUNDS sets the number of kills."""
    metering.create(shop, way)
    with ExitStack() as stack:
        if is_remote := not shop.url.startswith("sqlite"):
            relay = stack.enter_context(CommitRelay(shop.db.server.port))
            relay.lose_every = 4
            shop.use(shop.db.server.url_for(port=relay.port))
        with reader(shop):
            kills = int(os.environ.get("FOREBAY_KILL_ROUNDS", "2"))
            puts = run_workers("kill_in_turn", shop, way, tmp_path / "dir", kills)
        assert len(puts) == kills and (not is_remote or relay.dropped >= 2)
    # A kill may come between a put and its dot, so each run's last event may or may not have been accepted.
    runs = [list(islice(metering.events(run, way), count + 1)) for run, count in enumerate(puts)]
    put = [event for run in runs for event in run]
    assert_each_event_is_settled_once(shop, tmp_path / "dir", put, [run[-1]["id"] for run in runs])


@every_case
def test_four_workers_on_the_same_tables_all_finish(shop, way, tmp_path):
    metering.create(shop, way)
    with reader(shop):
        puts = run_workers("run_together", shop, way, tmp_path / "dir", 4)
    runs = range(1 if way == "resent" else 4)
    put = [event for run in runs for event in islice(metering.events(run, way), puts[run])]
    assert_each_event_is_settled_once(shop, tmp_path / "dir", put)
