"""The examples under "Write your own" in docs/sinks.md are sound sinks."""

import re
from pathlib import Path

from forebay.testing import check_sink
from tests import needs
from tests.servers.postgres import PostgresServer
from tests.sinks.trials import down

PAGE = Path(__file__).parents[2] / "docs/sinks.md"


def example(library):
    """Run the block that imports `library`, and give its names."""
    needs.module(library)
    names = {}
    exec(re.search(rf"```py\w*\n(import {library}.*?)```", PAGE.read_text("utf-8"), re.DOTALL)[1], names)
    return names


def test_sqlalchemy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = example("sqlalchemy")
    engine, events, stats = names["engine"], names["events"], names["batcher"].stats()
    assert (stats.written, stats.dead) == (1, 1)

    def read():
        with engine.connect() as connection:
            return connection.execute(events.select()).mappings().all()

    with engine.begin() as connection:
        connection.execute(events.delete())
    check_sink(lambda: names["insert"], read, bad_row={"id": 0, "text": None}, fork=False)


def test_asyncpg():
    sink = example("asyncpg")["Events"]
    with PostgresServer() as server:
        server.sql("CREATE TABLE events (place serial, id int, text text NOT NULL)")
        select = "SELECT id, text FROM events ORDER BY place"
        check_sink(
            lambda: sink(server.url),
            lambda: [{"id": id, "text": text} for id, text in server.sql(select)],
            bad_row={"id": 0, "text": None},
            outage=lambda: down(server),
        )
