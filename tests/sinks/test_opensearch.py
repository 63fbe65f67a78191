"""The Elasticsearch sink against a real OpenSearch. test_elasticsearch.py has the quick tests."""

import subprocess
import sys

import pytest

from forebay import Batcher, DeadLetters
from forebay.errors import Broken, Refusal
from forebay.sinks import Elasticsearch, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.opensearch import OpenSearchServer
from tests.servers.process import wait_until
from tests.sinks.trials import QUICK, broken_until, numbered, rows, write

needs.module("urllib3")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with OpenSearchServer() as server:
        yield server


def test_conforms(server):
    server.create("conformance", id="long", text="text")
    check_sink(
        lambda: from_url(server.url.replace("http", "opensearch"), "conformance", gzip=True),
        lambda: server.documents("conformance").values(),
        bad_row={"id": "not a number", "text": ""},
        deduplicates="items",
        ordered=False,
    )


PRODUCER = """
import sys
from forebay import Batcher, Retry
from forebay.sinks import Elasticsearch

url, folder = sys.argv[1:]

class Unacknowledged(Elasticsearch):
    def __call__(self, batch):
        outcomes = super().__call__(batch)
        if any(row["id"] == 15_000 for row in batch) and "15000" in "".join(map(str, outcomes)):
            print("indexed, and not yet recorded as such", flush=True)
            sys.stdin.read()
        return outcomes

retry = Retry(initial=0.05, max_delay=0.2, give_up_after=None)
batcher = Batcher(Unacknowledged(url, "events"), dir=folder, capacity=20_000, retry=retry)
documents = [{"id": id, "n": "bad" if id % 500 == 7 else id} for id in range(20_000)]
batcher.put_many(documents[:5_000])
print("put a quarter", flush=True)
sys.stdin.readline()
batcher.put_many(documents[5_000:])
print("put all", flush=True)
batcher.flush(timeout=None)
"""


def test_each_good_document_is_indexed_once_through_a_restart_and_a_kill(server, tmp_path):
    server.create("events", id="long", n="long")
    command = [sys.executable, "-c", PRODUCER, server.url, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as producer:
        try:
            assert producer.stdout.readline() == "put a quarter\n"
            wait_until(lambda: server.documents("events"), "the first documents")
            server.kill()
            print(file=producer.stdin, flush=True)
            assert producer.stdout.readline() == "put all\n"
            server.start()
            assert producer.stdout.readline().startswith("indexed")
        finally:
            producer.kill()
    indexed_before = len(server.documents("events"))
    with Batcher(Elasticsearch(server.url, "events"), dir=tmp_path, retry=QUICK) as batcher:
        stats = batcher.flush(timeout=60)
    good = [id for id in range(20_000) if id % 500 != 7]
    assert sorted(each["id"] for each in server.documents("events").values()) == good
    assert indexed_before + stats.written > len(good)  # so some were sent twice
    letters = list(DeadLetters(tmp_path))
    assert sorted(letter.item["id"] for letter in letters) == list(range(7, 20_000, 500))
    assert all("mapper_parsing_exception" in letter.error for letter in letters)


def test_a_mapping_error_has_a_code_and_only_its_detail_quotes_the_value(server):
    server.create("typed", n="long")
    bad, good = Elasticsearch(server.url, "typed")(numbered([{"n": "seven"}, {"n": 7}]))
    assert (type(bad), bad.code, good) == (Refusal, "mapper_parsing_exception", "run:1")
    assert "seven" in bad.detail and "seven" not in str(bad)


def test_a_row_with_its_own_id_replaces_the_document(server):
    write(
        Elasticsearch(server.url, "users"), [{"_id": 1, "n": 1}, {"_id": 'é/"', "n": 2}, {"_id": 1, "n": 3}]
    )
    assert server.documents("users") == {"1": {"n": 3}, 'é/"': {"n": 2}}


def test_a_data_stream_takes_each_row_once_with_or_without_its_own_id(server):
    server.ask("PUT", "/_index_template/logs", {"index_patterns": ["logs-*"], "data_stream": {}})
    line = {"@timestamp": "2026-03-02T09:14:07Z"}
    for _ in range(2):
        *written, untimed = Elasticsearch(server.url, "logs-app")(
            numbered([line, {"_id": "a", **line}, {"n": 1}])
        )
        assert (written, type(untimed)) == (["run:0", "a"], Refusal)
    assert server.documents("logs-app") == {"run:0": line, "a": line}


@pytest.mark.parametrize(
    ("index", "block", "mend"),
    [
        ("closed", ("POST", "/closed/_close"), ("POST", "/closed/_open")),
        ("blocked", ("PUT", "/blocked/_block/write"), ("PUT", "/blocked/_settings", {"blocks.write": False})),
    ],
)
def test_an_index_that_takes_no_writes_is_broken_until_it_is_mended(server, index, block, mend):
    server.create(index)
    server.ask(*block)
    broken_until(lambda: server.ask(*mend), Elasticsearch(server.url, index), rows(3))
    assert len(server.documents(index)) == 3


@pytest.mark.parametrize(
    ("query", "index"), [("", "Upper"), ("?pipeline=absent", "piped"), ("?require_alias=true", "absent")]
)
def test_a_mistake_in_the_address_blames_no_row(server, query, index):
    assert [type(each) for each in Elasticsearch(server.url + query, index)(rows(2))] == [Broken, Broken]


def test_a_path_that_the_server_does_not_know_blames_no_row(server):
    with pytest.raises(Broken):
        Elasticsearch(server.url + "/events", "events")(rows(2))
