"""Syncs the spool on a thread of its own, so that puts share syncs and no event loop waits for one."""

from __future__ import annotations

from dataclasses import replace

from forebay.engine.failure import judge
from forebay.engine.state import State
from forebay.engine.story import Story
from forebay.errors import StillPending
from forebay.storage.spool import Spool
from forebay.waiting import FOREVER, SingleThread, ThreadWaiter, Waiter, wake_all

LAST_SYNC_SECONDS = 1.0


class Syncer:
    """Syncs are numbered. A put is durable after the first one to begin once its record was appended."""

    def __init__(self, state: State, spool: Spool, story: Story) -> None:
        self._state = state
        self._spool = spool
        self._story = story
        self._begun = self._done = self._wanted = 0
        self._failures = 0
        self._waiters: dict[Waiter, int] = {}
        self._waiter = ThreadWaiter()
        self._thread = SingleThread("forebay-sync")
        self._threadless, self._closed = True, False

    def start(self) -> None:
        self._threadless = not self._thread.start(self._serve)

    def close(self) -> None:
        self._closed = True
        self._wanted = self._begun + 1  # for puts that have not asked yet
        self._waiter.wake()
        self._thread.join(LAST_SYNC_SECONDS)

    async def wait(self, waiter: Waiter | None, seconds: float) -> None:
        """Have all that was appended so far synced, and wait for that unless `waiter` is None."""
        state = self._state
        deadline = state.clock() + seconds
        try:
            turn = state.run(self._ask, waiter)
            if self._threadless:
                self._sync()
            while waiter is not None and self._done < turn:
                if (left := deadline - state.clock()) <= 0:
                    why = state.last_error if self._failures else "the disk is slow"
                    raise StillPending(f"the item was accepted, but is not yet safe from power loss: {why}")
                await waiter.wait(left)
        finally:
            if waiter in self._waiters:
                state.run(self._waiters.pop, waiter, None)

    def _ask(self, waiter: Waiter | None) -> int:
        # Nothing is appended after `close`, so its sync covers every put.
        turn = self._wanted = self._wanted if self._closed else self._begun + 1
        if waiter is not None:
            self._waiters[waiter] = turn
        if not self._failures:
            self._waiter.wake()
        return turn

    def _serve(self) -> None:
        while self._state.is_here():
            closed = self._closed
            if self._wanted > self._done:
                self._sync()
            if closed and (self._failures or self._wanted <= self._done):
                return
            if self._failures:
                self._waiter.block(min(self._state.experience.delay(self._failures), 1))
            elif self._wanted <= self._done and not self._closed:
                self._waiter.block(FOREVER)

    def _sync(self) -> None:
        state = self._state
        turn = state.run(self._begin)
        try:
            self._spool.sync()
        except Exception as error:
            failure = replace(judge(error), kind="broken")
            self._failures += 1
            state.run(self._trouble, f"the spool cannot be synced: {failure.text}")
            self._story.failing("syncing the spool", failure, state.held)
        else:
            self._failures = 0
            wake_all(state.run(self._end, turn))
            self._story.working("syncing the spool")

    def _begin(self) -> int:
        self._begun += 1
        return self._begun

    def _trouble(self, text: str) -> None:
        self._state.troubles["sync"], self._state.last_error = "broken", text

    def _end(self, turn: int) -> list[Waiter]:
        self._done = max(self._done, turn)
        self._state.troubles.pop("sync", None)
        served = [waiter for waiter, wanted in self._waiters.items() if wanted <= turn]
        for waiter in served:
            del self._waiters[waiter]
        return served
