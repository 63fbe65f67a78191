"""A producer to be killed: `victim.py DIR DATABASE FIRST_ID SEED`. It prints each id once `put` returns."""

import itertools
import os
import sys
from random import Random

from forebay import Batcher
from forebay.sinks import SQLite

folder, database, first, seed = sys.argv[1:]
random = Random(seed)
options = {
    "batch_size": random.choice([1, 7, 50, 200]),
    "capacity": random.choice([200, 1000]),
    "max_wait": random.choice([0, 0.01]),
    "concurrency": random.choice([1, 1, 3]),
    "key": random.choice([None, None, lambda row: row["id"] % 3]),
    "overflow": random.choice(["block", "spill"]),
    "fsync": random.random() < 0.2,
    "max_disk": random.choice([2**16, 2**17]),
}
batcher = Batcher(SQLite(database, "events"), dir=folder, put_timeout=None, **options)
os.write(1, b"ready\n")
for number in itertools.count(int(first)):
    batcher.put({"id": number, "good": number % 211 != 210})
    os.write(1, b"%d\n" % number)
