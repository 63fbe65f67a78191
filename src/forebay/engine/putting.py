"""The producer's side: works out an item, offers it, and waits for room or for a sync if it must."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from forebay.engine.calling import working_for
from forebay.engine.disk import Disk
from forebay.engine.failure import describe
from forebay.engine.intake import ACCEPTED, CLOSED, DROPPED, NO_ROOM, Entry, Intake, Verdict
from forebay.engine.loading import measure
from forebay.engine.lot import Tag
from forebay.engine.story import Story
from forebay.engine.worker import tell_parcels
from forebay.errors import Closed, Full, PutTimeout
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.model.parcel import Parcel, Unreadable
from forebay.waiting import TaskWaiter, ThreadWaiter, Waiter

DISK_POLL = 0.25
"""Space can be freed by others, and nothing announces it."""
DYING_SECONDS = 10
INTERRUPTING = "a signal handler or destructor that interrupted it cannot wait"


class Putter:
    def __init__(self, intake: Intake, story: Story) -> None:
        self.intake = intake
        self.state = intake.state
        self.options = intake.options
        self.disk: Disk | None = None
        self.after_each: Callable[[], None] | None = None
        self._story = story
        self._measured = self.options.key is not None or self.options.size is not None
        self._spooled = self.options.dir is not None

    def prepare(self, item: Any, tag: Tag | None = None, *, kept: bool = False) -> Entry:
        options = self.options
        key, size = measure(options, item) if self._measured else (None, 0)
        if size and size > (options.capacity_bytes or size):
            raise ValueError(f"an item of {size} bytes can never fit capacity_bytes={options.capacity_bytes}")
        return item, key, size, self.intake.encode(item) if self._spooled and not kept else None, tag

    def try_put(self, entry: Entry, urgent: bool = False, then_sync: bool = True) -> bool:
        """Accept an item if that takes no waiting of any kind. Otherwise nothing is done: call `put`."""
        state = self.state
        if state.dying or self.after_each or (then_sync and self.options.fsync) or state.guard.held_here():
            return False
        if state.line.waiters and not state.line.served_caller_last():
            return False
        verdict = state.run(self.intake.offer, entry, None, urgent)
        if verdict is ACCEPTED and not self._spooled:
            return True
        self._tidy()
        return verdict is ACCEPTED or verdict is DROPPED

    async def put(
        self, item: Any, entry: Entry, waiter: Waiter | None, seconds: float, urgent: bool = False
    ) -> None:
        """Accept `entry`, the prepared form of `item`. With no `waiter`, never wait for room."""
        if self.state.guard.held_here():
            if (verdict := self.intake.offer_nested(entry)) is not ACCEPTED:
                self.refuse(item, verdict, INTERRUPTING)
            return
        await self._admit(item, partial(self.intake.offer, entry, urgent=urgent), entry[2], waiter, seconds)

    async def put_parcel(self, parcel: Parcel[Any], waiter: Waiter | None, seconds: float) -> None:
        if self.state.guard.held_here():
            self.refuse(parcel, NO_ROOM, INTERRUPTING)
        entries = None
        if self._measured or (self._spooled and not parcel.kept) or Unreadable in map(type, parcel.items):
            entries = [self._prepare_in(parcel, index) for index in range(parcel.accepted, len(parcel.items))]
            entries[:0] = entries[:1] * parcel.accepted  # only to keep the indexes
        offer = partial(self.intake.offer_parcel, parcel, entries)
        await self._admit(parcel, offer, 0, waiter, seconds, always_wait=parcel.kept)

    async def sync(self, waiter: Waiter | None, seconds: float) -> None:
        """Do what must be done between accepting an item and returning."""
        if self.disk is not None and self.disk.syncer is not None:
            await self.disk.syncer.wait(waiter, seconds or self.options.put_timeout or DEFAULT_TIMEOUT)
        self.see_out()

    def see_out(self) -> None:
        if (after_each := self.after_each) is not None and working_for.get() is None:
            after_each()

    def cannot_wait(self) -> bool:
        return self.state.guard.held_here() or working_for.get() is self.state

    def refuse(self, item: Any, verdict: Verdict, why: str) -> NoReturn:
        if verdict is CLOSED:
            raise Closed(f"batcher {self.options.name!r} no longer accepts items", item)
        self.state.run_soon(self._count_rejected)
        raise Full(f"batcher {self.options.name!r} cannot take the item now: {why}", item)

    def _prepare_in(self, parcel: Parcel[Any], index: int) -> Entry:
        item, tag = parcel.items[index], (parcel, parcel.positions[index])
        if type(item) is not Unreadable:
            try:
                return self.prepare(item, tag, kept=parcel.kept)
            except Exception as error:
                return item, None, 0, describe(error), tag
        return item, None, 0, item.error, tag

    async def _admit(
        self,
        item: Any,
        offer: Callable[[Waiter | None], Verdict],
        size: int,
        waiter: Waiter | None,
        seconds: float,
        always_wait: bool = False,
    ) -> None:
        if self.state.dying and working_for.get() is None:
            await self._await_death(item, waiter)
        if self.options.overflow == "reject" and not always_wait:
            waiter = None
        if waiter is not None and (working_for.get() is self.state or self._interrupts_a_wait(waiter)):
            waiter = None
        try:
            verdict = (
                self.state.run(offer, None)
                if waiter is None
                else await self._wait(offer, size, waiter, seconds)
            )
        finally:
            self._tidy()
        if verdict is NO_ROOM and waiter is not None:
            self.state.run(self._count_timed_out)
            raise PutTimeout(
                f"batcher {self.options.name!r} had no room for {seconds:g} s: {self._why()}", item
            )
        if verdict is CLOSED and self.state.dying and working_for.get() is None:
            await self._await_death(item, waiter)
        if verdict is NO_ROOM or verdict is CLOSED:
            self.refuse(item, verdict, self._why())

    async def _wait(
        self, offer: Callable[[Waiter | None], Verdict], size: int, waiter: Waiter, seconds: float
    ) -> Verdict:
        state = self.state
        if not seconds:
            return state.run(offer, None)
        began = state.clock()

        async def queue_up() -> Verdict:
            while (verdict := state.run(self._offer_or_join, offer, size, waiter, began)) is NO_ROOM:
                if (left := began + seconds - state.clock()) <= 0:
                    state.run(self._leave, waiter, began, False)
                    break
                await waiter.wait(min(left, DISK_POLL) if self.intake.disk_error else left)
            return verdict

        try:
            return await queue_up()  # apart, since Python 3.14 leaves a loop's jumps outside this `try`
        except BaseException:
            state.run_soon(partial(self._leave, waiter, began, False))
            raise

    async def _await_death(self, item: Any, waiter: Waiter | None) -> None:
        on_loop = asyncio._get_running_loop() is not None
        if on_loop and self.state.accepting and not isinstance(waiter, TaskWaiter):
            return  # to block the loop, or to end it with an error, would strand the sinks that run on it
        if waiter is None and not on_loop:
            waiter = ThreadWaiter()
        until = self.state.clock() + DYING_SECONDS
        while waiter is not None and (left := until - self.state.clock()) > 0:
            await waiter.wait(left)  # a wake-up may be left over from its wait for room
        self.refuse(item, CLOSED, "")

    def _interrupts_a_wait(self, waiter: Waiter) -> bool:
        """A signal handler would wait in line behind the very put that it keeps from running."""
        waiting = self.state.line.waiters
        if not waiting or not isinstance(waiter, ThreadWaiter):
            return False
        return waiter.owner in self.state.run(lambda: [other.owner for other in waiting])

    def _why(self) -> str:
        state = self.state
        full = self.intake.disk_error or f"it is full, with {state.held + state.backlog.count} items pending"
        health = state.run(state.health)
        return full if health == "ok" else f"{full}, and its health is {health!r}"

    def _tidy(self) -> None:
        if self.disk is not None and self.disk.resting:
            self.disk.poke()
        while self.intake.dropped:
            try:
                lot = self.intake.dropped.popleft()
            except IndexError:
                break  # another producer took it
            tell_parcels([lot], self._story)
            self._story.dropped(self.state.books.dropped)

    # Steps under the lock.

    def _offer_or_join(
        self, offer: Callable[[Waiter | None], Verdict], size: int, waiter: Waiter, began: float
    ) -> Verdict:
        state = self.state
        verdict = offer(waiter)
        if verdict is not NO_ROOM:
            self._leave(waiter, began, True)
            return verdict
        state.line.join(waiter, size)
        if not state.pressed and not state.line.ahead_of(waiter):
            state.pressed = True
            if not state.flights:
                state.nudge()
        return verdict

    def _leave(self, waiter: Waiter, began: float, served: bool) -> None:
        state = self.state
        if waiter in state.line.waiters:
            waited = state.clock() - began
            state.books.put_wait_max = max(state.books.put_wait_max, waited)
            state.books.histograms.put_wait_seconds.observe(waited)
            state.line.leave(waiter, served=served)
            state.pressed &= bool(state.line.waiters)
            state.line.wake_first()

    def _count_rejected(self) -> None:
        self.state.books.rejected += 1

    def _count_timed_out(self) -> None:
        self.state.books.timed_out += 1
