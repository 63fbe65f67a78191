import json
import socket
import ssl
import subprocess
import time
from email.utils import formatdate

import pytest

from forebay import Batch
from forebay.errors import BadItem, Broken, TooLarge, Unavailable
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
    with pytest.raises(BadItem, match=r"400 Bad Request$") as caught:
        HTTP(server.url)([{"id": 7}])
    assert caught.value.body == b"id 7 is odd"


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


def test_id_field_carries_each_identity_and_overwrites_nothing(server):
    outcomes = HTTP(server.url, id_field="_id")(numbered([{"id": 0}, {"_id": "mine"}, {"id": 1}], first=5))
    assert server.rows == [{"_id": "run:5", "id": 0}, {"_id": "run:7", "id": 1}]
    assert isinstance(outcomes[1], BadItem)


def test_a_certificate_is_checked(tmp_path):
    pem = tmp_path / "server.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    made = subprocess.run([needs.program("openssl"), *request.split(), "-keyout", "-"], capture_output=True)
    pem.write_bytes(made.stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with HTTPServer(tls=context) as server:
        with pytest.raises(Broken, match="certificate"):
            HTTP(server.url)(rows(1))
        HTTP(server.url, tls=ssl.create_default_context(cafile=pem))(rows(2))
        assert server.rows == rows(2)


def test_the_name_tells_destinations_apart_and_holds_no_secret():
    def name(rest):
        return HTTP(f"https://{rest}").name

    hook = "T0k3n" * 5
    assert name("me:one@127.0.0.1/in") == "https://127.0.0.1/in"
    assert name("127.0.0.1/in?index=a&token=one") == name("127.0.0.1/in?index=a&token=two")
    assert name("127.0.0.1/in?index=a") != name("127.0.0.1/in?index=b")
    assert hook not in name(f"127.0.0.1/hooks/{hook}") != name(f"127.0.0.1/hooks/{hook}2")


@pytest.mark.parametrize(
    "options",
    [
        {"format": "csv"},
        {"timeout": None},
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
