"""The embedding example, against a stand-in for the API."""

import json
import os
import subprocess
import sys
import time

from tests import needs
from tests.integrations.support import ROOT
from tests.servers.http import HTTPServer, Reply

RUN = "import asyncio, time, embeddings; print(time.monotonic()); asyncio.run(embeddings.main())"
JSON = {"Content-Type": "application/json"}


def test_each_caller_gets_its_own_vector_within_the_limits():
    needs.module("openai")

    def answer(request):
        texts = json.loads(request.body)["input"]
        calls.append((time.monotonic(), sum(len(text) // 3 + 1 for text in texts)))
        if "" in texts:
            return Reply(400, JSON, b'{"error": {"message": "an input is empty"}}')
        data = [{"index": index, "embedding": [int(text)]} for index, text in enumerate(texts)]
        return Reply(200, JSON, json.dumps({"data": data[::-1]}).encode())

    calls, texts = [], [*(f"{n:0117}" for n in range(520)), ""]  # 40 tokens each
    with HTTPServer() as server:
        server.answer = answer
        url = f"http://{server.host}:{server.port}/v1"
        done = subprocess.run(
            [sys.executable, "-c", RUN],
            cwd=ROOT / "examples",
            input="\n".join(texts) + "\n",
            env=os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "test", "NO_PROXY": server.host},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    began, *vectors = done.stdout.splitlines()
    assert vectors == [*(f"[{float(n)}]" for n in range(520)), "refused"]
    assert len(calls) < 30
    # A loaded machine can delay a call, so this counts from the start, and not from the call before.
    for count, (at, _) in enumerate(calls, 1):
        seconds = int(at - float(began)) + 1
        assert count <= 10 * seconds
        assert sum(tokens for _, tokens in calls[:count]) <= 20_000 * seconds
