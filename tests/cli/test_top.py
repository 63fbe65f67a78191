import json
import os
import pty
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.console import Console

from forebay import Batcher, Stats
from forebay.cli import main
from forebay.cli.overview import Monitor, Overview, ProcessStatus, Rates, diagnose
from forebay.cli.top import render
from forebay.storage import status
from forebay.storage.layout import PartName
from forebay.testing import RecordingSink
from tests.servers.process import wait_until


def top(*words):
    return CliRunner().invoke(main, ["top", *map(str, words)])


def process(pid=7, rates=(), silent_for=0, **figures):
    pending = sum(figures.get(place, 0) for place in ("queued", "in_flight", "on_disk"))
    stats = Stats(**{"worker_alive": True, "pending": pending, **figures})
    return ProcessStatus(status.Status("stream", "events", "host", pid, 0, stats), Rates(*rates), silent_for)


def overview(*processes, left_behind=0):
    return Overview(Path("spool"), "events", list(processes), left_behind, 0)


def drawn(view, width=80):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(render(view))
    return capture.get()


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (overview(), "No process is running, and nothing is waiting."),
        (overview(left_behind=5), "5 items on disk will wait for one, or for forebay spool drain spool"),
        (overview(process(), left_behind=5), "A process has ended, leaving 5 items"),
        (overview(process()), "Nothing is holding things up: no item is waiting."),
        (overview(process(queued=9, rates=(50, 50))), "Nothing is holding things up: the sink keeps up."),
        (overview(process(queued=9, oldest_age=20)), "waiting to fill, or for max_wait"),
        (overview(process(in_flight=9, oldest_age=20)), "slow to return: 9 items pending for up to 20 s."),
        (overview(process(in_flight=9, health="retrying")), "The sink is failing and being retried"),
        (overview(process(), process(8, in_flight=9, health="broken")), "until someone mends it (pid 8)"),
        (overview(process(in_flight=9, health="stalled")), "A sink call has stalled: 9 items pending"),
        (overview(process(in_flight=9, suspects=9, refusing=1, health="broken")), "refuses every item"),
        (overview(process(in_flight=9, suspects=2, health="retrying")), "held as suspects"),
        (overview(process(queued=1, worker_alive=False)), "No worker is running"),
        (
            overview(process(queued=1, silent_for=600)),
            "has frozen, or status cannot be written: 1 item pending for up to 10 min",
        ),
        (overview(process(queued=9, blocked_producers=2, rates=(5, 5))), "and 2 producers blocked."),
        (overview(process(queued=9, rates=(5, 5, 40))), "and 40 puts a second refused."),
        (overview(process(queued=9, rates=(45, 5, 0, 40))), "and 40 a second dropped."),
        (overview(process(on_disk=9, rates=(9, 5))), "The sink is slower than the producers"),
        (overview(process(on_disk=9, rates=(5, 9))), "The sink is catching up"),
    ],
)
def test_the_sentence_names_the_cause(view, words):
    assert words in diagnose(view).sentence


def test_large_figures_fit_80_columns_whole():
    figures = {"queued": 9500, "in_flight": 500, "on_disk": 12_345_678, "oldest_age": 3000, "dead": 1234}
    busy = [process(pid, (120_000, 110_000), health="retrying", **figures) for pid in (4_000_001, 4_000_002)]
    rows = [" ".join(line.split()) for line in drawn(overview(*busy)).splitlines()]
    assert "4000001 retrying 9,500 500 12,345,678 120,000 110,000 50 min 0 1,234" in rows
    assert "all 19,000 1,000 24,691,356 240,000 220,000 50 min 0 2,468" in rows


def test_an_error_stays_text():
    shown = drawn(overview(process(error_summary="OSError: \x1b[2J[bold]x[/]\n:smile:")))
    assert r"Last error (pid 7): OSError: \x1b[2J[bold]x[/]\n:smile:" in shown


def test_suspects_and_items_out_of_order_are_counted():
    shown = drawn(overview(process(suspects=2, out_of_order=1), process(8, suspects=1)))
    assert "Suspects: 3 items held" in shown
    assert "Out of order: 1 item written early" in shown


