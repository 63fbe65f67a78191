import logging
import os
import threading
import time

from shared import OPTIONS, plain_sink, put_at_import, row

from forebay import Batcher
from forebay.process import uwsgi as uwsgi_master

uwsgi_master.MASTER_FORBIDS_THREADS |= "AS_ON_3_14" in os.environ
events = Batcher(plain_sink(), **OPTIONS)
put_at_import(events)
if os.environ.get("SINK") == "down in master":
    uwsgi_master.PATIENCE = 1
    for number in range(-5, 0):
        events.put(row(number))
    events.put_many(row(number) for number in range(-40, -5))
if os.environ.get("SINK") == "flaky":

    def be_slow(record):
        """The worker logs the recovery after the item is written."""
        until = time.monotonic() + 0.3
        while time.monotonic() < until:
            pass
        return True

    logging.getLogger("forebay").addFilter(be_slow)
    events.put(row(-1))
print("threads after import:", threading.active_count(), flush=True)


def application(environ, start_response):
    if number := environ["PATH_INFO"].strip("/"):
        events.put(row(int(number)))
    if environ["QUERY_STRING"] == "locks":
        for lock in [threading.Lock() for _ in range(2000)]:
            lock.acquire()
            lock.acquire(timeout=1e-5)
    body = str(os.getpid()).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
