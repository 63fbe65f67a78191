"""The Elasticsearch sink against a stand-in for `_bulk`. test_opensearch.py uses a real server."""

import json

import pytest
from click.testing import CliRunner

from forebay.cli import main
from forebay.errors import BadItem, Broken, Refusal, ServerError, TooLarge, Unavailable
from forebay.model.batch import DEAD, REDELIVERABLE, SHARED
from forebay.sinks import Elasticsearch, elasticsearch, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.http import HTTPServer, Reply
from tests.sinks.trials import PASSWORD, down, numbered, rows, write

needs.module("urllib3")


def error(status, kind, reason=""):
    return {"status": status, "error": {"type": kind, "reason": reason}}


class Bulk(HTTPServer):
    """Keeps `documents`. `fault(action, source)` may give an item's report instead."""

    def __init__(self):
        super().__init__()
        self.url = self.url.removesuffix("/events")
        self.documents = {}
        self.fault = lambda action, source: None
        self.answer = self._bulk

    def _bulk(self, request):
        lines, items = request.rows, []
        for header, source in zip(lines[::2], lines[1::2], strict=True):
            ((action, target),) = header.items()
            report = self.fault(action, source)
            if report is None and action == "create" and target["_id"] in self.documents:
                report = error(409, "version_conflict_engine_exception")
            if report is None:
                self.documents[target["_id"]] = source
            report = report or {"status": 201}
            items.append({action: {key: report[key] for key in report if f"items.*.{key}" in request.path}})
        return Reply(body=json.dumps({"items": items}).encode())


@pytest.fixture
def server():
    with Bulk() as server:
        yield server


def test_conforms(server):
    url = server.url.replace("http://", f"elasticsearch://me:{PASSWORD}@")
    check_sink(
        lambda: from_url(url, "events"),
        lambda: list(server.documents.values()),
        outage=lambda: down(server),
        deduplicates="items",
        secrets=[PASSWORD],
    )


def test_pipe_and_dead_retry_take_its_url(server, tmp_path):
    server.fault = lambda action, source: error(400, "mapper_parsing_exception") if source["id"] else None
    (tmp_path / "in.jsonl").write_text('{"id": 0}\n{"id": 1}\n')
    state, dest = str(tmp_path / "state"), [server.url.replace("http", "elasticsearch"), "--table", "events"]
    assert (
        CliRunner().invoke(main, ["pipe", str(tmp_path / "in.jsonl"), *dest, "--dir", state]).exit_code == 3
    )
    server.fault = lambda action, source: None
    assert CliRunner().invoke(main, ["dead", "retry", state, "--to", *dest]).exit_code == 0
    assert list(server.documents.values()) == rows(2)


def test_what_goes_on_the_wire(server):
    url = server.url.replace("http", "opensearch+http") + "/es/?api_key=a+b%3D&pipeline=p"
    assert from_url(url, "<a/b>")(numbered([{"n": 1}, {"_id": 5, "n": 2}])) == ["run:0", "5"]
    Elasticsearch(server.url.replace("//", "//me:p%40ss@"), "events")(rows(1))
    key, login = server.requests
    assert key.path.startswith("/es/%3Ca%2Fb%3E/_bulk?pipeline=p&filter_path=")
    assert key.body == b'{"create":{"_id":"run:0"}}\n{"n":1}\n{"index":{"_id":"5"}}\n{"n":2}\n'
    assert key.headers["Authorization"] == "ApiKey a+b="
    assert login.headers["Authorization"] == "Basic bWU6cEBzcw=="


def test_the_name_follows_the_server_and_the_index_but_not_the_login():
    urls = [
        "elasticsearch://a:b@127.0.0.1",
        "http://127.0.0.1:9200/?api_key=c",
        "opensearch://127.0.0.1:9200",
    ]
    assert {Elasticsearch(url, "events").name for url in urls} == {"http://127.0.0.1:9200/events"}
    assert from_url("elasticsearch+https://127.0.0.1", "other").name == "https://127.0.0.1/other"


def test_a_mapping_error_is_a_dead_letter_and_a_429_is_resent_alone(server):
    faults = {1: error(400, "mapper_parsing_exception", "one is odd"), 2: error(429, "rejected_execution")}
    server.fault = lambda action, source: faults.pop(source["id"], None)
    stats, (letter,) = write(Elasticsearch(server.url, "events"), rows(4))
    assert [request.rows[1::2] for request in server.requests] == [rows(4), [{"id": 2}]]
    assert (stats.written, letter.item) == (3, {"id": 1})
    assert "(mapper_parsing_exception): one is odd" in letter.error


def test_refusing_every_row_is_raised_so_that_the_engine_can_hold_them(server):
    server.fault = lambda action, source: error(400, "strict_dynamic_mapping_exception", "no id")
    with pytest.raises(Refusal) as caught:
        Elasticsearch(server.url, "events")(rows(2))
    assert (caught.value.code, caught.value.detail) == ("strict_dynamic_mapping_exception", "no id")


