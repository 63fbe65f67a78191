import asyncio
import json
import logging
import logging.handlers
import queue
import sqlite3
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from forebay import Batcher, DeadLetters
from forebay.integrations.logging import BatchingHandler
from forebay.testing import RecordingSink
from tests import needs
from tests.integrations.chatty_client import Client
from tests.servers.process import wait_until

log = logging.getLogger("app")


@pytest.fixture
def attach():
    """Makes a handler, and gives the root logger no others but those."""
    root, made = logging.getLogger(), []

    def attach(sink, **options):
        made.append(BatchingHandler(sink, **options))
        root.handlers = made[:]
        return made[-1]

    level, handlers = root.level, root.handlers
    root.setLevel(logging.DEBUG)
    yield attach
    root.handlers = handlers
    root.setLevel(level)
    for handler in made:
        handler.close()


def messages(rows):
    return [row["message"] for row in rows]


def settle(*handlers):
    """A loop would have gone round by now."""
    for handler in handlers * 3:
        handler.batcher.flush()


def run(script, folder):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
    )
    with closing(sqlite3.connect(folder / "logs.db")) as database:
        return done, [message for (message,) in database.execute("SELECT message FROM logs")]


def test_a_record_becomes_a_row_of_plain_values_at_once(attach):
    sink, cart = RecordingSink(), {"items": [1]}
    handler = attach(sink, max_wait=60)
    try:
        raise KeyError("sku")
    except KeyError:
        log.exception("cart %s", cart, extra={"cart": cart})
    cart["items"].append(2)
    handler.flush()
    (row,) = sink.items
    assert (row["level"], row["logger"], row["message"]) == ("ERROR", "app", "cart {'items': [1]}")
    assert row["extra"] == {"cart": {"items": [1]}}
    assert row["exception"].endswith("KeyError: 'sku'")
    assert row["time"].endswith("+00:00")


def test_awkward_records_are_stored_all_the_same(attach):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    cycle = []
    cycle += [cycle] * 50
    sink = RecordingSink()
    handler = attach(sink)
    log.info("%d items", "three")
    log.info("nul \0 and \udcff")
    log.info("extra", extra={"nan": float("nan"), "odd": Unprintable(), "big": 2**70, "cycle": cycle})
    handler.flush()
    assert messages(sink.items)[:2] == [
        "%d items % ('three',) (formatting raised TypeError)",
        r"nul \x00 and \udcff",
    ]
    extra = json.loads(json.dumps(sink.items, allow_nan=False))[2]["extra"]
    assert (extra["nan"], extra["odd"], extra["big"]) == ("nan", "<unprintable Unprintable>", str(2**70))
    assert len(json.dumps(extra)) < 200_000


def test_a_message_that_is_a_dict_or_list_becomes_json(attach):
    class OwnFormatter(logging.Formatter):
        def format(self, record):
            return type(record.msg).__name__

    sinks = [RecordingSink(name) for name in ("bare", "standard", "own")]
    handlers = [attach(sink) for sink in sinks]
    handlers[1].setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    handlers[2].setFormatter(OwnFormatter())
    log.info({"a": 1, "é": [None, True, "100%"], 2: float("nan")})
    log.info(["a", (1,)])
    settle(*handlers)
    texts = ['{"a": 1, "é": [null, true, "100%"], "2": "nan"}', '["a", [1]]']
    assert [messages(sink.items) for sink in sinks] == [
        texts,
        [f"INFO {text}" for text in texts],
        ["dict", "list"],
    ]


def test_levels_filters_formatters_and_rows_apply(attach):
    formatted, custom = RecordingSink("formatted"), RecordingSink("custom")
    first, second = attach(formatted, level="INFO"), attach(custom, row=lambda record: record.levelno)
    first.setFormatter(logging.Formatter("<%(message)s>"))
    first.addFilter(lambda record: record.msg != "hidden")
    for level, message in [(10, "low"), (20, "hidden"), (30, "shown")]:
        log.log(level, message)
    settle(first, second)
    assert (messages(formatted.items), custom.items) == (["<shown>"], [10, 20, 30])


