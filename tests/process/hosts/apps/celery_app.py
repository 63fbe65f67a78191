import os

from celery import Celery
from shared import OPTIONS, plain_sink, put_at_import, row

from forebay import Batcher

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
events = Batcher(plain_sink(), **OPTIONS)
put_at_import(events)


@app.task(name="track")
def track(number):
    events.put(row(number))
    return os.getpid()
