"""The recipe on mirroring a change feed, from a file and from a broker."""

import re
import sys
from pathlib import Path

from tests.cli.piping import piping, until
from tests.examples.test_examples import query
from tests.examples.test_recipes import empty_folder, follow, shell, text_of  # noqa: F401 - a fixture
from tests.servers.redis import RedisServer

TEXT = text_of("recipes/mirror.md")
CHANGES = re.search(r"```text\n(.*?)```", TEXT, re.S)[1]


def tables():
    return query("shop.db", "SELECT * FROM orders"), query("shop.db", "SELECT * FROM lines")


def test_from_a_file_and_then_its_letter():
    Path("changes.jsonl").write_text(CHANGES)
    follow(TEXT)
    assert tables() == ([(1, "paid")], [(1, "tea", 2)])
    Path("mirror.py").write_text(Path("mirror.py").read_text().replace('": quantity,', '": abs(quantity),'))
    shell("forebay dead retry state")
    assert "--overwrite" in shell("forebay dead list state --json")
    shell("forebay dead retry state --overwrite")
    assert tables() == ([(1, "paid"), (3, "new")], [(1, "tea", 2), (3, "tea", 1)])


def test_from_a_broker():
    follow(TEXT.partition("```console")[0])
    assert shell(f"{sys.executable} mirror.py") == ""
    with RedisServer() as server, server.connect() as client:
        for change in CHANGES.splitlines()[:4]:
            client.xadd("changes", {"data": change})
        with piping(f"{server.url}/changes", "mirror:sink", "--group", "mirrors"):
            until(lambda: tables() == ([(1, "paid")], [(1, "tea", 2)]))
            until(lambda: client.xpending("changes", "mirrors")["pending"] == 0)
    assert query("shop.db", "SELECT DISTINCT target FROM forebay_ledger") == [("mirror",)]
