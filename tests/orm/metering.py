"""The sinks of docs/recipes/metering.md for every library and database, and workers that feed them.

As a program it forks the workers, so that each starts quickly, and prints how many puts each one finished.
"""

import json
import os
import signal
import sys
from collections import Counter
from itertools import count, islice
from random import Random

from forebay import Batcher, Retry
from forebay.sinks import Tables
from tests.orm.functions import transaction
from tests.orm.shop import Shop

QUICKLY = Retry(initial=0.01, max_delay=0.05)
BAD_TENANT = -1
"""Only the second table refuses it, once the first has taken the event."""


def create(shop, way):
    """Unless clients resend, the events have no key, so only the ledger keeps them from being doubled."""
    shop.db.create(f"id INT {'PRIMARY KEY' * (way == 'resent')}, tenant INT NOT NULL")
    shop.db.create("tenant INT PRIMARY KEY CHECK (tenant >= 0), calls INT", "totals")


def events(run, way):
    for place in count():
        number = place - 3 if way == "resent" and place % 4 == 3 else place
        yield {"id": run * 100_000 + number, "tenant": BAD_TENANT if number % 61 == 60 else number * 3 % 7}


def make_sink(shop, way):
    if way != "tables":
        return transaction(shop, bill)
    totals = shop.table("totals", key="tenant", on_conflict="update", add="calls")
    return shop.keep(Tables({"events": shop.table("events"), "totals": totals}, rows, name="metering"))


def rows(event):
    yield "events", event
    yield "totals", {"tenant": event["tenant"], "calls": 1}


def bill(lent, events):
    insert, add = (
        "INSERT INTO events VALUES (?, ?) ON CONFLICT DO NOTHING",
        "ON CONFLICT (tenant) DO UPDATE SET",
    )
    if lent.vendor == "mysql":
        insert, add = "INSERT IGNORE INTO events VALUES (?, ?)", "ON DUPLICATE KEY UPDATE"
    calls = Counter()
    for event in sorted(events, key=lambda event: event["id"]):
        if lent.run(insert, event["id"], event["tenant"]):
            calls[event["tenant"]] += 1
    for tenant, new in sorted(calls.items()):
        lent.run(f"INSERT INTO totals VALUES (?, ?) {add} calls = totals.calls + ?", tenant, new, new)


def start(sink, items, **options):
    """Fork a worker. Gives its id, and a file in which it writes a dot for each put."""
    read, write = os.pipe()
    if child := os.fork():
        os.close(write)
        return child, open(read, "rb")
    signal.alarm(300)  # if the test is killed, and its server with it, this worker would wait for ever
    with Batcher(sink, batch_size=20, capacity=60, put_timeout=None, retry=QUICKLY, **options) as batcher:
        for item in items:
            batcher.put(item)
            os.write(write, b".")
    os._exit(0)


def kill_in_turn(sink, way, folder, runs):
    random = Random(1)
    for run in range(runs):
        child, dots = start(sink, events(run, way), dir=folder, concurrency=1 + run % 3)
        with dots:
            seen = dots.read(random.randrange(130, 200))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            yield len(seen + dots.read())


def run_together(sink, way, folder, runs):
    """If clients resend, all workers get the same events."""
    feeds = [islice(events(0 if way == "resent" else run, way), 300) for run in range(runs)]
    for child, dots in [start(sink, feed, dir=folder, concurrency=2) for feed in feeds]:
        with dots:
            yield len(dots.read())
        assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    plan, library, url, way, folder, runs = sys.argv[1:]
    print(json.dumps(list(globals()[plan](make_sink(Shop(library, url), way), way, folder, int(runs)))))
