import os

from celery import Celery
from celery.worker.control import control_command
from shared import OPTIONS, plain_sink, put_at_import, row

from forebay import Batcher

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
events = Batcher(plain_sink(), **OPTIONS)
put_at_import(events)


@app.task(name="track")
def track(number):
    events.put(row(number))
    return os.getpid()


@control_command()
def signal_between_events(state, number):
    """Celery shuts down inside its handler, and deadlocks if the signal lands while it records a result."""
    state.consumer.hub.call_soon(os.kill, os.getpid(), number)