@pytest.mark.parametrize(
    ("report", "kind"),
    [
        (error(503, "unavailable_shards_exception"), Unavailable),
        (error(403, "cluster_block_exception"), Broken),
        (error(404, "index_not_found_exception"), Broken),
        (error(400, "index_closed_exception"), Broken),
        (error(400, "illegal_argument_exception", "no write index is defined for alias [a]"), Broken),
    ],
)
def test_a_fault_of_the_index_blames_no_row(server, report, kind):
    server.fault = lambda action, source: report
    assert isinstance(Elasticsearch(server.url, "events")(rows(1))[0], kind)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(body=b"<html>"),
        Reply(body=b'{"items": []}'),
        Reply(401),
        Reply(400, body=json.dumps(error(400, "invalid_index_name_exception")).encode()),
    ],
)
def test_a_reply_that_is_not_about_the_rows_is_broken(server, reply):
    server.replies.append(reply)
    with pytest.raises(Broken):
        Elasticsearch(server.url, "events")(rows(1))


def test_a_resent_row_does_not_replace_a_later_one_with_its_id(server):
    faults = [error(429, "rejected_execution")]
    server.fault = lambda action, source: faults.pop() if faults else None
    write(Elasticsearch(server.url, "events"), [{"_id": "a", "n": 1}, {"_id": "a", "n": 2}])
    assert server.documents == {"a": {"n": 2}}


def test_the_last_row_with_an_id_wins_at_any_concurrency(server):
    throttled = {0, 1}
    server.fault = lambda action, source: (
        throttled.remove(source["n"]) or error(429, "rejected_execution")
        if source["n"] in throttled
        else None
    )
    updates = [{"_id": [7, "7"][n % 2], "n": n} for n in range(12)]
    write(Elasticsearch(server.url, "events"), updates, batch_size=2, concurrency=4)
    assert server.documents == {"7": {"n": 11}}


def test_a_conflict_is_success_only_for_create(server):
    server.fault = lambda action, source: error(409, "version_conflict_engine_exception")
    created, indexed = Elasticsearch(server.url, "events")(numbered([{}, {"_id": "a"}]))
    assert (created, type(indexed)) == ("run:0", ServerError)


def test_a_data_stream_is_noticed_once(server):
    refusal = error(400, "illegal_argument_exception", "only write ops with an op_type of create are allowed")
    server.fault = lambda action, source: refusal if action == "index" else None
    sink = Elasticsearch(server.url, "logs")
    assert (sink([{"_id": "a"}]), sink([{"_id": "b"}]), len(server.requests)) == (["a"], ["b"], 3)


@pytest.mark.parametrize("prefix", [DEAD, SHARED, REDELIVERABLE, ""])
def test_a_retried_letter_keeps_its_id_and_replaces_nothing_unless_told_to(server, prefix):
    server.documents = {"run:0": {"n": 0}, "a": {"n": 20}}
    letters = numbered([{"n": 0}, {"_id": "a", "n": 10}, {"_id": "b"}], stream=prefix + "run")
    resent, stale, new = Elasticsearch(server.url, "events").for_retry()(letters)
    assert (resent, type(stale), new) == ("run:0", BadItem, "b")
    assert server.documents == {"run:0": {"n": 0}, "a": {"n": 20}, "b": {}}
    Elasticsearch(server.url, "events").for_retry(overwrite=True)(letters)
    assert server.documents["a"] == {"n": 10}


@pytest.mark.parametrize("id", ["", "é" * 257, "\ud800", 1.5, True, ["a"]], ids=ascii)
def test_a_malformed_id_costs_only_its_row(server, id):
    bad, good = Elasticsearch(server.url, "events")([{"_id": id}, {"_id": "a"}])
    assert (type(bad), good) == (Refusal, "a")


def test_a_large_batch_is_split_before_it_is_sent(server, monkeypatch):
    monkeypatch.setattr(elasticsearch, "LARGEST_REQUEST", 10)
    with pytest.raises(TooLarge):
        Elasticsearch(server.url, "events")(rows(2))
    Elasticsearch(server.url, "events")(rows(1))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("elasticsearch+tls://127.0.0.1", {}, "must begin with"),
        (f"elasticsearch://127.0.0.1?secure=true&{PASSWORD}=1", {}, "unknown parameter"),
        ("elasticsearch://127.0.0.1", {"api_key": f"{PASSWORD}\n"}, "api_key"),
        ("elasticsearch://127.0.0.1", {"index": ".."}, "index"),
        ("elasticsearch://127.0.0.1:99999", {}, "[Pp]ort"),
    ],
)
def test_a_bad_argument_is_named_at_once(url, options, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        Elasticsearch(url, **{"index": "events"} | options)
    assert PASSWORD not in str(caught.value)


def test_a_document_that_went_to_the_failure_store_is_a_dead_letter(server):
    server.fault = lambda action, source: {"status": 201, "failure_store": "used"} if source["id"] else None
    stats, (letter,) = write(Elasticsearch(server.url, "logs-app-default"), rows(2))
    assert (stats.written, letter.item) == (1, rows(2)[1])
    assert "failure store" in letter.error


def test_a_time_series_index_blames_no_row(server):
    report = error(400, "document_parsing_exception", "[1:9] failed to parse")
    reason = "_id must be unset or set to [x] but was [run:0] because [metrics] is in time_series mode"
    report["error"]["caused_by"] = {"type": "illegal_argument_exception", "reason": reason}
    server.fault = lambda action, source: report
    (outcome,) = Elasticsearch(server.url, "metrics")(rows(1))
    assert isinstance(outcome, Broken) and "time-series index" in str(outcome)