def test_it_does_not_feed_on_its_sink_nor_two_on_each_other(attach):
    def noisy(rows, batch):
        log.info("writing")
        rows += batch

    first, second = [], []
    handlers = attach(partial(noisy, first), name="first"), attach(partial(noisy, second), name="second")
    log.info("hello")
    settle(*handlers)
    assert messages(first) == messages(second) == ["hello"]


@pytest.mark.parametrize("kind", ["object", "method", "function"])
def test_another_batchers_sink_is_heard_though_it_runs_the_same_code(attach, kind):
    class Table:
        def __init__(self, rows):
            self.rows = rows

        def __call__(self, batch):
            log.info("wrote")
            self.rows += batch

    def make(rows):
        table = Table(rows)
        return {"object": table, "method": table.__call__, "function": lambda batch: table(batch)}[kind]

    rows = []
    handler = attach(make(rows))
    with Batcher(make([])) as batcher:
        batcher.put(1)
    settle(handler)
    assert messages(rows) == ["wrote"]


def test_it_does_not_feed_on_the_threads_that_its_sink_uses(attach):
    async def by_context(batch):
        await asyncio.to_thread(log.info, "writing")
        rows.extend(batch)

    def by_code(batch):
        def write():
            log.info("writing")
            rows.extend(batch)

        with ThreadPoolExecutor() as pool:
            pool.submit(write)

    rows = []
    handlers = attach(by_context), attach(by_code)
    log.info("hello")
    settle(*handlers)
    assert messages(rows) == ["hello"] * 2


@pytest.mark.parametrize("reach", ["closure", "method", "attribute", "heard"])
def test_it_tells_a_clients_own_thread_from_the_applications(attach, reach, capsys):
    class Holder:
        def __call__(self, batch):
            self.client.send(batch)

    client, holder = Client(), Holder()
    holder.client, pool = client, [client]
    sinks = {
        "closure": lambda batch: client.send(batch),
        "method": client.send,
        "attribute": holder,
        "heard": lambda batch: (pool[0].connect(), pool[0].send(batch)),
    }
    handler = attach(sinks[reach])
    client.call(lambda: log.info("a callback on the client's thread"))
    with ThreadPoolExecutor() as threads:
        threads.submit(client.connect)
    settle(handler)
    assert messages(client.sent) == ["a callback on the client's thread", "connecting"]
    assert capsys.readouterr().err.count("chatty_client.py") == 1


def test_it_does_not_feed_on_its_sink_through_a_queue_listener(attach):
    def sink(batch):
        log.info("writing")
        rows.extend(batch)

    rows, records = [], queue.Queue()
    handler = attach(sink)
    logging.root.handlers = [logging.handlers.QueueHandler(records)]
    listener = logging.handlers.QueueListener(records, handler)
    listener.start()
    log.info("hello")
    for _ in range(3):
        records.join()
        handler.flush()
    listener.stop()
    assert messages(rows) == ["hello"]


def test_it_does_not_feed_on_urllib3(attach):
    needs.module("urllib3")
    from tests.servers.http import HTTPServer

    with HTTPServer() as server:
        handler = attach(server.url)
        log.info("hello")
        settle(handler)
        assert handler.batcher.stats().accepted == handler.batcher.stats().written == 1


def test_warnings_that_it_leaves_out_are_printed_once_unless_another_handler_has_them(attach, capsys):
    sink = RecordingSink()
    sink.fail(ConnectionRefusedError)
    handlers = attach(sink, ignore=["driver"]), attach(RecordingSink("other"), ignore="driver")
    logging.getLogger("driver.pool").warning("pool is low")
    logging.getLogger("driver").info("chatter")
    logging.getLogger("drivers").info("hello")
    settle(*handlers)
    printed = capsys.readouterr().err
    assert messages(sink.items) == ["hello"]
    assert [printed.count(text) for text in ("pool is low", "ConnectionRefusedError", "chatter")] == [1, 1, 0]
    logging.root.addHandler(logging.handlers.BufferingHandler(10))
    logging.getLogger("driver").warning("pool is low")
    assert capsys.readouterr().err == ""


