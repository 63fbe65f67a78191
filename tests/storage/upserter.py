"""A worker: `upserter.py DIR DATABASE FIRST STEP`. It upserts "before" until stdin ends, then "after"."""

import select
import sys

from forebay import Batcher
from forebay.sinks import SQLite

KEYS = 2000

folder, database, first, step = sys.argv[1:]
sink = SQLite(database, "rows", key="id", on_conflict="update")
with Batcher(sink, dir=folder, batch_size=500, capacity=KEYS, put_timeout=None) as batcher:
    keys = range(int(first), KEYS, int(step))
    batcher.put_many({"id": key, "v": "before"} for key in keys)
    print("ready", flush=True)
    while not select.select([sys.stdin], [], [], 0.005 * (int(step) - 1))[0]:
        batcher.put_many({"id": key, "v": "before"} for key in keys)
    batcher.put_many({"id": key, "v": "after"} for key in keys)
