"""One application for gunicorn, uWSGI and uvicorn. `/put/N` answers with the pid of the worker that put."""

import os

from prometheus_client import generate_latest

from forebay import Batcher, Unavailable, channels
from forebay.integrations.prometheus import Collector


def sink(batch):
    if os.path.exists("down"):
        raise Unavailable("the database is down")


events = Batcher(sink, name="events", max_wait=0, dir=os.environ.get("SPOOL"))
sender, receiver = channels.bounded(1, overflow="drop_oldest")
Collector(events, jobs=sender)


def answer(path):
    if path == "/metrics":
        return generate_latest()
    if path == "/send":
        sender.send(1)
        sender.send(2)
    elif path.startswith("/put/"):
        events.put_many(range(int(path.removeprefix("/put/"))))
    return str(os.getpid()).encode()


def application(environ, start_response):
    body = answer(environ["PATH_INFO"])
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": answer(scope["path"])})
