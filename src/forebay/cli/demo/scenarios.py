"""The classic failures. In each, both writers get the same load and the same database."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, Unpack, get_args

from forebay.batcher import Batcher
from forebay.cli.demo import child_process, loops
from forebay.cli.demo.database import Contender, DemoResult, SimulatedDatabase
from forebay.cli.demo.loops import BATCH_SIZE, CAPACITY, MAX_WAIT
from forebay.model.options import OptionArguments, Overflow

HAND_ROLLED, FOREBAY = "hand-rolled", "forebay"
WORKERS = 2

Runs: TypeAlias = Iterator[tuple[str, DemoResult]]


@dataclass(frozen=True, slots=True)
class Scenario:
    """`run` is given an empty folder. `columns` names the figures that its table shows."""

    title: str
    description: str
    columns: tuple[str, ...]
    run: Callable[[Path], Runs]
    has_plot: bool = True


def _batcher(database: SimulatedDatabase, **options: Unpack[OptionArguments]) -> Batcher[int]:
    options = {"batch_size": BATCH_SIZE, "max_wait": MAX_WAIT, "capacity": CAPACITY, **options}
    options["dead_letters"] = database.dead.append
    return Batcher(database.write, **options)


def _compare(
    new_database: Callable[[], SimulatedDatabase],
    loop: Callable[[loops.Write], Contender],
    items: int,
    seconds: float,
    **options: Any,
) -> Callable[[Path], Runs]:
    def run(folder: Path) -> Runs:
        database = new_database()
        yield HAND_ROLLED, database.measure(loop(database.write), items, seconds)
        database = new_database()
        yield FOREBAY, database.measure(_batcher(database, **options), items, seconds)

    return run


def _signalled(number: signal.Signals, kind: str, folder: Path) -> Runs:
    yield HAND_ROLLED, child_process.run_until_signal(number, "loop", folder / "loop")
    yield FOREBAY, child_process.run_until_signal(number, kind, folder / kind)


def _overflow(folder: Path) -> Runs:
    for policy in get_args(Overflow):
        yield policy, _burst(policy, folder)


def _burst(policy: Overflow, folder: Path) -> DemoResult:
    database = SimulatedDatabase(latency=0.025)
    batcher = _batcher(database, overflow=policy, dir=folder / "spool" if policy == "spill" else None)
    batcher.start()
    database.dropped = lambda: batcher.stats().dropped
    run = database.measure(batcher, 3000, 0.15)
    run.figures |= {
        "most_in_memory": batcher.stats().high_watermark,
        "newest_written": max(database.written) + 1,
    }
    return run


SCENARIOS = {
    "unbounded-batch": Scenario(
        "Unbounded batch",
        "The database stalls for 1 s. The loop writes whatever has gathered, all in one statement.",
        ("largest_batch", "most_held", "producer_seconds"),
        _compare(partial(SimulatedDatabase, stall=(0.2, 1.2)), loops.TakeEverything, 6000, 1.5),
    ),
    "unbounded-in-flight": Scenario(
        "Unbounded in-flight",
        f"The database is slower than the producer. The loop's queue is bounded at {CAPACITY}, "
        "but it hands each batch to a thread pool, whose queue is not.",
        ("most_held", "longest_wait", "producer_seconds"),
        _compare(
            partial(SimulatedDatabase, latency=0.05),
            partial(loops.FireAndForget, workers=WORKERS),
            6000,
            0.5,
            concurrency=WORKERS,
        ),
    ),
    "restarting-timer": Scenario(
        "Restarting timer",
        f"Items trickle in, and should wait {MAX_WAIT} s at most. The loop's get(timeout={MAX_WAIT}) "
        "starts afresh with each one.",
        ("longest_wait",),
        _compare(SimulatedDatabase, loops.TimeoutPerGet, 60, 1.2),
    ),
    "bad-row": Scenario(
        "Bad row",
        "The database refuses one row in 1,000. The loop logs the error, and moves on to the next batch.",
        ("written", "dead_letters", "lost"),
        _compare(partial(SimulatedDatabase, bad=350), loops.Loop, 1000, 0.2),
    ),
    "outage": Scenario(
        "Outage",
        "The database restarts, which takes 1.2 s. The loop tries each batch three times.",
        ("written", "lost"),
        _compare(partial(SimulatedDatabase, outage=(0.2, 1.4)), loops.ThreeTries, 1500, 1.5),
    ),
    "shutdown": Scenario(
        "Shutdown",
        "A real process gets SIGTERM, as in a deploy. The loop is closed in a finally, which never runs.",
        ("written", "lost"),
        partial(_signalled, signal.SIGTERM, "batcher"),
        has_plot=False,
    ),
    "kill": Scenario(
        "kill -9",
        "A real process is killed and started again. forebay has dir=.",
        ("written", "lost", "written_twice"),
        partial(_signalled, signal.SIGKILL, "spooled"),
        has_plot=False,
    ),
    "overflow": Scenario(
        "Overflow policies",
        f"One burst of 3,000 items meets a slow database and a capacity of {CAPACITY}. "
        "Spill holds the excess on disk.",
        ("written", "refused", "dropped", "newest_written", "most_in_memory", "producer_seconds"),
        _overflow,
    ),
}
