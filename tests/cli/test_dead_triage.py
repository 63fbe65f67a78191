"""Finding the letters that matter, exporting them, and retrying them without repeating the destination."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pydantic
import pytest
from click.testing import CliRunner

from forebay import BadItem, Batcher, DeadLetters
from forebay.cli import main
from forebay.errors import Refusal
from forebay.model.traits import SinkTraits
from forebay.sinks import SQLite
from forebay.storage.letters.destination import Destination, without_password
from forebay.storage.letters.store import LetterStore, home
from tests import needs
from tests.cli.test_dead import run
from tests.storage.items import leave_behind, letter, query

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TABLE = "CREATE TABLE events (id PRIMARY KEY, n)"
REFUSE = "CREATE TRIGGER refuse BEFORE INSERT ON events WHEN new.n < 0 BEGIN SELECT RAISE(ABORT, 'no'); END"
sizes, keyed = [], []


class User(pydantic.BaseModel):
    id: int
    tags: set[str]


def picky(batch):
    sizes.append(len(batch))
    if os.path.exists("refuse"):
        raise BadItem("not yet")


def keep_keys(batch):
    keyed.append((batch.key, list(batch)))


BY_PARITY = Batcher(keep_keys, key=lambda n: n % 2, handle_sigterm=False)


def pipe(rows, *words, status=3):
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    run("pipe", "in.jsonl", *words, "--dir", "dir", status=status)


def test_error_and_since_narrow_every_command():
    now = time.time()
    errors = {"Timeout: slow": now - 3 * 86400, "BadItem: 100% wrong": now - 7200, "TIMEOUT again": now}
    DeadLetters("dir").add(
        [letter(n, error=error, time=when) for n, (error, when) in enumerate(errors.items())]
    )

    def items(*words):
        return run("dead", "export", "dir", *words).stdout.split()

    assert items("--error", "timeout") == ["0", "2"]
    assert items("--error", "%") == ["1"]
    assert items("--since", "1d") == items("--since", "150m") == ["1", "2"]
    assert items("--since", time.strftime("%Y-%m-%d %H:%M", time.localtime(now - 60))) == ["2"]
    assert "30m" in run("dead", "purge", "dir", "--since", "yesterday", status=2).stderr
    run("dead", "purge", "dir", "--error", "", status=2)
    run("dead", "retry", "dir", "--to", f"{__name__}:picky", "--error", "timeout", "--since", "1h")
    assert items() == ["0", "1"]


def test_export_gives_a_models_fields_even_if_its_class_is_gone(monkeypatch):
    class Local(User):
        """It cannot be pickled."""

    DeadLetters("dir").add([letter(User(id=1, tags={"a"})), letter([Local(id=2, tags=set())])])
    monkeypatch.delitem(globals(), "User")
    assert run("dead", "export", "dir").stdout == '{"id":1,"tags":["a"]}\n[{"id":2,"tags":[]}]\n'


@pytest.mark.parametrize("item", [object(), {"inner": 1j}, {"lock": threading.Lock()}, {(1, 2): 3}])
@pytest.mark.parametrize("words", [[], ["--json"]])
def test_export_fails_rather_than_give_a_repr(item, words):
    DeadLetters("dir").add([letter(item), letter({"n": 1})])
    result = run("dead", "export", "dir", *words, status=1)
    assert len(result.stdout.splitlines()) == 1
    assert "forebay dead show dir 1" in result.stderr


@pytest.mark.parametrize("command", ["export", "show"])
def test_output_into_a_closed_pipe_ends_quietly(command):
    DeadLetters("dir").add([letter("x" * 1000)] * 300)
    words = [sys.executable, "-m", "forebay", "dead", command, "dir"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_an_export_with_no_stdout_fails_in_one_line():
    DeadLetters("dir").add([letter("x")])
    command = ["sh", "-c", '"$0" -m forebay dead export dir >&-', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and "stdout is closed" in result.stderr


def test_retry_alone_uses_the_table_and_key_of_the_pipe_from_any_folder(tmp_path, monkeypatch):
    query("app.db", TABLE), query("app.db", REFUSE)
    upsert = ["sqlite:///app.db", "--table", "events", "--key", "id", "--on-conflict", "update"]
    pipe(
        [{"id": 1, "n": -10}, {"id": 2, "n": -1}, {"id": 3, "n": 0}, {"id": 1, "n": 20}],
        *upsert,
        "--batch-size",
        "3",
    )
    query("app.db", "DROP TRIGGER refuse")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = run("dead", "retry", "../dir", status=3)
    assert "sqlite:///app.db, table events" in result.stderr
    assert "--overwrite" in result.stderr
    assert query("../app.db", "SELECT n FROM events ORDER BY id") == [20, -1, 0]
    run("dead", "retry", "../dir", "--overwrite")
    assert query("../app.db", "SELECT n FROM events ORDER BY id") == [-10, -1, 0]
    assert (os.listdir(), run("dead", "retry", "../dir").stderr) == ([], "0 written.\n")


def test_lines_that_are_loaded_again_are_not_retried_as_well():
    query("app.db", TABLE), query("app.db", REFUSE)
    rows, to = [{"n": -1}, {"n": -2}], ["sqlite:///app.db", "--table", "events"]
    pipe(rows, *to)
    assert "2 dead letters" in CliRunner().invoke(main, ["pipe", "in.jsonl", *to, "--dir", "dir"]).stderr
    query("app.db", "DROP TRIGGER refuse")
    run("pipe", "in.jsonl", *to, "--dir", "dir", "--from-start")
    run("dead", "retry", "dir")
    assert query("app.db", "SELECT n FROM events") == [-1, -2]


def test_retry_alone_uses_the_batch_size_of_the_pipe():
    Path("refuse").touch()
    pipe([{"n": n} for n in range(7)], f"{__name__}:picky", "--batch-size", "3")
    Path("refuse").unlink()
    sizes.clear()
    run("dead", "retry", "dir")
    assert (max(sizes), sum(sizes)) == (3, 7)


@pytest.mark.parametrize("command", [["dead", "retry"], ["spool", "drain"]])
@pytest.mark.parametrize("dest", ["BY_PARITY", "keep_keys"])
def test_a_batcher_lends_its_key_when_it_or_its_sink_is_the_destination(command, dest):
    leave_behind("dir", range(4))
    DeadLetters("dir").add([letter(n) for n in range(4)])
    keyed.clear()
    run(*command, "dir", "--to", f"{__name__}:{dest}")
    assert sorted(keyed) == [(0, [0, 2]), (1, [1, 3])]


def test_retry_alone_works_for_a_batcher_on_a_built_in_sink_until_its_folder_is_copied():
    query("app.db", TABLE), query("app.db", REFUSE)
    with Batcher(SQLite("app.db", "events"), dir="dir") as batcher:
        batcher.put_many([{"id": 1, "n": -1}, {"id": 2, "n": 2}])
    query("app.db", "DROP TRIGGER refuse")
    shutil.copytree("dir", "copy")
    assert "moved or copied" in run("dead", "retry", "copy", status=2).stderr
    run("dead", "retry", "dir")
    assert query("app.db", "SELECT n FROM events ORDER BY id") == [-1, 2]


def test_retry_alone_sends_no_letter_to_a_later_destination_of_the_same_store():
    def refuse_into(database, n):
        with Batcher(SQLite(database, "events"), dir="dir", name="job") as batcher:
            batcher.put({"n": n})

    for database in ("a.db", "b.db"):
        query(database, TABLE), query(database, REFUSE)
    refuse_into("a.db", -1), refuse_into("b.db", -2), refuse_into("b.db", -3)
    query("b.db", "DROP TRIGGER refuse")
    assert "before #2" in run("dead", "retry", "dir", status=2).stderr
    run("dead", "retry", "dir", "2", "3")
    assert query("b.db", "SELECT n FROM events") == [-2, -3]
    assert "before #2" in run("dead", "retry", "dir", status=2).stderr


def test_retry_alone_tells_apart_functions_of_one_name_in_two_projects(monkeypatch):
    for project in ("one", "two"):
        Path(project).mkdir()
        with monkeypatch.context() as patch:
            patch.chdir(project)
            Path("refuse").touch()
            Path("in.jsonl").write_text('{"n": 1}\n')
            run("pipe", "in.jsonl", f"{__name__}:picky", status=3)
    assert "another destination" in run("dead", "retry", str(home("picky")), status=2).stderr


def test_retry_alone_stops_if_the_url_now_leads_elsewhere(tmp_path, monkeypatch):
    Path("gone").mkdir(), Path("in.jsonl").write_text('{"n": 1, "N": 2}\n')
    monkeypatch.chdir("gone")
    run("pipe", "../in.jsonl", "sqlite:///app.db", "--table", "events", "--dir", "../dir", status=3)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree("gone")
    assert "now leads to" in run("dead", "retry", "dir", status=2).stderr
    assert not Path("app.db").exists()


@pytest.mark.parametrize("command", [["dead", "retry"], ["spool", "drain"]])
def test_a_string_that_pipe_read_stays_a_string_in_a_json_column(command):
    query("app.db", "CREATE TABLE events (n, j JSON)"), query("app.db", REFUSE)
    to, row = ["sqlite:///app.db", "--table", "events"], {"n": -1, "j": "42"}
    words = [sys.executable, "-m", "forebay", "pipe", "-", *to, "--dir", "dir", "--name", "events"]
    subprocess.run(words, input=json.dumps(row) if "dead" in command else "", text=True, check=False)
    leave_behind("dir", [row])
    query("app.db", "DROP TRIGGER refuse")
    run(*command, "dir", "--to", "sqlite:///./app.db", "--table", "events")
    assert query("app.db", "SELECT j FROM events") == ['"42"']


def test_retry_alone_does_not_use_the_destination_of_an_earlier_sink():
    class Altered(SQLite):
        def __call__(self, batch):
            raise BadItem("no")

    query("app.db", TABLE)
    LetterStore("dir", destination=Destination.of(SinkTraits.of(SQLite("app.db", "events")), 5)).add(
        [letter({"id": 1})]
    )
    with Batcher(Altered("app.db", "events"), dir="dir") as batcher:
        batcher.put({"id": 2})
    assert "--to, as a URL or module:name" in run("dead", "retry", "dir", status=2).stderr


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (
            "postgresql://app:s3cret@db:5433/app?sslmode=verify-full",
            "postgresql://app@db:5433/app?sslmode=verify-full",
        ),
        ("postgresql:///app?host=/run/pg&password=s3cret", "postgresql:///app?host=/run/pg"),
        ("mysql+pymysql://app:s3@cret@db/app?ssl_ca=ca.pem", "mysql+pymysql://app@db/app?ssl_ca=ca.pem"),
        ("redis://:s3cret@cache/0", "redis://cache/0"),
        ("sqlite:///a@b.db", "sqlite:///a@b.db"),
        ("files:///out/{key}?format=parquet",) * 2,
        ("s3://bucket/events?endpoint_url=http://minio:9000",) * 2,
        ("opensearch://search:9200?pipeline=geo&refresh=true",) * 2,
        ("s3://bucket/events?endpoint_url=http://app:s3cret%40minio", None),
        ("opensearch://search:9200?api_key=s3cret", None),
        ("postgresql://db/app?password=s3&port=cret", None),
        ("postgresql://app:s3/cret@db/app", None),
        ("postgresql://app:s3?password=cret@db/app", None),
        ("postgresql://app:s3#cret@db/app", None),
        ("postgresql://db/app?sslpassword=s3cret", None),
        ("nats://s3cret@broker", None),
        ("https://host/hooks/s3cret", None),
        ("https://host?token=s3cret", None),
        ("elasticsearch+https://host/s3cret", None),
    ],
)
def test_no_secret_in_a_url_is_stored(given, stored):
    assert without_password(given) == stored


@pytest.mark.parametrize("url", ["https://host/hooks/s3cret", "postgresql://app:s3cret@db/app"])
@pytest.mark.parametrize("words", [["dead", "retry", "."], ["dead", "list"], ["spool", "info"], []])
def test_a_url_in_the_wrong_place_is_not_repeated(words, url):
    message = run(*words, url, status=2).stderr
    assert "<URL>" in message
    assert "s3cret" not in message


@pytest.mark.parametrize("kind", [Refusal, ValueError, RuntimeError])
def test_retrying_many_letters_that_are_refused_again_tries_each_and_ends(kind):
    def refuse(batch):
        if min(batch) < 400:
            raise kind("still wrong")

    store = DeadLetters("dir")
    store.add([letter(n, error=f"{kind.__name__}: wrong") for n in range(403)])
    assert store.retry(refuse, capacity=150)[:4] == (3, 400, 0, 0)
    assert store.count(error=f"{kind.__name__}: still wrong") == 400


def test_retry_alone_sets_up_the_django_project_that_made_the_letters(tmp_path):
    needs.module("django")
    files = {
        "shop/__init__.py": "",
        "shop/models.py": "from django.db import models\n"
        "class View(models.Model):\n    n = models.IntegerField()",
        "site_settings.py": "INSTALLED_APPS = ['shop']\n"
        "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': 'app.db'}}",
        "main.py": """import django, os
os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
django.setup()
from forebay import Batcher
from forebay.integrations.django import DjangoModel
from shop.models import View
with Batcher(DjangoModel(View), dir="dir") as batcher:
    batcher.put_many([View(n=-1), View(n=1)])""",
    }
    Path("shop").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    query("app.db", "CREATE TABLE shop_view (id INTEGER PRIMARY KEY, n)")
    query("app.db", REFUSE.replace("events", "shop_view"))
    plain = {name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"}
    subprocess.run([sys.executable, "main.py"], env=plain, check=True)
    query("app.db", "DROP TRIGGER refuse")
    retry = [sys.executable, "-m", "forebay", "dead", "retry", tmp_path / "dir"]
    subprocess.run(retry, env=plain, cwd=tmp_path / "dir", check=True)
    assert query("app.db", "SELECT n FROM shop_view") == [1, -1]
