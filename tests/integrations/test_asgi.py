import asyncio
import threading

import pytest

from forebay import AsyncBatcher, Batcher, Closed, Full, PutTimeout, Unwritten
from forebay.integrations.asgi import Backpressure, lifespan
from forebay.testing import RecordingSink
from tests import needs

fastapi = needs.module("fastapi")
httpx = needs.module("httpx")


def get(app, path="/"):
    async def ask():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            return await client.get(path)

    return asyncio.run(ask())


def added(app):
    app.add_middleware(Backpressure, retry_after=2.5)
    return app


def wrapped(app):
    return Backpressure(app, retry_after=2.5)


def over_a_mount(app):
    outer = added(fastapi.FastAPI())
    outer.mount("/", app)
    return outer


@pytest.mark.parametrize("install", [added, wrapped, over_a_mount])
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Full("", "secret"), 429),
        (PutTimeout("", "secret"), 429),
        (Closed("", "secret"), 503),
        (ExceptionGroup("", [Full(), ExceptionGroup("", [Full()])]), 429),
        (ExceptionGroup("", [Full(), KeyError()]), 500),
        (KeyError(), 500),
        (fastapi.HTTPException(500), 500),
        (fastapi.HTTPException(404), 404),
    ],
)
def test_only_refusals_become_429_or_503(install, error, status):
    app = fastapi.FastAPI()

    @app.get("/")
    def handler():
        raise error

    response = get(install(app))
    assert response.status_code == status
    assert response.headers.get("Retry-After") == ("3" if status in (429, 503) else None)
    assert response.text
    assert "secret" not in response.text


def test_the_answer_says_how_many_items_got_in():
    sink, app = RecordingSink(), fastapi.FastAPI()
    with Batcher(sink, capacity=3, overflow="reject") as batcher, sink.stall():
        app.get("/")(lambda: batcher.put_many(range(5)))
        response = get(added(app))
    assert (response.status_code, response.json()["accepted"], sink.items) == (429, 3, [0, 1, 2])


def test_a_response_that_has_begun_is_not_replaced():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        raise Full

    async def send(message):
        sent.append(message["status"])

    sent = []
    with pytest.raises(Full):
        asyncio.run(Backpressure(app)({"type": "http"}, None, send))
    assert sent == [200]


def test_batchers_are_closed_in_order_so_that_one_may_feed_the_next():
    async def serve():
        async with lifespan(first, second)(None):
            assert first.stats().worker_alive
            assert second.stats().worker_alive
            await first.put(1)

    sink = RecordingSink()
    second = Batcher(sink, max_wait=60)
    first = AsyncBatcher(second.put_many, max_wait=60)
    asyncio.run(serve())
    assert (sink.items, sink.closed) == ([1], True)


def test_closing_a_threaded_batcher_leaves_the_loop_running():
    async def serve():
        async with lifespan(batcher)():
            batcher.put(1)
            asyncio.get_running_loop().call_soon(loop_ran.set)

    loop_ran, seen = threading.Event(), []
    batcher = Batcher(lambda batch: seen.append(loop_ran.wait(10)), max_wait=60)
    asyncio.run(serve())
    assert seen == [True]


def test_all_are_closed_though_one_cannot_write():
    async def serve():
        async with lifespan(failing, healthy, timeout=0.5)():
            failing.put(1)
            healthy.write(2)

    down = RecordingSink()
    down.fail(times=None)
    failing, healthy = Batcher(down), Batcher(RecordingSink())
    with pytest.raises(Unwritten):
        asyncio.run(serve())
    assert (failing.stats().dead, healthy.stats().health) == (1, "closed")


def test_without_closing_an_application_can_start_again():
    async def serve(item):
        async with lifespan(batcher, close=False)():
            await batcher.put(item)

    sink = RecordingSink()
    batcher = AsyncBatcher(sink, max_wait=60)
    for item in (1, 2):
        asyncio.run(serve(item))
        assert sink.items[-1] == item
    asyncio.run(batcher.close())


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"lifespan=lifespan\(batcher\)"):
        lifespan(fastapi.FastAPI())
    with pytest.raises(ValueError, match="retry_after"):
        Backpressure(None, retry_after=-1)
