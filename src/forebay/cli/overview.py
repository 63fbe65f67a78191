"""The data behind `forebay top`: the processes on a `dir`, their rates, and what holds them up."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from forebay.cli.output import command_line, count
from forebay.dead_letters import DeadLetters
from forebay.model.stats import Stats
from forebay.storage import status
from forebay.storage.spool.survey import Survey
from forebay.storage.status import Status

RATE_SECONDS = 5
"""How far back rates reach."""
SILENT_SECONDS = 2.5
"""A process rewrites its status each second while anything changes, so a longer silence means no change."""
FROZEN_SECONDS = 5
LATE_SECONDS = 5


class Rates(NamedTuple):
    """Items per second."""

    accepted: float = 0
    written: float = 0
    refused: float = 0
    dropped: float = 0

    @classmethod
    def between(cls, old: Status, new: Status) -> Rates:
        if (seconds := new.time - old.time) <= 0:
            return cls()
        before, after = (
            (stats.accepted, stats.written, stats.rejected + stats.timed_out, stats.dropped)
            for stats in (old.stats, new.stats)
        )
        return cls(*((now - then) / seconds for then, now in zip(before, after, strict=True)))


@dataclass(frozen=True, slots=True)
class ProcessStatus:
    """One running process: its latest status, and the seconds since it wrote that."""

    status: Status
    rates: Rates
    silent_for: float

    @property
    def stats(self) -> Stats:
        return self.status.stats

    @property
    def frozen(self) -> bool:
        """A process with pending items reports every second, since their age changes. This one has not."""
        return bool(self.stats.pending) and self.silent_for > FROZEN_SECONDS

    @property
    def oldest_age(self) -> float:
        return self.stats.oldest_age + self.silent_for if self.stats.pending else 0


@dataclass(frozen=True, slots=True)
class Overview:
    """`left_behind` counts the items of processes that have ended, which none has taken over."""

    folder: Path
    name: str | None
    processes: list[ProcessStatus]
    left_behind: int
    dead_letters: int

    def of(self, processes: list[ProcessStatus]) -> Overview:
        return replace(self, processes=processes)

    def total(self, field: str) -> int:
        return sum(getattr(process.stats, field) for process in self.processes)

    @property
    def rates(self) -> Rates:
        return Rates(*map(sum, zip(*(process.rates for process in self.processes), strict=True)))

    @property
    def oldest_age(self) -> float:
        return max((process.oldest_age for process in self.processes), default=0)


class Monitor:
    """Reads a `dir`, and owns the recent statuses that give the rates. It changes nothing in the `dir`."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self._folder = folder
        self._clock = clock
        self._survey = Survey(folder)
        self._history: dict[str, deque[Status]] = {}
        self._ended: set[str] = set()
        self._left_behind = 0

    def read(self) -> Overview:
        live = self._survey.streams()
        if (ended := {stream for stream, alive in live.items() if not alive}) != self._ended:
            # This reads every record, so it is repeated only when the set of ended processes changes.
            self._left_behind = sum(part.pending for part in self._survey.parts() if not part.live)
            self._ended = ended
        now = self._clock()
        # On a full disk a process runs with no part of its own.
        found = [
            each
            for each in status.read_all(self._folder)
            if live.get(each.stream, now - each.time < SILENT_SECONDS)
        ]
        self._history = {each.stream: self._history.get(each.stream, deque()) for each in found}
        processes = [
            self._with_history(each, now) for each in sorted(found, key=lambda each: (each.host, each.pid))
        ]
        dead_letters = DeadLetters(self._folder).count()
        return Overview(self._folder, self._survey.name, processes, self._left_behind, dead_letters)

    def _with_history(self, latest: Status, now: float) -> ProcessStatus:
        history, silent_for = self._history[latest.stream], max(now - latest.time, 0)
        if silent_for > SILENT_SECONDS:
            history.clear()
        else:
            if not history or history[-1].time != latest.time:
                history.append(latest)
            while len(history) > 2 and latest.time - history[0].time > RATE_SECONDS:
                history.popleft()
        return ProcessStatus(latest, Rates.between(history[0], latest) if history else Rates(), silent_for)


class Diagnosis(NamedTuple):
    sentence: str
    style: str


def diagnose(view: Overview) -> Diagnosis:
    """One sentence on the worst thing that is going on."""
    if not view.processes:
        if not view.left_behind:
            return Diagnosis("No process is running, and nothing is waiting.", "green")
        drain = command_line("spool", "drain", view.folder, "--to", "DEST")
        left = count(view.left_behind, "item")
        return Diagnosis(f"No process is running: {left} on disk will wait for one, or for {drain}", "red")
    if fault := _fault(view):
        return Diagnosis(fault, "red")
    pending = _pending_text(view)
    if effect := _effect_on_producers(view):
        return Diagnosis(f"The sink is slower than the producers: {pending}{effect}.", "yellow")
    rates = view.rates
    if view.oldest_age > LATE_SECONDS or view.total("on_disk"):
        if not view.total("in_flight") and not view.total("on_disk") and not rates.written:
            return Diagnosis(f"A batch is waiting to fill, or for max_wait: {pending}.", "green")
        trend = "catching up" if rates.written > rates.accepted else "slower than the producers"
        return Diagnosis(f"The sink is {trend}: {pending}.", "yellow")
    if view.left_behind:
        left = count(view.left_behind, "item")
        return Diagnosis(
            f"A process has ended, leaving {left} on disk for the next that is active.", "yellow"
        )
    doing = "the sink keeps up" if view.total("pending") or rates.written else "no item is waiting"
    return Diagnosis(f"Nothing is holding things up: {doing}.", "green")


def _fault(view: Overview) -> str | None:
    faults: list[tuple[str, Callable[[ProcessStatus], object]]] = [
        ("Work has frozen, or status cannot be written", lambda each: each.frozen),
        (
            "The destination refuses every item; check what has changed there",
            lambda each: each.stats.refusing,
        ),
        ("Writing is broken until someone mends it", lambda each: each.stats.health == "broken"),
        ("No worker is running", lambda each: each.stats.pending and not each.stats.worker_alive),
        ("A sink call has stalled", lambda each: each.stats.health == "stalled"),
        ("Items that failed alone are held as suspects", lambda each: each.stats.suspects),
        ("The sink is failing and being retried", lambda each: each.stats.health == "retrying"),
        (
            "A sink call is slow to return",
            lambda each: each.stats.in_flight and each.oldest_age > LATE_SECONDS and not each.rates.written,
        ),
    ]
    for cause, applies in faults:
        if (affected := view.of([each for each in view.processes if applies(each)])).processes:
            pids = ", ".join(str(each.status.pid) for each in affected.processes)
            which = "" if affected.processes == view.processes else f" (pid {pids})"
            return f"{cause}{which}: {_pending_text(affected)}{_effect_on_producers(affected)}."
    return None


def _pending_text(view: Overview) -> str:
    return f"{count(view.total('pending'), 'item')} pending for up to {duration(view.oldest_age)}"


def _effect_on_producers(view: Overview) -> str:
    if blocked := view.total("blocked_producers"):
        return f", and {count(blocked, 'producer')} blocked"
    if view.rates.refused:
        return f", and {rate(view.rates.refused)} puts a second refused"
    return f", and {rate(view.rates.dropped)} a second dropped" if view.rates.dropped else ""


def rate(per_second: float) -> str:
    return f"{per_second:.1f}" if 0 < per_second < 10 else f"{per_second:,.0f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
