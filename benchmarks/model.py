"""A real model behind FastAPI, batched and not: `python -m benchmarks.model`.

It needs sentence-transformers, fastapi, uvicorn and aiohttp, and downloads the model, so `make bench` leaves
it out. One server has a route for each contender. Each client sends its next request when the last returns.
"""

from __future__ import annotations

import argparse
import asyncio
import math
import socket
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import median, quantiles

import aiohttp
from fastapi import FastAPI

from forebay import batched

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUTES = {"threads": "a thread for each request", "serial": "one request at a time", "batched": "batched"}
CLIENTS = (1, 64)
SAMPLE = "the order was shipped late and my card is charged twice so please send a refund or new parcel today"


def make_app() -> FastAPI:
    from sentence_transformers import SentenceTransformer

    app, model, one_thread = FastAPI(), SentenceTransformer(MODEL), ThreadPoolExecutor(1)

    def encode(texts: list[str]) -> list[list[float]]:
        return model.encode(texts).tolist()

    embed = batched(encode, batch_size=32)

    @app.get("/threads")
    def on_any_thread(text: str) -> list[float]:
        return encode([text])[0]

    @app.get("/serial")
    async def on_one_thread(text: str) -> list[float]:
        return (await asyncio.wrap_future(one_thread.submit(encode, [text])))[0]

    @app.get("/batched")
    async def in_batches(text: str) -> list[float]:
        return await embed.aio(text)

    return app


async def load(session: aiohttp.ClientSession, route: str, clients: int, seconds: float) -> list[float]:
    """Requests a second, and the median and 99th percentile of their latency in ms."""
    random, words, latencies, began = Random(0), SAMPLE.split(), [], time.perf_counter()

    async def client() -> None:
        while (sent := time.perf_counter()) < began + seconds:
            text = " ".join(random.choices(words, k=random.randint(8, 16)))
            async with session.get(f"/{route}", params={"text": text}) as reply:
                await reply.read()
            latencies.append(1000 * (time.perf_counter() - sent))

    await asyncio.gather(*(client() for _ in range(clients)))
    slowest = quantiles(latencies, n=100, method="inclusive")[-1]
    return [len(latencies) / (time.perf_counter() - began), median(latencies), slowest]


async def check_vectors(session: aiohttp.ClientSession) -> None:
    """Each text must get the same vector in a batch as alone."""

    async def vector(route: str, text: str) -> list[float]:
        async with session.get(f"/{route}", params={"text": text}) as reply:
            return await reply.json()

    texts = [SAMPLE[:length] for length in range(10, 100, 3)]
    together = await asyncio.gather(*(vector("batched", text) for text in texts))
    for text, got in zip(texts, together, strict=True):
        if math.dist(got, await vector("serial", text)) > 1e-3:
            sys.exit(f"batched gave another vector for {text!r}")


async def measure(url: str, rounds: int, seconds: float) -> None:
    runs = defaultdict(list)
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await check_vectors(session)  # this also waits for the model, and warms it up
        for _ in range(rounds):
            for clients in CLIENTS:
                for route in ROUTES:
                    runs[clients, route].append(await load(session, route, clients, seconds))
    print("| clients | server | requests/s | median, ms | 99th percentile, ms |\n|--:|---|--:|--:|--:|")
    for (clients, route), figures in runs.items():
        medians = " | ".join(f"{median(column):,.0f}" for column in zip(*figures, strict=True))
        print(f"| {clients} | {ROUTES[route]} | {medians} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of each run")
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        server = subprocess.Popen(
            [sys.executable, "-c", f"from benchmarks.model import serve; serve({descriptor})"],
            pass_fds=[descriptor],
        )
    try:
        asyncio.run(measure(url, arguments.rounds, arguments.seconds))
    finally:
        server.terminate()
        server.wait()


def serve(descriptor: int) -> None:
    """uvicorn's own `--fd` takes the socket for a Unix one, and would leave Nagle's algorithm on."""
    import uvicorn

    config = uvicorn.Config(make_app(), log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    main()
