"""The producer's side of a put that misses the lock-free window.

It works out the item's key, size and encoded form without the lock, and offers the result to admission. With
no room it joins the wait queue, and offers the item again each time it is woken. If the spool needs a new
segment, the producer has one made, keeps its place in the queue meanwhile, and offers the item again.

What must stay true: a put that cannot safely wait raises `Full` instead of deadlocking, and a put that raises
has accepted nothing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeAlias

from forebay.engine.callers import current_job
from forebay.engine.core import figures
from forebay.engine.core.intake.admission import (
    ACCEPTED,
    CLOSED,
    DROPPED,
    KEY_IS_FULL,
    NEEDS_SEGMENT,
    NO_ROOM,
    OFFER_AGAIN,
    Decision,
    Entry,
)
from forebay.engine.core.pending.lifecycle import OPEN
from forebay.engine.core.pending_batch import ParcelTag, Tag
from forebay.engine.durability.spool_manager import SpoolManager
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.engine.measure import measure, measuring_slots
from forebay.engine.memory import MemoryMeter
from forebay.engine.turns import WorkerTurns
from forebay.engine.worker import tell_parcels
from forebay.errors import Closed, Full, PutTimeout
from forebay.model.deadlines import DEADLINES
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.model.parcel import Parcel, Unreadable
from forebay.redaction import full_text
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter

POLL = 0.25
"""Nothing announces that another program has freed disk space, or that a failing key has room."""
KEY_FAILS = "its key is failing, and such keys may hold only half of the capacity while others are written"
INTERRUPTING = "a signal handler or destructor that interrupted it cannot wait"

Offer: TypeAlias = Callable[[float, Waiter | None], Decision]


class Producer:
    """Owns the hook that runs after each put. All producers share one. Call it without the lock."""

    def __init__(self, core: LockedCore, spool: SpoolManager, log: RateLimitedLog) -> None:
        self._core = core
        self._state = core.state
        self._admission = core.admission
        self._options = options = core.options
        self._spool = spool
        self._log = log
        self._memory = MemoryMeter(core)
        self._turns = WorkerTurns(core)
        self._after_put: Callable[[], None] | None = None
        self._measured = options.keyed or options.size is not None
        self._spooled = options.dir is not None
        self._estimated = options.estimates_memory
        core.admission.windows.use_measuring_slots(measuring_slots(options))

    def prepare(self, item: Any, tag: Tag | None = None, *, kept: bool = False) -> Entry:
        options = self._options
        if self._turns.due:
            self._turns.offer()
        key, size = measure(options, item) if self._measured else (None, 0)
        if size and size > (options.capacity_bytes or size):
            raise ValueError(f"an item of {size} bytes can never fit capacity_bytes={options.capacity_bytes}")
        if size and options.rate is not None and size > (options.rate.size or size):
            raise ValueError(
                f"an item of size {size} can never be sent within the rate's {options.rate.size}"
            )
        if self._spooled and not kept:
            payload = self._spool.encode(item)
            if self._estimated:
                self._memory.review()
            return item, key, size, payload, tag, len(payload)
        return item, key, size, None, tag, self._memory.estimate(item) if self._estimated else 0

    def try_put(self, entry: Entry, urgent: bool = False, then_sync: bool = True) -> bool:
        """Accept an item if that takes no waiting of any kind. Otherwise nothing is done: call `put`."""
        core, state = self._core, self._state
        if (
            state.terminating
            or self._after_put
            or (then_sync and self._options.fsync)
            or core.lock.held_here()
        ):
            return False
        if state.producers.waiters and not state.producers.served_caller_last():
            return False
        if self._spooled and ((allocator := self._spool.allocator) is None or allocator.has_waiters):
            return False
        decision = core.run(self._admission.offer, entry, core.clock(), None, urgent)
        if decision is ACCEPTED and not self._spooled:
            return True
        self._after_offer()
        return decision is ACCEPTED or decision is DROPPED

    async def put(
        self, item: Any, entry: Entry, waiter: Waiter | None, seconds: float, urgent: bool = False
    ) -> None:
        """Accept `entry`, the prepared form of `item`. With no `waiter`, never wait for room."""
        if self._core.lock.held_here():
            if (decision := self._admission.offer_nested(entry, self._core.clock())) is not ACCEPTED:
                self.refuse(item, decision, INTERRUPTING)
            return
        _, _, size, _, _, estimate = entry
        needed = size if self._options.capacity_bytes else estimate
        await self._admit(item, partial(self._admission.offer, entry, urgent=urgent), needed, waiter, seconds)

    async def put_parcel(self, parcel: Parcel[Any], waiter: Waiter | None, seconds: float) -> None:
        if self._core.lock.held_here():
            self.refuse(parcel, NO_ROOM, INTERRUPTING)
        entries = None
        if self._measured or (self._spooled and not parcel.kept) or Unreadable in map(type, parcel.items):
            entries = [self._prepare_in(parcel, index) for index in range(parcel.accepted, len(parcel.items))]
            entries[:0] = entries[:1] * parcel.accepted  # padding, so that indexes match the parcel's
        estimate = self._memory.estimate_of_many(parcel.items) if self._estimated and entries is None else 0
        offer = partial(self._admission.offer_parcel, parcel, entries, estimate)
        await self._admit(parcel, offer, 0, waiter, seconds, always_wait=parcel.kept)

    async def sync(self, waiter: Waiter | None, seconds: float) -> None:
        """Do what must be done between accepting an item and returning."""
        if self._spool.syncer is not None:
            await self._spool.syncer.wait(waiter, seconds or self._options.put_timeout or DEFAULT_TIMEOUT)
        self.flush_after_put()

    def set_after_put(self, hook: Callable[[], None] | None) -> None:
        self._after_put = hook

    def flush_after_put(self) -> None:
        """Where no exit hook will run, the host has each put wait for its item to be written."""
        if (hook := self._after_put) is not None and current_job.owner() is None:
            hook()

    def cannot_wait(self) -> bool:
        return self._core.lock.held_here() or current_job.owner() is self._core or self._spool.busy_here

    def refuse(self, item: Any, decision: Decision, why: str) -> NoReturn:
        if decision is CLOSED:
            raise Closed(f"batcher {self._options.name!r} no longer accepts items", item)
        self._core.run_soon(self._admission.count_rejected)
        raise Full(f"batcher {self._options.name!r} cannot take the item now: {why}", item)

    def _prepare_in(self, parcel: Parcel[Any], index: int) -> Entry:
        item, tag = parcel.items[index], ParcelTag(parcel, [parcel.positions[index]])
        if type(item) is not Unreadable:
            try:
                return self.prepare(item, tag, kept=parcel.kept)
            except Exception as error:
                return item, None, 0, full_text(error), tag, 0
        return item, None, 0, item.error, tag, 0

    async def _admit(
        self,
        item: Any,
        offer: Offer,
        size: float,
        waiter: Waiter | None,
        seconds: float,
        always_wait: bool = False,
    ) -> None:
        core = self._core
        if self._state.terminating and current_job.owner() is None:
            await self._block_until_killed(item, waiter)
        if self._spooled and self._spool.allocator is None and self._state.phase is OPEN:
            self.refuse(item, NO_ROOM, INTERRUPTING)  # this very thread is opening `dir`
        if waiter is not None and (self.cannot_wait() or self._interrupts_a_wait(waiter)):
            waiter = None
        queues = waiter is not None and (always_wait or self._options.overflow != "reject")
        began = core.clock()
        try:
            decision = await self._keep_offering(offer, size, waiter, seconds if waiter else 0, queues)
        except BaseException:
            if waiter is not None:
                core.run_soon(self._admission.stop_waiting, waiter, core.clock() - began, False)
            raise
        finally:
            if (allocator := self._spool.allocator) is not None:
                allocator.leave_queue(waiter)
            self._after_offer()
        if decision in (NO_ROOM, KEY_IS_FULL) and queues:
            core.run(self._admission.count_timed_out)
            why = self._why(decision)
            raise PutTimeout(f"batcher {self._options.name!r} had no room for {seconds:g} s: {why}", item)
        if decision is CLOSED and self._state.terminating and current_job.owner() is None:
            await self._block_until_killed(item, waiter)
        if decision in (NO_ROOM, KEY_IS_FULL, CLOSED):
            self.refuse(item, decision, self._why(decision))

    async def _keep_offering(
        self, offer: Offer, size: float, waiter: Waiter | None, seconds: float, queues: bool
    ) -> Decision:
        """This is apart from its caller's `try`, since Python 3.14 leaves a loop's jumps outside one."""
        core, admission, allocator = self._core, self._admission, self._spool.allocator
        began, in_queue = core.clock(), waiter if queues and seconds else None

        def offer_or_join(now: float) -> Decision:
            decision = offer(now, in_queue)
            if in_queue is not None and decision is NO_ROOM:
                admission.start_waiting(in_queue, size)
            elif in_queue is not None and decision is KEY_IS_FULL:
                admission.wait_for_key(in_queue)
            elif in_queue is not None and decision not in (OFFER_AGAIN, NEEDS_SEGMENT):
                admission.stop_waiting(in_queue, now - began, served=True)
            return decision

        if allocator is not None and isinstance(waiter, TaskWaiter):
            await allocator.wait_behind_others(waiter, began + seconds)
        while True:
            decision = core.run_now(offer_or_join)
            if decision is OFFER_AGAIN or decision is NEEDS_SEGMENT:
                self._after_offer()
                if decision is NEEDS_SEGMENT and allocator is not None:
                    await allocator.allocate(waiter, seconds, began + seconds)
            elif decision not in (NO_ROOM, KEY_IS_FULL) or in_queue is None:
                return decision
            elif (left := began + seconds - core.clock()) > 0:
                if allocator is not None:
                    allocator.leave_queue(waiter)  # the queue for room now keeps this producer's place
                await in_queue.wait(
                    min(left, POLL) if admission.disk_error or decision is KEY_IS_FULL else left
                )
                if isinstance(in_queue, ThreadWaiter):
                    self._turns.note_wait()
            else:
                core.run(admission.stop_waiting, in_queue, core.clock() - began, False)
                return decision

    async def _block_until_killed(self, item: Any, waiter: Waiter | None) -> None:
        """After SIGTERM, keep the program from going on as though its item had been accepted."""
        on_loop = asyncio._get_running_loop() is not None
        if on_loop and self._state.phase is OPEN and not isinstance(waiter, TaskWaiter):
            return  # to block the loop, or to end it with an error, would stop the sinks that run on it
        if waiter is None and not on_loop:
            waiter = ThreadWaiter()
        until = self._core.clock() + DEADLINES.sigterm_total + 2
        while waiter is not None and (left := until - self._core.clock()) > 0:
            await waiter.wait(left)  # a wake-up may be left over from the producer's wait for room
        self.refuse(item, CLOSED, "")

    def _interrupts_a_wait(self, waiter: Waiter) -> bool:
        """A signal handler would queue behind the very put that it keeps from running."""
        waiting = self._state.producers.waiters
        if not waiting or not isinstance(waiter, ThreadWaiter):
            return False
        return waiter.owner in self._core.run(lambda: [other.owner for other in waiting])

    def _why(self, decision: Decision) -> str:
        if decision is KEY_IS_FULL:
            return KEY_FAILS
        full = self._admission.disk_error or f"it is full, with {self._state.pending} items pending"
        if (
            not self._admission.disk_error
            and self._estimated
            and self._state.pending < self._options.capacity
        ):
            full += f" in about {self._state.held_bytes / 2**20:.0f} MiB (to hold more, pass capacity=)"
        health = self._core.run_now(figures.health, self._core.scheduler)
        return full if health == "ok" else f"{full}, and its health is {health!r}"

    def _after_offer(self) -> None:
        """Do what admission left for outside the lock."""
        if self._spool.idle:
            self._spool.wake()
        while (batch := self._admission.take_dropped()) is not None:
            self._spool.settle_dropped(batch)
            tell_parcels([batch], self._log)
            self._log.dropped(self._state.counters.dropped)
