"""A bad item does not stop a real destination. These assert results, and leave times to the simulator."""

import json
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forebay import Batcher, Retry
from forebay.engine.core.sending import delivery
from forebay.sinks import HTTP, SQLite
from tests.batcher.support import until

BAD = 700


@pytest.fixture
def server(monkeypatch):
    """Answers `server.status` to any request with the bad row, and stores the rows of the others."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            numbers = [row["n"] for row in json.loads(self.rfile.read(int(self.headers["Content-Length"])))]
            if BAD not in numbers:
                server.rows += numbers
            self.send_response(server.status if BAD in numbers else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *args):
            pass

    monkeypatch.setattr(delivery, "SERVER_ERROR_UNCLEAR_AFTER", 0.1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rows, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("status", "id_field", "dead"), [(500, None, [BAD]), (504, "id", [BAD]), (504, None, range(500, 1000))]
)
def test_a_row_that_draws_a_server_error_does_not_stop_the_rest(
    server, tmp_path, status, id_field, dead, stored
):
    server.status, letters = status, []
    options = {"dir": tmp_path if stored else None, "retry": Retry(initial=0.01), "max_wait": 3600}
    with Batcher(HTTP(server.url, id_field=id_field), dead_letters=letters.append, **options) as batcher:
        batcher.put_many({"n": n} for n in range(2000))
        until(lambda: len(server.rows) >= 1500)
    assert [letter.item["n"] for letter in letters] == list(dead)
    assert all(letter.maybe_written for letter in letters)
    assert sorted([*server.rows, *dead]) == list(range(2000))


def test_a_counter_takes_good_rows_after_refusals_of_every_key(tmp_path):
    path, letters = tmp_path / "usage.db", []
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE usage (tenant INT PRIMARY KEY, plan TEXT NOT NULL, calls INT)")
        sink = SQLite(path, "usage", key="tenant", on_conflict="update", add="calls")
        with Batcher(sink, dead_letters=letters.append) as batcher:
            batcher.put_many({"tenant": n % 20, "plan": None, "calls": 1} for n in range(120))
            until(lambda: batcher.stats().refusing)
            batcher.put_many({"tenant": n % 20, "plan": "free", "calls": 1} for n in range(200))
            until(lambda: not batcher.stats().pending)
        assert db.execute("SELECT calls FROM usage").fetchall() == [(10,)] * 20
    assert [letter.item["plan"] for letter in letters] == [None] * 120
