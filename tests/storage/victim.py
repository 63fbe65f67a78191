"""Producers to be killed: `victim.py DIR DATABASE`. They are forked, which is far quicker than an import.

It obeys `start FIRST_ID SEED LOG` by giving a pid, and `kill PID` by giving that producer's exit status.
A producer logs each id once `put` returns.
"""

import itertools
import os
import signal
import sys
import traceback
from random import Random

from forebay import Batcher
from forebay.sinks import SQLite


def produce(folder, database, first, seed, path):
    random, log = Random(seed), os.open(path, os.O_WRONLY)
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
    os.write(log, b"ready\n")
    for number in itertools.count(int(first)):
        batcher.put({"id": number, "good": number % 211 != 210})
        os.write(log, b"%d\n" % number)


def kill(pid):
    running.remove(pid)
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


running = []
for line in sys.stdin:
    command, *arguments = line.rstrip("\n").split(" ", 3)
    if command == "kill":
        print(kill(int(arguments[0])), flush=True)
    elif pid := os.fork():
        running.append(pid)
        print(pid, flush=True)
    else:
        try:
            produce(*sys.argv[1:], *arguments)
        finally:
            traceback.print_exc()
            os._exit(1)
for pid in running[:]:
    kill(pid)
