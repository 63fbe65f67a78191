"""The batcher for threads."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self, TypeVar

from forebay.base_batcher import DEFAULT, BaseBatcher
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.model.parcel import Parcel
from forebay.model.stats import Stats
from forebay.model.traits import counts_accepted
from forebay.waiting import run_blocking, seconds_allowed
from forebay.waiting.receipt import Receipt

T = TypeVar("T")


class Batcher(BaseBatcher[T]):
    """Takes single items and hands bounded batches to `sink`, a plain or async function of a list.

    The constructor only checks the options, which docs/options.md lists. The first put, `start` or `with`
    starts the workers, once in each process, so a batcher can be a module-level global.
    """

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the workers and take over what `dir` holds, without waiting for the first put."""
        engine = self._started_engine()
        run_blocking(engine.wait_until_recovered(engine.new_waiter()))

    def put(self, item: T, timeout: float | None = DEFAULT) -> None:
        """Accept `item`. If the batcher is full, `overflow` says whether to wait, raise or drop an item.

        `timeout` limits the wait for room, and is `put_timeout` by default. An accepted item is not yet
        written: use `write` to wait for the commit.

        Raises:
            PutTimeout: No room came in time. The item was not accepted.
            Full: There is no room, and the policy is "reject" or this caller cannot safely wait.
            Closed: The batcher no longer accepts items.
            StillPending: With `fsync`, the item was accepted but its sync did not end in time.
        """
        if timeout is not DEFAULT:
            seconds_allowed(timeout)
        copy = item if self._snapshot is None else self._snapshot(item)
        window = self._state.window
        if window is not None:
            try:
                window.slots[window.tickets.pop()] = copy
                return
            except IndexError:
                pass
        engine = self._started_engine()
        entry = engine.producer.prepare(copy)
        if not engine.producer.try_put(entry):
            run_blocking(self._put(engine, item, entry, engine.new_waiter(), self._seconds(timeout)))

    def put_nowait(self, item: T) -> None:
        """As `put`, but it raises `Full` rather than wait for room."""
        self._put_nowait(item)

    @counts_accepted
    def put_many(self, items: Iterable[T], *, timeout: float | None = DEFAULT) -> None:
        """`put` each item, or each row of a pandas, Polars or Arrow table. An iterator is never read ahead.

        An error's `accepted` says how many were taken.
        """
        run_blocking(self._put_many(items, self._started_engine().new_waiter(), timeout))

    def put_parcel(self, parcel: Parcel[T], *, timeout: float | None = DEFAULT) -> None:
        """Accept the items of `parcel`, in order. It raises as `put` does, and can then be put again."""
        engine = self._started_engine()
        run_blocking(self._put_parcel(engine, parcel, engine.new_waiter(), timeout))

    def submit(self, item: T, *, timeout: float | None = DEFAULT) -> Receipt[T]:
        """As `put`, and gives a receipt for the item's outcome."""
        seconds = self._seconds(timeout)
        engine = self._started_engine()
        receipt = self._receipt(engine, self._copy(item))
        if entry := self._try_submit(engine, receipt, urgent=False):
            run_blocking(self._put(engine, item, entry, engine.new_waiter(), seconds))
        return receipt

    def write(self, item: T, *, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """Put `item`, wait for its commit, and give the sink's result. It does not wait for `max_wait`.

        Raises:
            Rejected: The item became a dead letter or was dropped.
            StillPending: Time ran out, and the item may yet be written.
            Full, Closed: As for `put`. The item was not accepted.
            ForebayError: The item was written, but the sink gave too many or too few results.
        """
        engine = self._started_engine()
        return run_blocking(self._write(engine, item, self._copy(item), engine.new_waiter(), timeout))

    def flush(self, timeout: float | None = DEFAULT_TIMEOUT) -> Stats:
        """Wait until every item accepted before this call is written or dead.

        Raises:
            StillPending: Time ran out. Nothing is lost.
        """
        engine = self._started_if_used()
        return run_blocking(engine.flush(engine.new_waiter(), timeout))

    def close(self, timeout: float | None = None) -> Stats:
        """Stop intake, write what is held, close the sink, and give the final figures. It can be repeated.

        With no `timeout` it drains as long as batches succeed, giving up 5 s after the sink starts failing
        or 30 s into one call. A `timeout` is a hard deadline. With `dir`, what is left stays in the spool.

        Raises:
            Unwritten: Items were left, and are now "shutdown" dead letters. Only the first close raises it.
        """
        seconds_allowed(timeout)
        engine = self._engine_for_pid()
        engine.begin_close()
        return run_blocking(engine.close(engine.new_waiter(), timeout))
