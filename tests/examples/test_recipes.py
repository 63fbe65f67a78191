"""The tutorial and the recipes, run from the text of their pages.

A `py` block that begins with a file's name in a comment is added to the end of that file. In a `console`
block, each `$` line is run, and must print what follows it, where `...` stands for any text.
"""

import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs
from tests.examples.test_examples import query
from tests.integrations.support import ROOT, gunicorn, uvicorn
from tests.servers.http import HTTPServer, Reply
from tests.servers.s3 import S3Server


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


def text_of(page):
    return (ROOT / "docs" / page).read_text("utf-8")


def shell(command, **environment):
    """What the command prints, on both streams."""
    return subprocess.run(
        command,
        shell=True,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


def follow(text):
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if language == "py":
            with open(re.match(r"# (\S+\.py)\n", block)[1], "a") as file:
                file.write(block)
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
                printed = shell(command)
                pattern = ".*".join(map(re.escape, expected.strip().split("...")))
                assert re.fullmatch(pattern, printed.strip(), re.S), f"$ {command}\n{printed}"


def test_tutorial():
    follow(text_of("tutorial.md"))
    assert query("shop.db", "SELECT id FROM orders ORDER BY id") == [(n,) for n in range(9000)]
    assert query("shop.db", "SELECT id FROM orders WHERE coupon = 'SPRING'") == [(8001,)]


@pytest.mark.slow
def test_django(tmp_path):
    needs.module("pytest_django")
    before, heading, after = text_of("recipes/django.md").partition("```py\n# stats/models.py")
    follow(before)
    with open("mysite/settings.py", "a") as settings:
        settings.write('INSTALLED_APPS += ["stats"]\n')
    follow(heading + after)
    with gunicorn("mysite.wsgi", "--chdir", tmp_path) as site:
        assert [site.request(path)[0] for path in ("/about", "/signup/ada")] == [200, 201]
        site.stop()
    views = "SELECT path, username FROM stats_pageview LEFT JOIN auth_user ON user_id = auth_user.id"
    assert query("db.sqlite3", views) == [("/about", None), ("/signup/ada", "ada")]


def test_fastapi(tmp_path):
    for name in ("fastapi", "sqlalchemy", "aiosqlite"):
        needs.module(name)
    follow(text_of("recipes/fastapi.md"))
    with uvicorn("app:app", "--app-dir", tmp_path) as site:
        assert site.request("/clicks/buy", {})[0] == 202
        site.stop()
        assert query(Path(site.folder, "app.db"), "SELECT target FROM clicks") == [("buy",)]


def test_rate_limited_api():
    def answer(request):
        texts = json.loads(request.body)["input"]
        if "bad" in texts:
            return Reply(400)
        return Reply(body=json.dumps({"vectors": [[int(text)] for text in texts]}).encode())

    needs.module("httpx")
    follow(text_of("recipes/rate-limited-api.md"))
    with HTTPServer() as api:
        api.answer = answer
        api.replies.append(Reply(429, {"Retry-After": "0"}))
        printed = shell(f"python embed.py {' '.join(map(str, range(203)))} bad", API_URL=api.url)
    assert str([*([n] for n in range(203)), None]) in printed.splitlines()
    assert max(len(json.loads(request.body)["input"]) for request in api.requests) == 100


def test_logs(monkeypatch):
    boto3 = needs.module("boto3")
    needs.module("s3fs")
    follow(text_of("recipes/logs.md"))
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    with HTTPServer() as search, S3Server() as store:
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        s3 = boto3.Session().client("s3", endpoint_url=store.url)
        s3.create_bucket(Bucket="logs")
        search.answer = lambda request: Reply(body=b'{"items": [{"create": {"status": 201}}]}')
        assert shell("python service.py", SEARCH_URL=f"opensearch://{search.host}:{search.port}") == ""
        (stored,) = s3.list_objects_v2(Bucket="logs")["Contents"]
        archived = json.loads(gzip.decompress(s3.get_object(Bucket="logs", Key=stored["Key"])["Body"].read()))
    (request,) = search.requests
    assert request.path.startswith("/logs/_bulk")
    assert request.rows[1] == archived
    assert (archived["message"], archived["extra"]) == ("order 7 paid", {"customer": 12})


def test_load_files():
    text = text_of("recipes/load-files.md")
    Path("sales.csv").write_text(re.search(r"```text\n(.*?)```", text, re.S)[1])
    follow(text)
    assert query("shop.db", "SELECT day, item, CAST(price AS REAL) FROM sales") == [
        ("2026-02-01", "tea", 3.5),
        ("2026-02-03", "rice", 2.1),
    ]
    assert query("shop.db", "SELECT sku, qty FROM stock") == [("rice", 2), ("tea", 7)]


def test_dead_letters():
    follow(text_of("recipes/dead-letters.md"))
    assert query("app.db", "SELECT user FROM events") == [("ada",)]
    assert json.loads(shell("forebay dead list state --json")) == []
