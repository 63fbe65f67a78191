"""The Django and FastAPI examples under their servers, with PostgreSQL behind a relay."""

import http.client
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tests import needs
from tests.examples.test_examples import query
from tests.integrations.support import ROOT, gunicorn, uvicorn
from tests.servers.postgres import PostgresServer
from tests.servers.process import wait_until
from tests.servers.relay import Relay

EXAMPLES = ROOT / "examples"
DJANGO = {"PYTHONPATH": str(EXAMPLES), "DJANGO_SETTINGS_MODULE": "page_views.settings"}


class DjangoSite:
    table, column, commit = "page_views_pageview", "path", b"COMMIT\x00"

    def __init__(self, port):
        needs.module("django")
        environment = DJANGO | {"PGHOST": "127.0.0.1", "PGPORT": str(port), "PGSSLMODE": "disable"}
        environment |= {"PGUSER": "postgres", "PGDATABASE": "postgres"}
        migrate = [sys.executable, "-m", "django", "migrate", "--run-syncdb"]
        subprocess.run(migrate, env=os.environ | environment, check=True, capture_output=True)
        self.server = gunicorn("page_views.wsgi", "--workers", "2", "--threads", "2", **environment)
        self.killed = set()

    def visit(self, path):
        return self.server.request(path)[0] == 200

    def kill(self):
        workers = set(map(int, re.findall(r"Booting worker with pid: (\d+)", self.server.log())))
        for pid in workers - self.killed:
            os.kill(pid, signal.SIGKILL)
        self.killed = workers


class FastAPISite:
    table, column, commit = "clicks", "target", b"COMMIT;"

    def __init__(self, port):
        for name in ("fastapi", "sqlalchemy", "asyncpg"):
            needs.module(name)
        url = f"postgresql+asyncpg://postgres@127.0.0.1:{port}/postgres?ssl=disable"
        self.server = uvicorn("clicks:app", "--app-dir", EXAMPLES, DATABASE_URL=url)

    def visit(self, path):
        return self.server.request("/clicks", {"target": path})[0] == 202

    def kill(self):
        self.server.kill()
        self.server.start()


@contextmanager
def traffic(site):
    """Visits a new page again and again. It gives the list of those that were acknowledged."""
    acknowledged, numbers, stop = [], itertools.count(), threading.Event()

    def visit():
        while not stop.wait(0.002):
            with suppress(OSError, http.client.HTTPException):
                if site.visit(path := f"/pages/{next(numbers)}"):
                    acknowledged.append(path)

    with ThreadPoolExecutor(3) as pool:
        visitors = [pool.submit(visit) for _ in range(3)]
        try:
            yield acknowledged
        finally:
            stop.set()
    for visitor in visitors:
        visitor.result()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DjangoSite, FastAPISite])
def test_every_acknowledged_row_is_written_once_through_every_fault(kind):
    def more(count=150):
        goal = len(acknowledged) + count
        wait_until(lambda: len(acknowledged) >= goal, "more requests")

    def written():
        return Counter(path for (path,) in postgres.sql(f"SELECT {site.column} FROM {site.table}"))

    def lose_a_reply_to_a_commit():
        dropped = relay.dropped
        relay.drop_reply_to(site.commit)
        wait_until(lambda: relay.dropped > dropped, "a commit")

    with PostgresServer() as postgres, Relay(postgres.port) as relay, (site := kind(relay.port)).server:
        assert [site.server.request(f"/signup/{name}", {})[0] for name in ("ada", "admin")] == [201, 409]
        with traffic(site) as acknowledged:
            more()
            for _ in range(3):
                lose_a_reply_to_a_commit()
                more(50)
            postgres.stop()
            more()
            postgres.start()
            more()
            with postgres.connect() as blocker, blocker.transaction():  # so that it dies with a backlog
                blocker.execute(f"LOCK TABLE {site.table} IN EXCLUSIVE MODE")
                more()
                site.kill()
            more()
            lose_a_reply_to_a_commit()
            site.kill()
            more()
        wait_until(lambda: written().keys() >= {*acknowledged, "/signup/ada"}, "the backlog")
        if kind is DjangoSite:
            daily = "SELECT path, sum(count) FROM page_views_dailycount GROUP BY path"
            wait_until(lambda: dict(postgres.sql(daily)).keys() >= set(acknowledged), "the counts")
        site.server.stop()
        rows = written()
        assert set(rows.values()) == {1}
        assert "/signup/admin" not in rows
        assert kind is not DjangoSite or set(dict(postgres.sql(daily)).values()) == {1}


def test_dead_letters_are_retried_into_the_django_project(tmp_path):
    needs.module("django")

    def run(*words, **environment):
        command = [sys.executable, "-m", *words]
        return subprocess.run(
            command, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True
        )

    script = """if True:
        from django.core.management import call_command
        call_command("migrate", run_syncdb=True)
        from page_views.batchers import PageView, page_views
        from page_views.models import Member
        page_views.put_many([PageView(path="/a", member_id=7), PageView(path="/b", member_id=7)])
        assert page_views.close().dead == 2
        Member.objects.create(id=7)
    """
    assert (done := run("django", "shell", "-c", script, **DJANGO)).returncode == 0, done.stderr
    retry = "forebay", "dead", "retry", "spool/page-views"
    assert "1 written" in run(*retry, "1", "--to", "page_views.batchers:page_views", **DJANGO).stderr
    assert "1 written" in run(*retry, PYTHONPATH=str(EXAMPLES)).stderr  # it remembers the model and settings
    assert query(tmp_path / "site.db", "SELECT path, member_id FROM page_views_pageview") == [
        ("/a", 7),
        ("/b", 7),
    ]
