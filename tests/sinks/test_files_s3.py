"""The Files sink against moto's S3 server."""

import gzip
import json
import os
import subprocess
import sys
import threading
from uuid import uuid4

import pytest

from forebay.errors import Broken, Unavailable
from forebay.sinks import Files, from_url
from forebay.testing import check_sink
from tests import needs
from tests.servers.s3 import SLOW_DOWN, S3Server
from tests.sinks.trials import broken_until, down, rows, write

s3fs = needs.module("s3fs")
parquet = needs.module("pyarrow.parquet")


@pytest.fixture(scope="module")
def server():
    with S3Server() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(scope="module")
def s3(server):
    return s3fs.S3FileSystem(endpoint_url=server.url, skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture(autouse=True)
def healthy(server):
    server.fault, server.puts = lambda number: None, 0


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid4().hex)
    return name


def read_lines(s3, bucket):
    return [
        json.loads(line) for path in s3.find(bucket) for line in gzip.decompress(s3.cat(path)).splitlines()
    ]


def test_conforms(server, s3, bucket):
    check_sink(
        lambda: from_url(f"s3://{bucket}/events/{{date}}?endpoint_url={server.url}"),
        lambda: read_lines(s3, bucket),
        outage=lambda: down(server),
        deduplicates="batches",
        ordered=False,
        secrets=["dummy-secret"],
    )


def test_with_half_of_the_puts_throttled_each_batch_is_one_object(server, s3, bucket):
    server.fault = lambda number: SLOW_DOWN if number % 2 else None
    stats, letters = write(Files(f"s3://{bucket}/events", format="parquet"), rows(4000), batch_size=250)
    assert (letters, len(s3.find(bucket)), stats.retries, server.puts) == ([], 16, 16, 32)
    assert parquet.read_table(f"{bucket}/events", filesystem=s3).to_pylist() == rows(4000)


def test_the_next_run_finds_the_schema_in_the_bucket(s3, bucket):
    url = f"s3://{bucket}/day={{date}}?format=parquet"
    from_url(url)([{"id": 1, "note": "a"}])
    _, letters = write(from_url(url), [{"id": 2}, {"id": b"three"}])
    assert [letter.item for letter in letters] == [{"id": b"three"}]
    assert [parquet.read_schema(path, filesystem=s3).names for path in s3.find(bucket)] == [
        ["id", "note"]
    ] * 2


@pytest.mark.parametrize(
    ("fault", "kind", "maybe_written"),
    [
        (SLOW_DOWN, Unavailable, False),
        (("500 Internal Server Error", "InternalError"), Unavailable, True),
        (("400 Bad Request", "RequestTimeout"), Unavailable, False),
        (("400 Bad Request", "ExpiredToken"), Broken, False),
        (("403 Forbidden", "AccessDenied"), Broken, False),
    ],
)
def test_no_reply_blames_a_row_or_splits_the_batch(server, bucket, fault, kind, maybe_written):
    server.fault = lambda number: fault
    with pytest.raises(kind) as caught:
        Files(f"s3://{bucket}")(rows(2))
    assert (type(caught.value), caught.value.maybe_written, server.puts) == (kind, maybe_written, 1)


def test_an_upload_that_hangs_times_out(server, bucket):
    released = threading.Event()
    server.fault = lambda number: released.wait(60) and SLOW_DOWN
    try:
        with pytest.raises(Unavailable, match="Timeout") as caught:
            Files(f"s3://{bucket}", timeout=0.3)(rows(1))
    finally:
        released.set()
    assert caught.value.maybe_written


def test_a_missing_bucket_is_broken_until_it_is_made(s3):
    name = uuid4().hex
    sink = Files(f"s3://{name}/events")
    sink.max_wait = 0.1
    assert "bucket does not exist" in broken_until(lambda: s3.mkdir(name), sink, rows(3))
    assert read_lines(s3, name) == rows(3)


@pytest.mark.parametrize("warm_up", ["", "batcher.put({'id': 0}); batcher.flush()"])
def test_a_program_that_just_ends_uploads_its_last_batch(server, s3, bucket, warm_up):
    # By name, because looking a name up needs a thread pool, and Python closes those as it exits.
    url = f"s3://{bucket}/events?endpoint_url=http://localhost:{server.port}"
    script = f"""if True:
        from forebay import Batcher, sinks
        batcher = Batcher(sinks.Files({url!r}))
        {warm_up}
        batcher.put({{"id": 1}})
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stderr, read_lines(s3, bucket)[-1:]) == ("", [{"id": 1}])
