import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from forebay import Unwritten
from tests.batcher.support import build

FACES = ["threads, plain sink", "threads, async sink", "asyncio, plain sink", "asyncio, async sink"]


@pytest.fixture(params=FACES)
def make(request):
    """Makes a batcher of each face, over each kind of sink."""
    loop, made = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def make(sink, **options):
        made.append((sink, build(request.param, loop, sink, **options)))
        return made[-1][1]

    yield make
    for sink, batcher in made:
        sink.gate.set()
        with suppress(Unwritten):
            batcher.close(timeout=0.2)
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0.005), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def background():
    with ThreadPoolExecutor(16) as pool:
        yield pool.submit
