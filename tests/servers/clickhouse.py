"""ClickHouse's engine, as chdb, behind a small stand-in for its HTTP interface."""

import importlib.util
import json
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from tests import needs
from tests.servers.process import Server


class ClickHouseServer(Server):
    def __init__(self):
        super().__init__()
        if importlib.util.find_spec("chdb") is None:  # too large to import in this process too
            needs.missing("chdb")
        self.url = f"clickhouse://{self.host}:{self.port}/default"

    def prepare(self):
        self.configure()

    def command(self):
        # With -P, or this folder's http.py would hide the standard library's.
        return [sys.executable, "-P", Path(__file__).with_name("clickhouse_front.py"), self.port]

    def configure(self, *, password=None, profile=None, answer_inserts=None):
        """Set the password, the user's default settings, or a `[status, headers, body]` for every insert."""
        config = {"password": password, "profile": profile or {}, "answer_inserts": answer_inserts}
        (self.folder / "next.json").write_text(json.dumps(config))
        (self.folder / "next.json").replace(self.folder / "config.json")

    def version(self):
        return tuple(map(int, self.sql("SELECT version() AS v")[0]["v"].split(".")))

    def sql(self, statement):
        """Run a statement, needing no password, and give its rows as dicts."""
        try:
            url = f"http://{self.host}:{self.port}/admin"
            with build_opener(ProxyHandler({})).open(url, statement.encode(), timeout=60) as response:
                return [json.loads(line) for line in response]
        except HTTPError as error:
            raise RuntimeError(error.read().decode()) from None
