import gzip
import json
import re
import socket
import time
from email.utils import formatdate
from unittest.mock import Mock

import pytest

from forebay import Batch
from forebay.errors import BadItem, Broken, Refusal, ServerError, TooLarge, Unavailable
from forebay.sinks import HTTP, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.http import HTTPServer, Reply
from tests.sinks.trials import PASSWORD, broken_until, down, numbered, rows, write

needs.module("urllib3")


@pytest.fixture
def server():
    with HTTPServer() as server:
        yield server


@pytest.mark.parametrize("options", [{}, {"format": "jsonl", "gzip": True}])
def test_conforms(server, options):
    url = server.url.replace("//", f"//me:{PASSWORD}@") + f"?api_key={PASSWORD}"
    check_sink(
        lambda: HTTP(url, **options),
        lambda: server.rows,
        outage=lambda: down(server),
        deduplicates="batches",
        secrets=[PASSWORD],
    )


def test_what_goes_on_the_wire(server):
    from_url(server.url.replace("//", "//me:p%40ss@") + "?v=1")(Batch(rows(2), id="abc"))
    HTTP(server.url, format="jsonl", headers={"content-type": "text/plain", "X-Team": "a"})(rows(2))
    array, lines = server.requests
    assert (array.path, array.body) == ("/events?v=1", b'[{"id":0},{"id":1}]')
    assert array.headers["Content-Type"] == "application/json"
    assert array.headers["Idempotency-Key"] == '"abc"'
    assert array.headers["Authorization"] == "Basic bWU6cEBzcw=="
    assert lines.body == b'{"id":0}\n{"id":1}\n'
    assert (lines.headers.get_all("Content-Type"), lines.headers["X-Team"]) == (["text/plain"], "a")


def test_a_lost_reply_is_not_retried_in_secret_and_the_resend_is_the_same_bytes(server, monkeypatch):
    sink, batch = HTTP(server.url, gzip=True), Batch(rows(3))
    server.replies.append(Reply(lost=True))
    with pytest.raises(Unavailable) as caught:
        sink(batch)
    assert caught.value.maybe_written and len(server.requests) == 1
    monkeypatch.setattr(time, "time", lambda: 2_000_000_000)
    sink(batch)
    first, second = server.requests
    assert (first.body, server.rows) == (second.body, rows(3))


