"""The checks that every sink must pass, run through a real batcher against a real destination."""

from __future__ import annotations

import gc
import os
import signal
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Literal, TypeAlias
from uuid import uuid4

from forebay import Batch, Batcher, DeadLetter, Parcel, Retry
from forebay.errors import StillPending, Unavailable, Unwritten
from forebay.model.callables import is_async
from forebay.model.checks import checks_switches
from forebay.model.traits import SinkTraits

Row: TypeAlias = dict[str, Any]

_TEXTS = [
    "plain",
    "",
    "  spaces  ",
    'it\'s "quoted", `twice`; DROP TABLE t; --',
    "back\\slash \\N %s %(id)s {0} $1 ?",
    "two\nlines\r\n\tand a tab",
    "naïve 日本語 🌊 \u2028",
    "NULL",
    "007",
]


@checks_switches
def check_sink(
    make: Callable[[], Any],
    read: Callable[[], Iterable[Mapping[str, Any]]],
    *,
    bad_row: Any = None,
    outage: Callable[[], AbstractContextManager[object]] | None = None,
    deduplicates: Literal["batches", "items"] | None = None,
    ordered: bool = True,
    fork: bool = True,
    secrets: Iterable[str] = (),
    timeout: float = 30,
) -> None:
    """Check that a sink keeps the sink contract. It is given rows such as `{"id": 1, "text": "one"}`.

    Args:
        make: Gives a new sink, plain or async, for one destination that is empty at first. That should have
            no unique key, which would hide a row written twice.
        read: Gives every row that the destination holds, as another client sees them.
        bad_row: A row that it must refuse. By default, one whose `text` is a bare `object()`.
        outage: Gives a context manager within which the destination is down. Without it, none is tried.
        deduplicates: What it can be sent twice and write once: a batch with the same `id`, or any item with
            the same identity.
        ordered: Whether `read` gives rows in the order written.
        fork: Whether the sink, and its destination, can be used from a forked child.
        secrets: Passwords that must not show in its name, its repr or an outage's error.
        timeout: The longest that any one step may take, in seconds.

    Raises:
        AssertionError: Names each check that failed, and how.
    """
    if deduplicates not in (None, "batches", "items"):
        raise ValueError(f'deduplicates must be None, "batches" or "items", not {deduplicates!r}')
    if any(True for _ in read()):
        raise ValueError("the destination already holds rows; give check_sink an empty one")
    secrets = [secrets] if isinstance(secrets, str) else list(secrets)
    suite = _Checks(make, read, ordered, secrets, timeout)
    checks: dict[str, Callable[[], None]] = {
        "name": suite.name,
        "rows": suite.rows,
        "bad row": lambda: suite.bad_row({"id": 0, "text": object()} if bad_row is None else bad_row),
        "reused row": suite.reused_row,
        "concurrency": suite.concurrency,
    }
    if deduplicates:
        checks["lost reply"] = suite.lost_reply
    if deduplicates == "items":
        checks["redelivery"] = suite.redelivery
    if outage is not None:
        checks["outage"] = lambda: suite.outage(outage)
    if fork:
        checks["fork"] = suite.fork
    faults = []
    for name, check in checks.items():
        try:
            check()
        except _CheckFailed as fault:
            faults.append(f"- {name}: {fault}")
    if faults:
        raise AssertionError("\n".join([f"the sink failed {len(faults)} of {len(checks)} checks:", *faults]))


class _CheckFailed(Exception):
    """One check has failed. The message says how, and the other checks still run."""


