"""The recipe that serves a model, run from the text of its page with a stand-in for the model."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests import needs
from tests.examples.test_recipes import follow, text_of
from tests.integrations.support import uvicorn

STAND_IN = '''
import sys, time
from array import array


class Rows(list):
    def tolist(self):
        return [row.tolist() for row in self]


class SentenceTransformer:
    """A vector is its text as a number, and the size of its batch. The first call waits for every request."""

    def __init__(self, name):
        pass

    def encode(self, texts):
        while sys.modules["app"].embed.stats().accepted < 20:
            time.sleep(0.005)
        return Rows(array("f", [float(text), len(texts)]) for text in texts)
'''


def test_requests_share_batches_and_a_bad_text_fails_alone(tmp_path, monkeypatch):
    needs.module("fastapi")
    monkeypatch.chdir(tmp_path)
    follow(text_of("recipes/serve-a-model.md").replace("timeout=5", "timeout=60"))  # for a loaded machine
    (tmp_path / "sentence_transformers.py").write_text(STAND_IN)
    with uvicorn("app:app", "--app-dir", tmp_path) as site, ThreadPoolExecutor(20) as pool:
        bad, *good = pool.map(site.request, [f"/embedding?text={text}" for text in ["bad", *range(19)]])
        site.stop()
        assert "ValueError: could not convert string to float" in site.log()
    assert [status for status, _, _ in [bad, *good]] == [500] + [200] * 19
    numbers, batch_sizes = zip(*(json.loads(body) for _, _, body in good), strict=True)
    assert list(numbers) == list(range(19))
    assert max(batch_sizes) > 1
