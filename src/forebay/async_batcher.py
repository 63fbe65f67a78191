"""The batcher for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Iterable
from typing import Any, Self, TypeVar

from forebay.base_batcher import DEFAULT, BaseBatcher, note_accepted
from forebay.engine.callers import current_job
from forebay.engine.engine import Engine
from forebay.errors import StillPending
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.model.parcel import Parcel
from forebay.model.stats import Stats
from forebay.model.traits import counts_accepted
from forebay.waiting import TaskWaiter, seconds_allowed
from forebay.waiting.receipt import Receipt

T = TypeVar("T")

PUTS_BETWEEN_YIELDS = 900
"""The most that one task puts before it lets the loop run others, give or take a batch."""


class AsyncBatcher(BaseBatcher[T]):
    """`Batcher` for asyncio, with the same options, methods and errors.

    An async sink runs on the loop that uses the batcher, and a plain one on threads. `put_nowait`,
    `stop_accepting` and `stats` are plain, and work from any thread.

    A put that is cancelled while it waits for room has accepted nothing; one cancelled while it waits for a
    sync has. Cancelling `write`, `flush` or `close` loses nothing and disturbs no other caller.
    """

    _last_task = 0
    _puts_at_yield = 0
    _opening: asyncio.Future[None] | None = None

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Start the workers and take over what `dir` holds, without waiting for the first put."""
        if self._must_open():
            await self._open()
        await self._started_engine().wait_until_recovered(TaskWaiter())

    async def put(self, item: T, timeout: float | None = DEFAULT) -> None:
        """As `Batcher.put`."""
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
        await self._yield_if_due()
        engine = self._started_engine()
        entry = engine.producer.prepare(copy)
        if not engine.producer.try_put(entry):
            await self._put(engine, item, entry, TaskWaiter(), self._seconds(timeout))

    def put_nowait(self, item: T) -> None:
        """As `Batcher.put_nowait`. With `fsync`, on an event loop, it does not wait for the sync."""
        self._put_nowait(item)

    @counts_accepted
    async def put_many(
        self, items: Iterable[T] | AsyncIterable[T], *, timeout: float | None = DEFAULT
    ) -> None:
        """As `Batcher.put_many`. It takes an async iterable too."""
        if not isinstance(items, AsyncIterable):
            await self._put_many(items, TaskWaiter(), timeout, between=self._yield_if_due)
            return
        count = 0
        try:
            async for item in items:
                await self.put(item, timeout=timeout)
                count += 1
        except Exception as error:
            note_accepted(error, count + isinstance(error, StillPending))  # which is a put that is not synced
            raise

    async def put_parcel(self, parcel: Parcel[T], *, timeout: float | None = DEFAULT) -> None:
        """As `Batcher.put_parcel`."""
        await self._yield_if_due()
        await self._put_parcel(self._started_engine(), parcel, TaskWaiter(), timeout)

    async def submit(self, item: T, *, timeout: float | None = DEFAULT) -> Receipt[T]:
        """As `Batcher.submit`. Await the receipt for the item's outcome."""
        seconds, copy = self._seconds(timeout), self._copy(item)
        await self._yield_if_due()
        engine = self._started_engine()
        receipt = self._receipt(engine, copy)
        if entry := self._try_submit(engine, receipt, urgent=False):
            await self._put(engine, item, entry, TaskWaiter(), seconds)
        return receipt

    async def write(self, item: T, *, timeout: float | None = DEFAULT_TIMEOUT) -> Any:
        """As `Batcher.write`."""
        copy = item if self._snapshot is None else self._snapshot(item)
        waiter, window, engine = TaskWaiter(), self._state.window, self._engine
        if (
            window is not None
            and window.batch.trigger
            and waiter.loop is engine.pool.loop
            and not current_job.marker()
        ):
            # What follows is `_write` and `Receipt._wait`, spelt out for a batch that is about to leave.
            seconds = timeout if timeout is DEFAULT_TIMEOUT else seconds_allowed(timeout)
            clock = engine.core.clock
            deadline, receipt = clock() + seconds, Receipt(copy, clock)
            receipt._awaited = True
            receipt._waiters.append(waiter)
            if window.store_with(copy, receipt):
                try:
                    await waiter.begin_wait(seconds)
                except BaseException:
                    receipt._awaited = False
                    raise
                finally:
                    waiter.end_wait()
                if (outcome := receipt._outcome) is not None and outcome[0] == "written":
                    return outcome[1]
                receipt._waiters.clear()
                return await receipt._wait(waiter, deadline)
        if self._must_open():
            await self._open()
        return await self._write(self._started_engine(), item, copy, waiter, timeout)

    async def flush(self, timeout: float | None = DEFAULT_TIMEOUT) -> Stats:
        """As `Batcher.flush`."""
        if self._must_open():
            await self._open()
        return await self._started_if_used().flush(TaskWaiter(), timeout)

    async def close(self, timeout: float | None = None) -> Stats:
        """As `Batcher.close`."""
        seconds_allowed(timeout)
        engine = self._engine_for_pid()
        engine.pool.use_loop(asyncio.get_running_loop())
        engine.begin_close()
        return await engine.close(TaskWaiter(), timeout)

    def _make_engine(self, parent: Engine | None) -> Engine:
        engine = super()._make_engine(parent)
        engine.pool.expect_loop(asyncio._get_running_loop())
        return engine

    def _started_engine(self) -> Engine:
        engine, loop = self._engine_for_pid(), asyncio._get_running_loop()
        if loop is not engine.pool.loop and loop is not None:
            engine.pool.use_loop(loop)
        if engine.pool.needs_workers:
            engine.start()
        return engine

    async def _yield_if_due(self) -> None:
        """Yield to the loop if this task has put much since another did.

        This comes before the item is accepted, so that a cancelled put has accepted nothing. Tasks that put
        one item each never yield here, and so keep their order.
        """
        if self._must_open():
            await self._open()
        counters, task = self._state.counters, id(asyncio.current_task())
        puts = counters.accepted + counters.rejected + counters.timed_out
        if (window := self._state.window) is not None:
            puts += window.opening.size
        if task != self._last_task:
            self._last_task, self._puts_at_yield = task, puts
        elif puts - self._puts_at_yield >= min(
            PUTS_BETWEEN_YIELDS, 2 * self.options.batch_size, self.options.capacity // 4
        ):
            self._puts_at_yield = puts
            await asyncio.sleep(0)

    def _must_open(self) -> bool:
        return self.options.dir is not None and (
            self._opening is not None or not self._engine_for_pid().started
        )

    async def _open(self) -> None:
        """Open `dir` off the loop, since recovery reads it all. Those who wait keep their order."""
        engine, loop = self._engine_for_pid(), asyncio.get_running_loop()
        if self._opening is None or self._opening.get_loop() is not loop:
            engine.pool.use_loop(loop)

            async def open_dir() -> None:
                await TaskWaiter().offload(engine.start)

            self._opening = loop.create_task(open_dir())
        opening = self._opening
        try:
            await asyncio.shield(opening)
        finally:
            if opening.done():
                self._opening = None