def test_a_refused_connection_surely_wrote_nothing_and_a_timeout_may_have():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        sink = HTTP(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        with pytest.raises(Unavailable) as refused:
            sink(rows(1))
        silent.listen()
        with pytest.raises(Unavailable, match="timed out") as unanswered:
            sink(rows(1))
    assert (refused.value.maybe_written, unanswered.value.maybe_written) == (False, True)


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_followed_or_taken_for_success(server, status):
    server.replies.append(Reply(status, {"Location": "/elsewhere"}))
    with pytest.raises(Broken, match="give the final URL"):
        HTTP(server.url)(rows(1))
    assert len(server.requests) == 1


@pytest.mark.parametrize("spell", [str, lambda wait: formatdate(time.time() + wait, usegmt=True)])
def test_retry_after_is_passed_on(server, spell):
    server.replies.append(Reply(429, {"Retry-After": spell(600)}))
    with pytest.raises(Unavailable) as caught:
        HTTP(server.url)(rows(1))
    assert caught.value.retry_after == pytest.approx(600, abs=60)
    assert len(server.requests) == 1


def test_413_splits_until_only_the_oversized_row_is_left(server):
    server.largest_body = 200
    stats, letters = write(HTTP(server.url), [*rows(40), {"pad": "x" * 200}, *rows(40, first=40)])
    assert (server.rows, [letter.item for letter in letters]) == (rows(80), [{"pad": "x" * 200}])
    assert stats.retries == 0


def test_a_413_that_comes_before_the_body_is_sent_is_still_seen(server):
    server.largest_body = 200
    with pytest.raises(TooLarge):
        HTTP(server.url)([{"pad": "x" * 30_000_000}])


def test_400_finds_the_bad_row_and_keeps_the_answer_out_of_the_message(server):
    server.answer = lambda request: Reply(400, body=b"id 7 is odd") if {"id": 7} in request.rows else Reply()
    _, (letter,) = write(HTTP(server.url), rows(16))
    assert (letter.item, server.rows) == ({"id": 7}, rows(7) + rows(8, first=8))
    assert len({request.headers["Idempotency-Key"] for request in server.requests}) == len(server.requests)
    with pytest.raises(Refusal, match=r"400 Bad Request$") as caught:
        HTTP(server.url)([{"id": 7}])
    assert (caught.value.code, caught.value.body) == ("400", b"id 7 is odd")
    assert "id 7 is odd" in letter.error


@pytest.mark.parametrize(("status", "kind"), [(409, BadItem), (404, Unavailable), (202, Broken)])
def test_a_status_can_be_given_another_meaning(server, status, kind):
    server.replies.append(Reply(status))
    with pytest.raises(kind):
        HTTP(server.url, statuses={status: kind})(rows(1))


@pytest.mark.parametrize("status", [401, 404])
def test_a_refusal_is_broken_until_it_is_mended(server, status):
    server.answer = lambda request: Reply(status)
    sink = HTTP(server.url, headers={"Authorization": PASSWORD})
    assert str(status) in broken_until(lambda: setattr(server, "answer", lambda _: Reply()), sink, rows(3))


def by_code(body, sent):
    return [{400: BadItem("no"), 429: Unavailable()}.get(code, code) for code in json.loads(body)]


def test_a_400_to_every_request_is_broken_and_holds_the_rows(server):
    server.answer = lambda request: Reply(400)
    broken_until(lambda: setattr(server, "answer", lambda _: Reply()), HTTP(server.url), rows(120))
    assert sorted(row["id"] for row in server.rows) == list(range(120))


def test_outcomes_inside_a_200_settle_each_row(server):
    server.replies.extend([Reply(body=b"[201, 400, 429]"), Reply(body=b"[201]")])
    stats, letters = write(HTTP(server.url, results=by_code), [{"id": object()}, *rows(3)])
    assert [request.rows for request in server.requests] == [rows(3), [{"id": 2}]]
    assert len({request.headers["Idempotency-Key"] for request in server.requests}) == 2
    assert (stats.written, stats.dead, letters[1].item) == (2, 2, {"id": 1})


@pytest.mark.parametrize("body", [b"<html>", b"[201]"])
def test_unreadable_outcomes_are_not_sent_again(server, body):
    server.replies.append(Reply(body=body))
    _, letters = write(HTTP(server.url, results=by_code), rows(2))
    assert len(server.requests) == 1
    assert [(letter.item, letter.maybe_written) for letter in letters] == [(row, True) for row in rows(2)]


def test_a_cut_answer_matters_only_to_a_hook(server):
    server.answer = lambda request: Reply(200, {"Content-Length": 99, "Connection": "close"}, b"[201]")
    assert HTTP(server.url)(rows(1)) == [None]
    with pytest.raises(Unavailable) as caught:
        HTTP(server.url, results=by_code)(rows(1))
    assert caught.value.maybe_written


def test_compressed_chunked_and_empty_answers_are_read_on_one_connection(server):
    server.replies.append(Reply(200, {"Content-Encoding": "gzip"}, gzip.compress(b"abc")))
    server.replies.append(Reply(200, {"Transfer-Encoding": "chunked"}, b"1\r\na\r\n2\r\nbc\r\n0\r\n\r\n"))
    server.replies.append(Reply(204))
    sink = HTTP(server.url, results=lambda body, sent: [body])
    assert [sink(rows(1)) for _ in range(4)] == [[b"abc"], [b"abc"], [b""], [b""]]
    assert len(server._connections) == 1


def test_id_field_carries_each_identity_and_overwrites_nothing(server):
    outcomes = HTTP(server.url, id_field="_id")(numbered([{"id": 0}, {"_id": "mine"}, {"id": 1}], first=5))
    assert server.rows == [{"_id": "run:5", "id": 0}, {"_id": "run:7", "id": 1}]
    assert isinstance(outcomes[1], BadItem)


def test_a_400_that_kept_the_good_rows_is_read_and_nothing_is_resent(server):
    server.replies.append(Reply(400, body=b"[201, 400, 201]"))
    stats, letters = write(HTTP(server.url, results=by_code), rows(3))
    assert (len(server.requests), stats.written, [letter.item for letter in letters]) == (1, 2, [{"id": 1}])


def test_rows_that_a_429_did_not_take_wait_for_its_retry_after(server):
    server.replies.append(Reply(429, {"Retry-After": "7"}, b"[201, 429]"))
    taken, throttled = HTTP(server.url, results=by_code)(rows(2))
    assert (taken, throttled.retry_after) == (201, 7)


@pytest.mark.parametrize(("status", "kind"), [(400, Refusal), (401, Broken), (503, ServerError)])
@pytest.mark.parametrize("body", [b"<html>", b"[201, 201]", b"[400, 400]", b"[201, 400, 400]"])
def test_a_hook_that_misreads_an_error_page_is_not_believed(server, status, kind, body):
    server.replies.append(Reply(status, body=body))
    with pytest.raises(kind):
        HTTP(server.url, results=by_code)(rows(2))


@pytest.mark.parametrize(
    "reply",
    [
        Reply(207),
        Reply(207, body=b'{"status": "done", "results": [{"outcome": "kept"}, {"outcome": "refused"}]}'),
        Reply(207, body=b'{"errors": [], "results": [{"status": 201}, {"status": 400}]}'),
        Reply(207, body=b'{"results": [{"status": 201}]}'),
        Reply(207, body=b'{"rows": {"0": {"errors": []}, "1": {"outcome": "refused"}}}'),
        Reply(207, {"Content-Length": 99, "Connection": "close"}, b'{"errors": ['),
        Reply(200, body=b'{"success": true}\n{"success": false}'),
        Reply(200, {"Content-Length": 99, "Connection": "close"}, b'{"errors": true, "items": [{"cre'),
        *(
            Reply(202, body=json.dumps(said).encode())
            for said in [
                {"took": 3, "errors": True},
                {"errors": [{"row": 1}]},
                {"error": "bad row"},
                {"error": "/1/name is missing"},
                {"failed": 1, "links": {"errors": "/imports/7/errors"}},
                {"ok": False},
                {"status": "partial_success"},
                {"accepted": 1, "rejected": 1},
                {"FailedRecordCount": 1},
                {"insertErrors": [{"index": 1}]},
                {"quarantined_rows": 1},
                {"partialSuccess": {"rejectedLogRecords": "1"}},
                {"results": [{"success": True}, {"success": False}]},
                [{"status": 202}, {"status": 400}],
                {"data": [{"status": "ok"}, {"status": "error"}]},
                {"result": {"summary": {"failed": 1}}},
                {"events": [{"error": None}, {"error": "bad"}]},
                {"UnprocessedItems": {"table": [1]}},
                {"failed_ids": [2]},
                {"validation_errors": [{"row": 1}]},
                {"partial_success": True},
                {"dropped": 1},
                {"errored_count": 1},
                {"offsets": [{"offset": 1, "error_code": None}, {"offset": None, "error_code": 2}]},
                {"error_code": 400},
                {"rejectedLogEventsInfo": {"tooOldLogEventEndIndex": 1}},
                {"successCount": 1, "failCount": 1},
                {"value": [{"key": "1", "status": False}]},
                {"entry": [{"response": {"status": "400 Bad Request"}}]},
                {"data": {"createOrders": {"userErrors": [{"message": "bad"}]}}},
                [{"code": 200}, {"code": 400}],
            ]
        ),
    ],
    ids=lambda reply: f"{reply.status} {reply.body.decode()}",
)
def test_a_reply_that_reports_failure_is_neither_counted_as_written_nor_resent(server, reply):
    server.replies.append(reply)
    outcomes = HTTP(server.url)(rows(2))
    assert [(type(each), each.maybe_written) for each in outcomes] == [(BadItem, True)] * 2
    assert "pass results=" in str(outcomes[0])
    assert outcomes[0].detail.split() == reply.body.decode().split()


LOG_LINES = [{"status": 500, "error": "boom"}, {"ok": False, "errors": ["boom"]}]


@pytest.mark.parametrize(
    "said",
    [
        "errors",
        {"errors": False, "failed": 0, "error": None, "status": "ok", "partialSuccess": {}},
        {"errors": [], "error": "none", "failures": {"count": 0}, "fail_on_error": True, "status": 200},
        LOG_LINES,
        LOG_LINES[::-1],
        {"error_code": 200, "errcode": 0, "maxErrors": -1, "error_url": "/errors", "invalidated": 2},
        {"status": "accepted", "links": {"errors": "/imports/7/errors"}},
        {"_links": {"errors": {"href": "errors", "method": "GET"}}},
        {"failed_rows_url": "https://example.com/imports/7", "errors": {"count": 0, "url": "/errors"}},
        {"errors": {"href": "errors", "method": "GET"}, "urls": {"errors": "imports/7/errors"}},
        {"errors": False, "items": [{"index": {"status": 201, "_shards": {"successful": 1, "failed": 1}}}]},
        {"ErrorCode": "000000", "error": "No error"},
        {"error": {"code": "ok", "message": "", "log_id": "2022"}},
        {"items": LOG_LINES},
        {"json": LOG_LINES},
        {"data": {"events": LOG_LINES}},
        {"partialSuccess": {"rejectedSpans": 0, "errorMessage": "only a warning"}},
    ],
    ids=str,
)
def test_a_reply_of_success_or_an_echo_of_the_rows_is_written(server, said):
    server.replies.append(Reply(body=json.dumps(said).encode()))
    assert HTTP(server.url)(LOG_LINES) == [None, None]


@pytest.mark.parametrize(
    "said",
    [
        {"successes": [{"id": 0}, {"id": 1}], "errors": []},
        {"created": 2, "failed": 0},
        {"data": {"successes": [0, 1], "errors": None}},
        [{"success": True}, {"status": "created"}],
        [{"status": 201}, {"status": 200}],
        {"results": [{"statusCode": "201"}, {"statusCode": "201"}]},
    ],
    ids=str,
)
def test_a_207_that_says_that_nothing_failed_is_written(server, said):
    server.replies.append(Reply(207, body=json.dumps(said).encode()))
    assert HTTP(server.url)(rows(2)) == [None, None]


def test_interim_replies_are_passed_over(server):
    sink = HTTP(server.url)
    server.replies += [Reply(interim=(102, 103, 100, 102)), Reply(422, body=b"why", interim=(102,))]
    assert sink(rows(2)) == [None, None]
    with pytest.raises(BadItem, match="422") as caught:
        sink(rows(1))
    assert (caught.value.body, len(server.requests)) == (b"why", 2)


@pytest.mark.parametrize("said", [[{"error": {"code": -1}}, {}], [{"status": 500}, {"status": 500}]], ids=str)
def test_a_failure_is_noticed_though_the_rows_have_the_same_key(server, said):
    server.replies.append(Reply(body=json.dumps(said).encode()))
    assert [type(each) for each in HTTP(server.url)(LOG_LINES)] == [BadItem] * 2


@pytest.mark.parametrize(
    ("encode", "body"),
    [
        (lambda lines: "\n".join(lines), "a\né".encode()),
        (lambda lines: b"\x00\xff", b"\x00\xff"),
        (lambda lines: {"lines": lines}, '{"lines":["a","é"]}'.encode()),
    ],
)
def test_encode_gives_the_body_for_items_of_any_type(server, encode, body):
    write(HTTP(server.url, encode=encode), ["a", "é"])
    assert [request.body for request in server.requests] == [body]


def test_encode_sees_id_field_and_cannot_change_what_is_resent(server):
    def encode(sent):
        return [{"event": row.pop("name"), **row} for row in sent]

    batch = numbered([{"name": "a"}])
    for options in {"id_field": "uid"}, {}, {}:
        HTTP(server.url, encode=encode, **options)(batch)
    sent = [request.rows for request in server.requests]
    assert sent == [[{"event": "a", "uid": "run:0"}], [{"event": "a"}], [{"event": "a"}]]


def test_an_encode_that_gives_no_body_blames_no_row(server):
    with pytest.raises(Broken, match="encode gave NoneType"):
        HTTP(server.url, encode=lambda sent: None)(rows(1))


def test_a_function_supplies_the_next_token(server):
    tokens = iter(["expired", "fresh"])
    server.answer = lambda request: Reply(200 if request.headers["Authorization"] == "Bearer fresh" else 401)
    stats, _ = write(HTTP(server.url, headers=lambda: {"Authorization": f"Bearer {next(tokens)}"}), rows(2))
    assert (server.rows, stats.written) == (rows(2), 2)


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [
        (KeyError(PASSWORD), Broken),
        (BadItem(PASSWORD), Broken),
        (TimeoutError(PASSWORD), Unavailable),
        (PASSWORD, Broken),
        ({"Authorization": f"{PASSWORD}\n"}, Broken),
    ],
)
def test_a_headers_function_that_fails_blames_no_row(server, outcome, kind):
    with pytest.raises(kind) as caught:
        HTTP(server.url, headers=Mock(side_effect=[outcome]))(rows(1))
    assert (server.requests, caught.value.maybe_written) == ([], False)
    assert PASSWORD not in str(caught.value)


