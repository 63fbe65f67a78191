"""How a release's `vN-app` sample is written: `write_app.py STEP` for each step, in an empty /srv/app.

The steps are `refuse`, `kill` and `home`. Then delete dir/status and dir/reserve, and copy the folder here.
"""

import os
import signal
import sqlite3
import sys
import threading
from contextlib import closing

from forebay import BadItem, Batcher
from forebay.sinks import SQLite

all_put = threading.Event()


class KilledAfterCommit(SQLite):
    def __call__(self, batch):
        all_put.wait()
        super().__call__(batch)
        os.kill(os.getpid(), signal.SIGKILL)


def save(batch):
    raise BadItem("no")


if sys.argv[1] == "refuse":
    with closing(sqlite3.connect("app.db")) as database:
        database.execute("CREATE TABLE events (n INTEGER CHECK (n >= 0))")
    with Batcher(SQLite("app.db", "events"), dir="dir", max_disk=4096) as batcher:
        batcher.put_many({"n": n} for n in (1, -2, 3))
elif sys.argv[1] == "kill":
    with Batcher(KilledAfterCommit("app.db", "events"), dir="dir", max_disk=4096, batch_size=3) as batcher:
        batcher.put_many({"n": n} for n in range(4, 10))
        all_put.set()
else:
    os.environ["FOREBAY_HOME"] = "home"
    with Batcher(save) as batcher:
        batcher.put({"n": 0})
