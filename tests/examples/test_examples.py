"""The examples, under the servers that they name."""

import json
import os
import re
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from forebay import DeadLetters
from forebay.storage import status
from tests import needs
from tests.integrations.support import ROOT, gunicorn, parse, uvicorn
from tests.servers.process import wait_until

EXAMPLES = ROOT / "examples"
AUSTEN = "9780141439518"


def query(path, sql):
    with closing(sqlite3.connect(path)) as database:
        return database.execute(sql).fetchall()


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


def stocktake():
    needs.module("fastapi")
    return uvicorn("stocktake:app", "--app-dir", EXAMPLES)


def scan(server, isbn=AUSTEN, count=2):
    return server.request("/scans", {"isbn": isbn, "count": count})


def test_an_unknown_isbn_is_a_dead_letter_and_its_neighbours_count_once(forebay_home):
    with stocktake() as server:
        with locked(server.folder / "stocktake.db"):
            assert [scan(server, isbn)[0] for isbn in [AUSTEN] * 5 + ["0" * 13] + [AUSTEN] * 5] == [202] * 11
        assert scan(server, "not an isbn")[0] == 422
        wait_until(lambda: json.loads(server.get("/stats"))["pending"] == 0)
        assert json.loads(server.get(f"/stock/{AUSTEN}"))["count"] == 20
        assert query(server.folder / "stocktake.db", "SELECT count(*) FROM audit") == [(10,)]
    assert [letter.item["isbn"] for letter in DeadLetters(forebay_home / "stocktake")] == ["0" * 13]


def test_a_full_stocktake_answers_429_and_sigterm_loses_nothing():
    with stocktake() as server:
        database = server.folder / "stocktake.db"
        with locked(database):
            answers = [scan(server) for _ in range(260)]
            assert [answer[0] for answer in answers] == [202] * 256 + [429] * 4
            assert answers[-1][1]["Retry-After"] == "1"
            server.process.terminate()
            wait_until(lambda: "Shutting down" in server.log())
        server.process.wait(60)
        assert query(database, "SELECT max(count) FROM stock") == [(512,)]
        assert query(database, "SELECT count(*), sum(count) FROM audit") == [(256, 512)]


def test_the_audit_log_has_each_request_once_though_workers_are_killed():
    needs.module("flask")
    needs.module("prometheus_client")

    def refund(order):
        assert server.request(f"/orders/{order}/refund", {})[0] == 200

    with gunicorn("audit_log:app", "--pythonpath", EXAMPLES, "--workers", "2") as server:
        database, spool = server.folder / "audit.db", server.folder / "audit-spool"
        refund(0)
        wait_until(lambda: parse(server.get("/metrics"))["written_total"] == 1)
        wait_until(lambda: len(status.read_all(spool)) == 2)
        with locked(database), ThreadPoolExecutor(4) as pool:
            list(pool.map(refund, range(1, 100)))
            killed = set(map(int, re.findall(r"Booting worker with pid: (\d+)", server.log())))
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: query(database, "SELECT count(*) FROM audit")[0][0] >= 100)
        refund(100)
        # A worker that is still starting would miss the signal to stop.
        wait_until(lambda: len({each.pid for each in status.read_all(spool)} - killed) == 2)
        server.stop()
        paths = [path for (path,) in query(database, "SELECT path FROM audit")]
    assert sorted(paths) == sorted(f"/orders/{order}/refund" for order in range(101))