def test_the_name_tells_destinations_apart_and_shows_no_path_query_or_login():
    rests = ["", "/hooks/abc", "/hooks/abd", "/hooks/abc?abe=1", "/hooks/abc?abe=2"]
    names = [HTTP(f"https://127.0.0.1{rest}").name for rest in rests]
    assert len(set(names)) == len(rests)
    assert all(re.fullmatch(r"https://127\.0\.0\.1(/~[0-9a-f]{12})?", name) for name in names)
    assert HTTP("https://me:one@127.0.0.1/in").name == HTTP("https://me:two@127.0.0.1/in").name


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://me:pw@example.test:8443/hooks/TOKEN", "https://example.test:8443/hooks/TOKEN"),
        (f"https://example.test/hooks/{'T0k3n' * 5}/in", "https://example.test/hooks/~5e82ddf4/in"),
        ("https://example.test/in?index=a&token=one", "https://example.test/in?~b4e3a293"),
        ("https://example.test/in?password=a&b=c", "https://example.test/in?~3811144b"),
    ],
)
def test_former_name_is_the_one_that_format_1_stored(url, name):
    assert HTTP(url).former_name == name


def test_a_server_that_quotes_the_request_gives_no_secret_away(server, caplog):
    caplog.set_level("DEBUG")
    url = server.url.replace("//", "//me:secret-1@") + "/secret-2?code=secret-3"
    malformed = {"Bad Name": "1"}  # of which urllib3 would warn, with the URL
    server.answer = lambda request: Reply(400, malformed, f"no {request.path} {request.headers}".encode())
    stats, (letter,) = write(HTTP(url, headers={"X-Key": "secret-4"}), rows(1))
    said = f"{letter.error} {stats} {caplog.text}"
    assert "X-Key" in letter.error and "X-Key" not in caplog.text
    assert re.findall(r"secret-\d|/events|bWU6c2VjcmV0LTE", said) == []


@pytest.mark.parametrize(
    "options",
    [
        {"format": "csv"},
        {"timeout": None},
        {"encode": "json"},
        {"tls": False},
        {"headers": PASSWORD},
        {"statuses": {409: ValueError}},
        {"headers": {"Authorization": f"{PASSWORD}\n"}},
        {"headers": {f"Authorization: {PASSWORD}": ""}},
        {"headers": {"Idempotency-Key": "same"}},
    ],
)
def test_a_bad_option_is_named_at_once(server, options):
    with pytest.raises(ValueError, match=next(iter(options))) as caught:
        HTTP(server.url, **options)
    assert PASSWORD not in str(caught.value)