def test_a_log_call_that_waits_for_room_does_not_keep_the_sink_from_logging(attach):
    def sink(batch):
        if not rows:
            wait_until(lambda: handler.batcher.stats().blocked_producers)
        log.info("writing")
        rows.extend(batch)

    rows = []
    handler = attach(sink, capacity=1, put_timeout=30)
    for number in range(20):
        log.info(number)
    settle(handler)
    assert messages(rows) == [str(number) for number in range(20)]


def test_when_it_stays_full_one_call_waits_and_the_records_are_printed(attach, capsys):
    sink = RecordingSink()
    handler = attach(sink, capacity=2, put_timeout=0.05)
    with sink.stall():
        for number in range(6):
            log.info("record %d", number)
    stats = handler.batcher.flush()
    notice, *printed = capsys.readouterr().err.splitlines()
    assert (stats.timed_out, stats.rejected) == (1, 3)
    assert "cannot be shipped" in notice
    assert [line.partition("app: ")[2] for line in printed] == [f"record {number}" for number in range(2, 6)]
    with sink.stall():
        for number in range(3):
            log.info("again %d", number)
    assert handler.batcher.stats().timed_out == 2


def test_with_a_dir_it_spills(attach, tmp_path):
    sink = RecordingSink()
    handler = attach(sink, capacity=2, dir=tmp_path / "spool")
    with sink.stall():
        for number in range(9):
            log.info(number, extra={"lock": threading.Lock()})
    assert handler.batcher.flush().spilled == 7
    assert messages(sink.items) == [str(number) for number in range(9)]


def test_a_record_that_it_cannot_put_for_any_reason_is_printed(attach, capsys):
    handler = attach(RecordingSink(), row=lambda record: record.user)
    log.info("no user")
    handler.close()
    log.info("too late", extra={"user": 1})
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("AttributeError", "app: no user", "no longer", "app: too late"))


def test_a_row_that_the_sink_refuses_is_a_dead_letter(attach, forebay_home, capsys):
    sink = RecordingSink()
    sink.refuse(lambda row: True)
    handler = attach(sink)
    log.info("hello")
    settle(handler)
    assert messages(letter.item for letter in DeadLetters(forebay_home / "log-recording")) == ["hello"]
    assert "forebay dead list" in capsys.readouterr().err


CONFIGURED = """
    import atexit, logging.config, multiprocessing, os, signal, time

    def configure():
        logging.config.dictConfig({
            "version": 1,
            "disable_existing_loggers": False,
            "handlers": {"db": {
                "class": "forebay.integrations.logging.BatchingHandler",
                "sink": "sqlite:///logs.db", "table": "logs", "max_wait": 60, "retry": {"initial": 0.01},
            }},
            "loggers": {"app": {"level": "INFO", "handlers": ["db"]}},
        })

    log = logging.getLogger("app")
    configure()
    log.info("first")
"""


@pytest.mark.parametrize(
    ("rest", "status", "expected"),
    [
        ("atexit.register(log.info, 'last')", 0, ["first", "last"]),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(30)", -15, ["first"]),
        ("configure(); log.info('second')", 0, ["first", "second"]),
        (
            "logging.config.dictConfig(dict(version=1, disable_existing_loggers=False)); log.info('second')",
            0,
            ["first", "second"],
        ),
        (
            "multiprocessing.get_context('fork').Process(target=log.info, args=['child']).start()",
            0,
            ["child", "first"],
        ),
    ],
    ids=["exit", "sigterm", "replaced", "another dictConfig", "fork"],
)
def test_from_dict_config_each_record_arrives_once(tmp_path, rest, status, expected):
    done, stored = run(f"{CONFIGURED}\n    {rest}", tmp_path)
    assert (done.returncode, sorted(stored)) == (status, expected), done.stderr
    assert "forebay:" not in done.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        {"sink": "logs.db"},
        {"sink": len, "table": "t"},
        {"sink": len, "row": "x"},
        {"sink": len, "capacity": 0},
    ],
)
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(ValueError, match=";"):
        BatchingHandler(**arguments)
