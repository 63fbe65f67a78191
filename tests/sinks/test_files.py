"""The Files sink on a local folder. test_files_s3.py has an object store, and test_parquet.py the schema."""

import errno
import gzip
import json
import os
from datetime import UTC, date, datetime
from pathlib import Path
from unittest.mock import Mock
from uuid import uuid4

import pytest
from click.testing import CliRunner

from forebay import Batch, Batcher
from forebay.cli import main
from forebay.errors import Broken, Unavailable
from forebay.sinks import Files, from_url
from forebay.sinks.files import paths
from forebay.testing import check_sink
from tests import needs
from tests.sinks.trials import PASSWORD, numbered, rows, write

fsspec = needs.module("fsspec")
parquet = needs.module("pyarrow.parquet")


def objects(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def read(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()]


@pytest.mark.parametrize("format", ["jsonl.gz", "jsonl", "parquet"])
def test_conforms(tmp_path, format):
    check_sink(
        lambda: from_url(f"files:///{tmp_path}/{{date}}?format={format}"),
        lambda: [row for path in objects(tmp_path) for row in read(path)],
        deduplicates="batches",
        ordered=False,
    )
    assert all(path.name.endswith(f".{format}") for path in objects(tmp_path))


@pytest.mark.parametrize("format", ["jsonl.gz", "parquet"])
def test_odd_rows_do_not_shatter_a_batch(tmp_path, format):
    odd = [{"id": object()}, {"id": "\ud800"}]
    stats, letters = write(Files(tmp_path, format=format), [odd[0], *rows(50), odd[1]], batch_size=100)
    assert [read(path) for path in objects(tmp_path)] == [rows(50)]
    assert (len(letters), stats.splits) == (2, 0)


def test_by_default_objects_are_large(tmp_path):
    with Batcher(Files(tmp_path, format="jsonl")) as batcher:
        batcher.put_many(rows(50_001))
    assert [path.read_bytes().count(b"\n") for path in objects(tmp_path)] == [50_000, 1]


def test_the_names_of_one_run_sort_in_order(tmp_path):
    write(Files(tmp_path), rows(24), batch_size=2)
    assert [row for path in objects(tmp_path) for row in read(path)] == rows(24)


def test_a_retry_after_midnight_overwrites_its_object(tmp_path, monkeypatch):
    times = [datetime(2026, 3, 2, 23, 59, tzinfo=UTC), *[datetime(2026, 3, 3, tzinfo=UTC)] * 2]
    monkeypatch.setattr(paths, "datetime", Mock(now=Mock(side_effect=times)))
    sink = Files(tmp_path / "{date}/{date:%H}")
    for first in 0, 0, 2:
        sink(numbered(rows(2, first), first))
    found = [(str(path.parent.relative_to(tmp_path)), read(path)) for path in objects(tmp_path)]
    assert found == [("2026-03-02/23", rows(2)), ("2026-03-03/00", rows(2, first=2))]


def test_a_replay_of_the_same_items_overwrites_their_object_and_other_items_do_not(tmp_path):
    for batch in numbered(rows(2)), numbered(rows(2)), numbered(rows(1)), numbered(rows(2), stream="other"):
        Files(tmp_path)(batch)
    assert len(objects(tmp_path)) == 3


@pytest.mark.parametrize(
    ("key", "folder"),
    [
        ("acme", "acme"),
        ("../up", "%2E.%2Fup"),
        ("..", "%2E."),
        ("_private", "%5Fprivate"),
        ("{date}*", "%7Bdate%7D%2A"),
        (None, "null"),
        ("", "null"),
        ((7, date(2026, 3, 2)), "7,2026-03-02"),
    ],
)
def test_a_key_is_one_folder(tmp_path, key, folder):
    Files(tmp_path / "{key}")(Batch(rows(1), key=key))
    assert [path.parent for path in objects(tmp_path)] == [tmp_path / folder]


def test_long_keys_stay_apart(tmp_path):
    for key in "é" * 500, "é" * 501, ("a" * 119,) * 3 + (1,), ("a" * 119,) * 3 + (2,):
        Files(tmp_path / "{key}")(Batch(rows(1), key=key))
    assert len(list(tmp_path.iterdir())) == 4


def test_a_failed_write_leaves_nothing_and_does_not_show_the_key(tmp_path, monkeypatch):
    def full(fd):
        assert [path.name[0] for path in objects(tmp_path)] == ["."]
        raise OSError(errno.ENOSPC, "No space left on device", PASSWORD)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Unavailable, match="ENOSPC") as caught:
        Files(tmp_path / "{key}")(Batch(rows(2), key=PASSWORD))
    assert objects(tmp_path) == []
    assert PASSWORD not in str(caught.value)


def test_a_file_in_the_way_is_broken(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(Broken):
        Files(tmp_path / "taken")(rows(1))


def test_any_fsspec_store_will_do():
    folder = f"/{uuid4().hex}"
    sink, batch = Files(f"memory://{folder}", format="jsonl"), numbered(rows(1))
    (path,) = sink(batch)
    sink(batch)
    assert fsspec.filesystem("memory").cat(folder, recursive=True, on_error="omit") == {path: b'{"id":0}\n'}


def test_pipe_and_dead_retry_take_its_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text('{"id": 0}\n{"id": "one"}\n{"id": 2}\n')
    dest = ["files:///typed?format=parquet", "--type", "id=integer"]
    piped = CliRunner().invoke(main, ["pipe", "in.jsonl", *dest, "--dir", "state"])
    retried = CliRunner().invoke(main, ["dead", "retry", "state", "--to", "files:///rest"])
    assert (piped.exit_code, retried.exit_code) == (3, 0)
    assert [read(path) for path in objects(tmp_path / "typed")] == [[{"id": 0}, {"id": 2}]]
    assert [read(path) for path in objects(tmp_path / "rest")] == [[{"id": "one"}]]


def test_a_path_and_its_urls_are_one_destination(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spellings = ["a b", tmp_path / "a b", "files:///a%20b/?format=jsonl", f"file://{tmp_path}/a b"]
    assert {Files(each).name for each in spellings} == {f"files:///{tmp_path}/a b"}


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("out", {"format": "csv"}, "format"),
        ("files:///out?format=jsonl", {"format": "parquet"}, "format"),
        ("out", {"schema": {}}, "schema"),
        ("out", {"format": "parquet", "schema": {"id": int}}, "schema"),
        ("out/{tenant}", {}, "may hold only"),
        ("out/{key.name}", {}, "may hold only"),
        ("out/{", {}, "lone"),
        ("files://out", {}, "three slashes"),
        ("s3://", {}, "one store"),
        (f"https://127.0.0.1/{PASSWORD}", {}, "one store"),
        (f"s3://key:{PASSWORD}@bucket/out", {}, "AWS_SECRET_ACCESS_KEY"),
        (f"s3://bucket/out?secret={PASSWORD}", {}, "unknown parameter"),
        (None, {}, "path"),
    ],
)
def test_a_bad_argument_is_named_at_once(url, options, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        Files(url, **options)
    assert PASSWORD not in str(caught.value)
