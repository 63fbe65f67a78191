"""Watches a batcher while another thread feeds it, and decides when the run is over."""

from __future__ import annotations

import math
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import click

from forebay import Batcher, Closed, ForebayError, Full, Stats, Unwritten
from forebay.cli.output import say
from forebay.errors import SinkError
from forebay.model.deadlines import DEADLINES
from forebay.waiting.stuck import FIRST_OUTAGE_SECONDS, Stall

OUTAGE_SECONDS = 900.0

_TICK_SECONDS = 0.1
_ABORT_SECONDS = 0.3
_READER_SECONDS = 5.0
_UNREAD = "so the rest of SOURCE was not read"


@dataclass
class TimeLimits:
    """How long a destination may settle nothing. It has no clock of its own.

    Attributes:
        max_outage: The user's limit, in place of the defaults.
        endless: The input has no end and keeps its items, so by default any outage is waited out.
        put_timeout: How long the reader may wait for room, even if the destination is only slow.
    """

    max_outage: float | None = None
    endless: bool = False
    put_timeout: float | None = None
    _settling: Stall = field(default_factory=Stall)
    _accepting: Stall = field(default_factory=Stall)

    def out_of_room(self, stats: Stats, now: float) -> str | None:
        """Why reading must stop, or None to carry on."""
        waited = self._accepting.seconds(stats.accepted if stats.blocked_producers else None, now)
        if self.put_timeout is None or not stats.blocked_producers or waited < self.put_timeout:
            return None
        return f"no room came for {self.put_timeout:g} s, {_UNREAD}; raise --put-timeout or --capacity"

    def failure(self, stats: Stats, now: float, *, stopping: bool) -> str | None:
        """Why the run must fail, or None to carry on."""
        if stats.refusing and not self.endless:
            return (
                f"the destination refuses every row: {stats.last_error}; mend that and run this again, "
                "or pass --keep-going to make dead letters of the refused rows"
            )
        if stats.health == "broken" and not stats.refusing:
            return stats.last_error or "the destination is broken"
        settled, failing = stats.written + stats.dead, stats.health in ("retrying", "broken")
        stalled = self._settling.seconds(settled if stats.in_flight or failing else None, now)
        limit = self.outage_limit(never_worked=failing and not stats.written)
        if stopping:
            limit = min(limit, DEADLINES.without_progress(failing=failing))
        if not stalled or stalled < limit:
            return None
        cause = stats.last_error if failing else "it does not answer"
        remedy = "" if stopping else "; check it, or wait longer with --max-outage"
        return f"the destination has taken nothing for {limit:g} s: {cause}{remedy}"

    def outage_limit(self, *, never_worked: bool) -> float:
        if self.max_outage is not None:
            return self.max_outage
        if self.endless:
            return math.inf
        return FIRST_OUTAGE_SECONDS if never_worked else OUTAGE_SECONDS


class Supervisor:
    """Runs on the main thread, which stays free for signals however long a read or a put waits.

    Attributes:
        stop: Tells the reader to finish.
        errors: Why the run failed, first cause first. Empty if it did not.
        bad_input: The reader failed, as opposed to the destination.
        reader_ended: False if the reader had to be left behind.
    """

    def __init__(self, limits: TimeLimits) -> None:
        self.stop = threading.Event()
        self.errors: list[str] = []
        self.bad_input = False
        self.reader_ended = False
        self._limits = limits
        self._signals = 0
        self._crash: BaseException | None = None

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """The first signal drains. A second SIGINT or SIGTERM saves what is left without waiting."""

        def count(number: int, _frame: object) -> None:
            # Setting `stop` takes a lock, which the interrupted code may hold.
            if not (number == signal.SIGHUP and self._signals):  # a closing terminal may send SIGHUP twice
                self._signals += 1

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, count) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(
        self, batcher: Batcher[Any], read: Callable[[], object], poll: Callable[[Stats], object]
    ) -> Stats:
        """Call `read` on a thread, and `poll` on every tick, until all is settled. Then close `batcher`."""
        reader = threading.Thread(target=self._read, args=(batcher, read), name="forebay-reader", daemon=True)
        reader.start()
        drained = False
        try:
            drained = self._watch(batcher, reader, poll)
        except (ForebayError, OSError) as error:
            self.errors.append(str(error))
        finally:
            self.stop.set()
            try:
                stats = batcher.close(timeout=None if drained else _ABORT_SECONDS)
            except Unwritten as error:
                stats = error.stats or batcher.stats()
                if stats.pending or not self.errors:  # otherwise the summary says where the rows were saved
                    self.errors.append(str(error))
        reader.join(_READER_SECONDS)
        self.reader_ended = not reader.is_alive()
        if self._crash is not None:
            raise self._crash
        return stats

    def _watch(
        self, batcher: Batcher[Any], reader: threading.Thread, poll: Callable[[Stats], object]
    ) -> bool:
        while True:
            reading = reader.is_alive()
            stats = batcher.stats()
            poll(stats)
            if not reading and not stats.pending:
                return True
            if self._signals and not self.stop.is_set():
                say("Stopping: writing what has been read. Interrupt again not to wait.")
                self.stop.set()
            if not self.stop.is_set() and (why := self._limits.out_of_room(stats, time.monotonic())):
                self._stop_reading(why)
            failure = self._limits.failure(stats, time.monotonic(), stopping=self.stop.is_set())
            if stats.health != "ok" and stats.error_class == BrokenPipeError.__name__ and _stdout_is_closed():
                failure = "DEST writes to stdout, whose reader has left"
            if failure or self._signals > 1:
                self.errors.append(failure or "interrupted again before everything was written")
                return False
            if reading:
                reader.join(_TICK_SECONDS)
            else:
                time.sleep(_TICK_SECONDS)

    def _stop_reading(self, why: str) -> None:
        say("Stopping: there is no room. Writing what has been read.")
        self.errors.append(why)
        self.stop.set()

    def _read(self, batcher: Batcher[Any], read: Callable[[], object]) -> None:
        try:
            read()
        except Closed:
            return
        except Full:
            self._stop_reading(
                f"there was no room, {_UNREAD}; raise --capacity, or choose another --overflow"
            )
        except (ForebayError, click.ClickException, OSError, ValueError) as error:
            self.bad_input = True
            detail = error.detail if isinstance(error, SinkError) else ""
            self.errors.append(": ".join(filter(None, [str(error), detail])))
        except BaseException as error:
            self._crash = error
        with suppress(ForebayError):  # the batcher has been closed, which `run` reports
            batcher.flush(timeout=None)


def _stdout_is_closed() -> bool:
    poller = select.poll()
    poller.register(1, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))
