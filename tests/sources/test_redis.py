import pytest

from forebay import Batcher, Broken
from forebay.sources import RedisSource, consume
from forebay.testing import RecordingSink
from tests.servers.redis import RedisServer
from tests.sources.brokers import InRedis, numbered
from tests.sources.workers import Worker


@pytest.fixture
def stream(redis_server):
    return InRedis(redis_server)


def read_and_die(stream, count):
    stream.client.xgroup_create(stream.name, "workers", 0)
    stream.client.xreadgroup("workers", "crashed", {stream.name: ">"}, count)


def consumers(stream):
    return [each["name"].decode() for each in stream.client.xinfo_consumers(stream.name, "workers")]


def test_a_dead_workers_entries_are_claimed(stream, table):
    stream.publish(numbered(range(5000)))
    read_and_die(stream, 4500)
    table.fill(stream.source(lease=1), 5000)
    assert table.numbers() == list(range(5000))
    assert stream.unacknowledged() == 0


def test_an_entry_trimmed_while_pending_is_a_dead_letter(stream):
    stream.publish(numbered(range(3)), ids=["5-1", "5-2", "5-3"])
    read_and_die(stream, 3)
    stream.client.xtrim(stream.name, 1, approximate=False)
    with Worker(stream.source(lease=1), RecordingSink()) as worker:
        worker.wait_for(written=1, dead=2)
    assert [letter.origin for letter in worker.letters] == [f"{stream.url}:5-1", f"{stream.url}:5-2"]
    assert "trimmed" in worker.letters[0].error
    assert stream.unacknowledged() == 0


def test_what_a_stopping_worker_could_not_write_is_handed_over_at_once(stream, table):
    stream.publish(numbered(range(5)))
    sink = RecordingSink()
    sink.fail(times=None)
    with Worker(stream.source(lease=3600), sink) as worker:
        worker.wait_for(accepted=5)
        worker.abandon()
    table.fill(stream.source(lease=3600), 5)
    assert table.numbers() == list(range(5))


def test_ids_that_do_not_fit_63_bits_stay_distinct(stream, table):
    edges = [1, 2**20 - 1, 2**20, 2**20 + 1, 2**43, 2**43 + 1, 2**63 + 1, 2**64 - 1]
    ids = [f"{time}-{count}" for time in edges for count in [0, *edges]]
    stream.publish([*numbered(range(len(ids) - 1)), b"?"], ids=ids)
    with Worker(stream.source(), table.sink()) as worker:
        worker.wait_for(written=len(ids) - 1, dead=1)
    assert table.numbers() == list(range(len(ids) - 1))
    assert worker.letters[0].origin == f"{stream.url}:{ids[-1]}"


def test_sparse_ids_keep_the_ledger_small_and_a_straggler_is_still_written(stream, table):
    count = 30_000
    stream.publish(numbered(range(count)), ids=[f"{n + 1}-0" for n in range(count)])
    read_and_die(stream, 1)
    table.fill(stream.source(lease=3600), count - 1)
    ((unpruned,),) = table.sql("SELECT count(*) FROM forebay_ledger")
    table.fill(stream.source(lease=1), 1)
    stream.publish(numbered(range(count, count + 1000)), ids=[f"{count + n + 1}-0" for n in range(1000)])
    table.fill(stream.source(), 1000)
    assert table.numbers() == list(range(count + 1000))
    assert table.sql("SELECT count(*) FROM forebay_ledger")[0][0] < 45 < unpruned


def test_an_entry_of_plain_fields_is_a_row_of_them(stream):
    stream.client.xadd(stream.name, {"user": 'a "b" é\n', "n": 1})
    stream.client.xadd(stream.name, {"data": "{}", "kind": "x"})
    stream.client.xadd(stream.name, {"user": b"\xff"})
    sink = RecordingSink()
    with Worker(stream.source(), sink) as worker:
        worker.wait_for(written=2, dead=1)
    assert sink.items == [{"user": 'a "b" é\n', "n": "1"}, {"data": "{}", "kind": "x"}]
    assert worker.letters[0].item == b'{"user":"\xff"}'


def test_the_groups_identity_outlasts_a_restart_and_a_tidy_up():
    with RedisServer() as server:
        stream, sink = InRedis(server), RecordingSink()
        with Worker(stream.source(), sink) as worker:
            for round, upset in enumerate(["nothing", "restart", "tidy"], 1):
                if upset == "restart":
                    server.restart()
                if upset == "tidy":
                    (mark,) = (name for name in consumers(stream) if name.startswith("forebay-id-"))
                    stream.client.xgroup_delconsumer(stream.name, "workers", mark)
                stream.publish(numbered([round]))
                worker.wait_for(lambda: not stream.unacknowledged(), written=round)
        assert consumers(stream) == [mark]
    assert len({span.stream for batch in sink.batches for span in batch.spans}) == 1


def test_a_key_of_another_type_is_refused(stream):
    stream.client.set(stream.name, "text")
    with Batcher(RecordingSink()) as batcher, pytest.raises(Broken, match="WRONGTYPE"):
        consume(stream.source(), batcher)


def test_a_wrong_password_is_refused_and_not_shown():
    with RedisServer("--requirepass", "right") as server, Batcher(RecordingSink()) as batcher:
        source = RedisSource(server.url.replace("//", "//:hunter2@"), "events", "workers")
        with pytest.raises(Broken, match="password") as caught:
            consume(source, batcher)
    assert "hunter2" not in f"{caught.value} {source!r}"


@pytest.mark.parametrize("group_exists", [False, True])
def test_a_worker_starts_and_reads_at_maxmemory(group_exists):
    with RedisServer() as server:
        stream = InRedis(server)
        stream.publish(numbered(range(10)))
        if group_exists:
            stream.client.xgroup_create(stream.name, "workers", 0)
        stream.client.config_set("maxmemory", 1)
        with Worker(stream.source(), RecordingSink()) as worker:
            worker.wait_for(written=10)
        assert stream.unacknowledged() == 0


def test_entries_trimmed_before_the_group_read_them_are_counted_once(stream, table, caplog):
    stream.publish(numbered(range(5)))
    stream.client.xtrim(stream.name, 3, approximate=False)  # before there was a group, so nothing is lost
    table.fill(source := stream.source(), 3)
    for first, kept, lost in (5, 10, 0), (15, 4, 6), (25, 10, 6), (35, 1, 15):
        stream.publish(numbered(range(first, first + 10)))
        stream.client.xtrim(stream.name, kept, approximate=False)
        table.fill(source, kept)
        assert source.lost == lost
    assert "6 messages were deleted before the group workers read them" in caplog.text