@dataclass
class _Checks:
    """The checks, one to each public method. Each uses row ids of its own, so they fail independently."""

    make: Callable[[], Any]
    read: Callable[[], Iterable[Mapping[str, Any]]]
    ordered: bool
    secrets: list[str]
    timeout: float
    ids: Iterator[int] = field(default_factory=lambda: count(1))

    def name(self) -> None:
        one, other = self.make(), self.make()
        name = SinkTraits.of(one).name
        if name != SinkTraits.of(other).name:
            raise _CheckFailed("two sinks for one destination have different names, so cannot share a spool")
        self._expect_no_secret("its name or repr", f"{name} {one!r}")

    def rows(self) -> None:
        rows = self._new_rows(45)
        with self._batcher() as batcher:
            batcher.put_many(rows)
            self._flush(batcher)
            self._expect(rows)  # before the sink is closed: returning must mean committed
        self._expect(rows)

    def bad_row(self, bad: Any) -> None:
        rows = self._new_rows(30)
        letters: list[DeadLetter] = []
        with self._batcher(letters=letters) as batcher:
            batcher.put_many([*rows[:13], bad, *rows[13:]])
        self._expect(rows)
        if len(letters) != 1:
            raise _CheckFailed(f"one bad row made {len(letters)} dead letters")

    def reused_row(self) -> None:
        sink, rows = self.make(), self._new_rows(5)
        if SinkTraits.of(sink).snapshot is None:
            return
        reused: Row = {}
        with self._batcher(sink) as batcher:
            for row in rows:
                reused.update(row)
                batcher.put(reused)
        self._expect(rows)

    def concurrency(self) -> None:
        rows = self._new_rows(240)
        with self._batcher(concurrency=4) as batcher:
            batcher.put_many(rows)
        self._expect(rows, in_order=False)

    def lost_reply(self) -> None:
        sink, rows = self.make(), self._new_rows(30)
        with self._batcher((_AsyncLostReplies if is_async(sink) else _LostReplies)(sink)) as batcher:
            batcher.put_many(rows)
        self._expect(rows)

    def redelivery(self) -> None:
        rows, stream = self._new_rows(30), uuid4().hex
        with self._batcher() as batcher:
            for first, end in ((0, 17), (5, 30)):
                batcher.put_parcel(Parcel(rows[first:end], range(first, end), stream=stream, kept=True))
                self._flush(batcher)
        self._expect(rows)

    def outage(self, outage: Callable[[], AbstractContextManager[object]]) -> None:
        rows = self._new_rows(30)
        with self._batcher() as batcher:
            batcher.put_many(rows[:5])
            self._flush(batcher)
            before = batcher.stats()
            with outage():
                batcher.put_many(rows[5:])
                self._wait(lambda: (now := batcher.stats()).retries > before.retries + 1 or not now.pending)
                during = batcher.stats()
        self._expect_no_secret("its error", str(during.last_error))
        if during.written > before.written:
            raise _CheckFailed("it reported rows as written while the destination was down")
        self._expect(rows)

    def fork(self) -> None:
        sink, rows = self.make(), self._new_rows(30)
        with self._batcher(sink) as batcher:
            batcher.put_many(rows[:10])
            self._flush(batcher)
            if (child := _fork()) == 0:  # beside a live worker thread, which is the case under test
                self._write_in_child(sink, rows[10:20])
            self._wait_for_child(child)
            batcher.put_many(rows[20:])
            if self._flush(batcher).retries:
                raise _CheckFailed("the parent's next write failed; a child must open its own connection")
        self._expect(rows)

    def _write_in_child(self, sink: Any, rows: list[Row]) -> None:
        try:
            with self._batcher(sink) as batcher:
                batcher.put_many(rows)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _wait_for_child(self, child: int) -> None:
        try:
            _, status = self._wait(lambda: (ended := os.waitpid(child, os.WNOHANG))[0] and ended)
        except _CheckFailed:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        if status:
            raise _CheckFailed("the child could not write; its error is on stderr")

    def _new_rows(self, how_many: int) -> list[Row]:
        return [{"id": id, "text": _TEXTS[id % len(_TEXTS)]} for id in islice(self.ids, how_many)]

    @contextmanager
    def _batcher(
        self, sink: Any = None, *, letters: list[DeadLetter] | None = None, concurrency: int = 1
    ) -> Iterator[Batcher[Any]]:
        """Flushed at the end. Unless `letters` is given to collect them, a dead letter is a fault."""
        dead = [] if letters is None else letters
        batcher: Batcher[Any] = Batcher(
            self.make() if sink is None else sink,
            name="check_sink",
            batch_size=20,
            max_wait=1,  # whatever the sink's own default
            concurrency=concurrency,
            retry=Retry(initial=0.02, max_delay=0.2),
            dead_letters=dead.append,
            handle_sigterm=False,
        )
        try:
            yield batcher
            self._flush(batcher)
        finally:
            with suppress(Unwritten):
                batcher.close(timeout=0 if batcher.stats().pending else self.timeout)
            if letters is None and (blamed := [each for each in dead if each.cause != "shutdown"]):
                raise _CheckFailed(f"{len(blamed)} good rows became dead letters: {blamed[0].error}")

    def _flush(self, batcher: Batcher[Any]) -> Any:
        try:
            return batcher.flush(timeout=self.timeout)
        except StillPending:
            error = batcher.stats().last_error
            raise _CheckFailed(
                f"rows were still unwritten after {self.timeout} s; last error: {error}"
            ) from None

    def _wait(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + self.timeout
        while not (value := condition()):
            if time.monotonic() > deadline:
                raise _CheckFailed(
                    f"a write neither returned nor failed in {self.timeout} s; give it a timeout"
                )
            time.sleep(0.01)
        return value

    def _expect(self, rows: list[Row], *, in_order: bool = True) -> None:
        texts = {row["id"]: row["text"] for row in rows}
        found = [row for row in self.read() if row["id"] in texts]
        copies = Counter(row["id"] for row in found)
        if lost := len(texts) - len(copies):
            raise _CheckFailed(f"{lost} of {len(texts)} rows are not in the destination")
        if doubled := sum(number > 1 for number in copies.values()):
            raise _CheckFailed(f"{doubled} of {len(texts)} rows were written more than once")
        for row in found:
            if row["text"] != texts[row["id"]]:
                raise _CheckFailed(f"{texts[row['id']]!r} was stored as {row['text']!r}")
        if in_order and self.ordered and list(copies) != list(texts):
            raise _CheckFailed("the rows are out of order")

    def _expect_no_secret(self, where: str, text: str) -> None:
        if any(secret in text for secret in self.secrets):
            raise _CheckFailed(f"a secret shows in {where}")


def _fork() -> int:
    """Fork a child that collects no garbage.

    Earlier tests may have left a gRPC or Kafka client to be collected. Its destructor waits for threads that
    the child does not have, and the sink would get the blame.
    """
    collecting, child = gc.isenabled(), None
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        return child
    finally:
        if collecting and child != 0:
            gc.enable()


class _LostReplies:
    """Wraps a sink, and reports the first attempt at every batch as a lost reply after it is written."""

    def __init__(self, sink: Any) -> None:
        self._sink = sink

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)

    def __call__(self, batch: Batch[Any]) -> Any:
        return self._reply(batch, self._sink(batch))

    def _reply(self, batch: Batch[Any], result: object) -> object:
        if batch.attempt == 1:
            raise Unavailable("check_sink lost the reply", maybe_written=True)
        return result


class _AsyncLostReplies(_LostReplies):
    async def __call__(self, batch: Batch[Any]) -> Any:
        return self._reply(batch, await self._sink(batch))
