import asyncio
import os
import signal
from functools import cache
from pathlib import Path

from shared import OPTIONS, insert, plain_sink, row

from forebay import AsyncBatcher

pool = {}


async def insert_through_pool(rows):
    if pool.get("loop") is not asyncio.get_running_loop():
        raise ConnectionRefusedError("the pool is closed")
    await asyncio.sleep(0.01)
    insert(rows)


async def insert_without_pool(rows):
    await asyncio.sleep(0.01)
    insert(rows)


@cache
def events():
    sinks = {"async": insert_through_pool, "async without pool": insert_without_pool}
    return AsyncBatcher(sinks.get(os.environ.get("SINK")) or plain_sink(), **OPTIONS)


if not os.environ.get("LAZY"):
    events()


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        if os.environ.get("NO_LIFESPAN"):
            raise ValueError("as Django does")
        await receive()
        pool["loop"] = asyncio.get_running_loop()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        pool.clear()
        if os.environ.get("PUT_IN_LIFESPAN"):
            await events().put(row(-1))
        await send({"type": "lifespan.shutdown.complete"})
        return
    if number := scope["path"].strip("/"):
        if scope["query_string"] == b"during-shutdown":
            os.kill(os.getpid(), signal.SIGTERM)
            while "Waiting for connections" not in Path("log").read_text():
                await asyncio.sleep(0.01)
        await events().put(row(int(number)))
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": str(os.getpid()).encode()})


async def rsgi(scope, protocol):
    if number := scope.path.strip("/"):
        await events().put(row(int(number)))
    protocol.response_str(200, [], str(os.getpid()))


app.__rsgi__ = rsgi
