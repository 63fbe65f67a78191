"""One scrape reaches one worker of a real server, and must report them all."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests import needs
from tests.integrations.support import Web, gunicorn, parse, uvicorn
from tests.servers.process import wait_until

needs.module("prometheus_client")

HERE = str(Path(__file__).parent)


def under_gunicorn(*options, **environment):
    return gunicorn("metered_app", "--workers", "2", "--pythonpath", HERE, *options, **environment)


def under_uwsgi(*options):
    settings = ["--http-socket", "127.0.0.1:{port}", "--module", "metered_app", "--processes", "2", *options]
    return Web(needs.program("uwsgi"), *settings, "--disable-logging", "--pythonpath", HERE)


SERVERS = {
    "gunicorn": under_gunicorn,
    "gunicorn preloaded": lambda: under_gunicorn("--preload"),
    "gunicorn gevent": lambda: under_gunicorn("--worker-class", needs.module("gevent").__name__),
    "gunicorn gevent preloaded": lambda: under_gunicorn("-k", needs.module("gevent").__name__, "--preload"),
    "uwsgi with no master": under_uwsgi,
    "uwsgi lazy": lambda: under_uwsgi("--master", "--lazy-apps"),
    "uwsgi": lambda: under_uwsgi("--master"),
    "uvicorn": lambda: uvicorn("metered_app:asgi", "--workers", "2", "--lifespan", "off", "--app-dir", HERE),
}


class Scraper:
    """Fails as soon as a counter goes backwards."""

    def __init__(self, server):
        self.server = server
        self.last = {}

    def scrape(self):
        now = parse(self.server.get("/metrics"))
        assert now["metrics_up"] == 1, self.server.log()
        for name, value in self.last.items():
            if name.split()[0].endswith(("_total", "_count", "_bucket")):
                assert now[name] >= value, name
        self.last = now
        return now

    def until(self, **expected):
        try:
            wait_until(lambda: expected.items() <= self.scrape().items(), seconds=30)
        except TimeoutError:
            assert {name: self.last.get(name) for name in expected} == expected, self.server.log()


def reach_both(server, path):
    """Ask for `path` until each worker has answered. Gives the number of answers by pid."""
    answers = Counter()

    def ask():
        with ThreadPoolExecutor(4) as pool:
            answers.update(map(int, pool.map(server.get, [path] * 4)))
        return len(answers) == 2

    wait_until(ask, "both workers to answer")
    return answers


@pytest.mark.parametrize("kind", SERVERS)
def test_every_scrape_reports_every_worker(kind):
    with SERVERS[kind]() as server:
        scraper = Scraper(server)
        total = 3 * reach_both(server, "/put/3").total()
        scraper.until(accepted_total=total, written_total=total, batch_size_sum=total, worker_alive=2)
        assert {scraper.scrape()["written_total"] for _ in range(10)} == {total}


def test_a_channel_made_before_the_fork_is_reported_by_workers_that_are_never_scraped():
    with under_gunicorn("--preload") as server:
        sends = reach_both(server, "/send").total()
        wait_until(lambda: len(list(server.folder.glob("forebay-metrics-*/*/*/*.json"))) == 2)
        Scraper(server).until(channel_length=2, channel_dropped_total=2 * sends - 2)


@pytest.mark.parametrize("spool", [{}, {"SPOOL": "spool"}], ids=["memory", "dir"])
def test_a_killed_workers_gauges_go_and_its_counts_stay(spool):
    with under_gunicorn(**spool) as server:
        (server.folder / "down").touch()
        scraper, puts = Scraper(server), reach_both(server, "/put/1")
        scraper.until(accepted_total=puts.total(), pending=puts.total())
        victim = next(iter(puts))
        os.kill(victim, signal.SIGKILL)
        left = puts.total() - (0 if spool else puts[victim])
        scraper.until(
            accepted_total=puts.total(),
            pending=left,
            worker_alive=1,
            recovered_total=puts[victim] if spool else 0,
        )
        (server.folder / "down").unlink()
        scraper.until(written_total=left, pending=0)


def test_recycled_workers_leave_all_their_counts_and_no_files():
    with under_gunicorn("--preload", "--max-requests", "4") as server:
        scraper, pids = Scraper(server), set()
        for _ in range(20):
            pids.add(server.get("/put/5"))
            scraper.scrape()
        scraper.until(accepted_total=100, written_total=100, pending=0)
        assert len(pids) > 5
        assert len(list(server.folder.glob("forebay-metrics-*/*/*/*.json"))) <= 4


def test_the_dead_letters_of_a_worker_that_ends_in_an_outage_are_counted():
    with under_gunicorn("--preload") as server:
        (server.folder / "down").touch()
        os.kill(int(server.get("/put/7")), signal.SIGTERM)
        Scraper(server).until(accepted_total=7, dead_total=7, pending=0)


def test_two_servers_on_one_machine_are_not_added_up(tmp_path):
    with under_gunicorn(TMPDIR=tmp_path) as one, under_gunicorn(TMPDIR=tmp_path) as other:
        one.get("/put/1")
        other.get("/put/10")
        Scraper(other).until(accepted_total=10)
        Scraper(one).until(accepted_total=1)