def test_a_status_file_neither_keeps_nor_shows_the_full_error(tmp_path):
    status.write(tmp_path, "s", "events", Stats(dead=1, last_error="hunter2", error_summary="KeyError"))
    path = tmp_path / "status" / "s.json"
    assert "hunter2" not in path.read_text()
    assert status.read_all(tmp_path)[0].stats == Stats(dead=1, error_summary="KeyError")
    older = {**json.loads(path.read_text()), "stats": {"dead": 1, "last_error": "hunter2"}}
    path.write_text(json.dumps(older))
    assert status.read_all(tmp_path)[0].stats == Stats(dead=1)


def test_rates_follow_the_status_and_fall_to_zero_when_it_stops(tmp_path, monkeypatch):
    with Batcher(RecordingSink(), dir=tmp_path):
        pass
    now = 100
    monitor = Monitor(tmp_path, lambda: now)
    monkeypatch.setattr("forebay.storage.layout.Layout.parts", lambda self: [PartName(1, "s", "c")])
    monkeypatch.setattr("forebay.storage.disk.Disk.is_locked", lambda self, path: True)
    for now, accepted in [(100, 1000), (102, 1400)]:
        found = [
            status.Status("s", "events", "host", 7, now, Stats(accepted=accepted, written=accepted // 2))
        ]
        monkeypatch.setattr(status, "read_all", lambda folder, found=found: found)
        view = monitor.read()
    assert view.rates == Rates(200, 100)
    now = 105
    assert monitor.read().rates == Rates()


def test_it_shows_a_stalled_batcher_and_its_blocked_producer(tmp_path):
    sink = RecordingSink("orders")
    sink.refuse(lambda item: item == "bad")
    with Batcher(sink, dir=tmp_path, batch_size=10, capacity=25, max_wait=60) as batcher:
        batcher.put("bad")
        batcher.flush()
        producer = threading.Thread(target=batcher.put_many, args=[range(26)])
        with sink.stall():
            producer.start()
            sink.wait_for(calls=2)
            wait_until(
                lambda: any(
                    each.stats.blocked_producers and each.stats.in_flight
                    for each in status.read_all(tmp_path)
                )
            )
            found, text = json.loads(top(tmp_path, "--json").stdout), top(tmp_path, "--once").stdout
        producer.join()
    expected = {"name": "orders", "queued": 15, "in_flight": 10, "blocked_producers": 1, "dead_letters": 1}
    assert expected.items() <= found.items()
    assert [each["pid"] for each in found["processes"]] == [os.getpid()]
    assert found["oldest_age"] > 0
    assert "1 producer blocked" in found["diagnosis"]
    assert "1 dead letter stored: forebay dead list" in text


def test_a_killed_process_is_not_shown_as_running_and_its_items_are_counted(tmp_path):
    script = """if True:
        import os, sys, time
        from forebay import Batcher
        from forebay.storage import status
        batcher = Batcher(len, dir=sys.argv[1], max_wait=60)
        batcher.put(0)
        while not status.read_all(sys.argv[1]):
            time.sleep(0.01)
        batcher.put_many(range(41))
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    found = json.loads(top(tmp_path, "--json").stdout)
    assert (found["processes"], found["left_behind"], found["pending"]) == ([], 42, 42)


def test_a_folder_that_is_no_batchers_is_refused(tmp_path):
    result = top(tmp_path)
    assert (result.exit_code, top(tmp_path / "missing").exit_code) == (1, 2)
    assert "holds no spool" in result.stderr


def test_on_a_terminal_it_follows_changes_until_ctrl_c(tmp_path):
    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 65536))
        return text in seen

    sink, seen, (screen, terminal) = RecordingSink(), bytearray(), pty.openpty()
    command = [sys.executable, "-m", "forebay", "top", tmp_path]
    with Batcher(sink, dir=tmp_path) as batcher:
        live = subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm"})
        try:
            wait_until(lambda: shows(b"no item is waiting"))
            sink.fail(times=None)
            batcher.put(1)
            wait_until(lambda: shows(b"failing and being retried"))
            live.send_signal(signal.SIGINT)
            wait_until(lambda: shows(b"\x1b[?25h"), "the cursor to come back")
            assert live.wait(30) == 0
        finally:
            sink.heal()
            live.kill()
            live.wait()
            os.close(screen)
            os.close(terminal)


def test_it_says_which_items_are_held():
    shown = drawn(overview(process(suspects=1, holding="1 item (rows.csv:7), since \x1b[2J[bold]")))
    assert "1 item (rows.csv:7), since" in shown and "\x1b" not in shown and "[bold]" in shown
