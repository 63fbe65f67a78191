"""The metering recipe, run from the text of its page against PostgreSQL."""

import re
from pathlib import Path

import pytest

from tests.examples.test_recipes import empty_folder, follow, text_of  # noqa: F401 - a fixture
from tests.servers.postgres import PostgresServer


@pytest.mark.slow
def test_metering(monkeypatch):
    text = text_of("recipes/metering.md")
    for name, lines in re.findall(r"as `(\w+\.jsonl)`:\n\n```text\n(.*?)```", text, re.S):
        Path(name).write_text(lines)
    with PostgresServer() as server:
        server.sql(re.search(r"```sql\n(.*?)```", text, re.S)[1])
        monkeypatch.setenv("DATABASE_URL", server.url)
        follow(text)
        assert server.sql("SELECT id FROM events ORDER BY id") == [("a",), ("c",), ("d",)]
        assert server.sql("SELECT * FROM usage") == [("acme", 3)]
