import os

from shared import OPTIONS, plain_sink, put_at_import, row

from forebay import Batcher

events = Batcher(plain_sink(), **OPTIONS)
put_at_import(events)


def application(environ, start_response):
    if number := environ["PATH_INFO"].strip("/"):
        events.put(row(int(number)))
    body = str(os.getpid()).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]
