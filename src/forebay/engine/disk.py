"""Looks after a batcher's `dir`: opens the spool, adopts dead processes' items, and keeps the status file."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import replace

from forebay.engine.dispatch import Dispatch
from forebay.engine.failure import judge
from forebay.engine.graveyard import Graveyard
from forebay.engine.story import Story
from forebay.engine.syncing import Syncer
from forebay.errors import StorageError
from forebay.model.stats import Stats
from forebay.storage import status
from forebay.storage.spool import Spool
from forebay.waiting import SingleThread, ThreadWaiter

TICK = 1.0
RESTING_TICK = 5.0
"""Another process can come and die at any time, and nothing announces it."""


class Disk:
    def __init__(self, dispatch: Dispatch, graveyard: Graveyard, story: Story) -> None:
        self.state = state = dispatch.state
        options = state.options
        assert options.dir is not None
        self._dispatch = dispatch
        self._graveyard = graveyard
        self._story = story
        self._dir = options.dir
        self._spool = Spool(
            options.dir,
            name=options.name,
            stream=state.stream,
            max_disk=options.max_disk,
            fsync=options.fsync,
            lock=state.guard.lock,
            codec=options.codec,
        )
        self.syncer = Syncer(state, self._spool, story) if options.fsync else None
        self.resting = False
        """Nothing has changed lately, so the keeper needs a `poke` to show the next change promptly."""
        self._waiter = ThreadWaiter()
        self._keeper = SingleThread("forebay-keeper")
        self._closed = False
        try:
            state.spool = self._spool
            self._adopt()
        except BaseException:
            state.spool = None
            self._spool.close()
            raise

    def start(self) -> None:
        self._keeper.start(self._keep)
        if self.syncer is not None:
            self.syncer.start()

    def poke(self) -> None:
        self.resting = False
        self._waiter.wake()

    def clear_finished(self) -> None:
        """Remove the adopted parts that have been written."""
        self.state.run(self._pass_on, self._spool.finished())

    def close(self) -> list[str]:
        """Let go of the dir. Gives the streams of which nothing is left."""
        if self._closed:
            return []
        self._closed = True
        self.poke()
        if self.syncer is not None:
            self.syncer.close()
        self._keeper.join(TICK)
        status.remove(self._dir, self.state.stream)
        return self._spool.close()

    def _keep(self) -> None:
        state, shown = self.state, None
        while not self._closed and state.is_here():
            try:
                if state.phase == "open":
                    self._adopt()
                self.clear_finished()
                self._story.working("the spool")
            except (OSError, StorageError) as error:
                self._story.failing("the spool", replace(judge(error), kind="broken"), state.held)
            stats = state.run(self._look, shown)
            if stats != shown:
                with suppress(OSError):  # on a full disk the figures go stale, and nothing else does
                    status.write(self._dir, state.stream, state.options.name, stats)
                shown = stats
            self._waiter.block(RESTING_TICK if self.resting else TICK)

    def _look(self, shown: Stats | None) -> Stats:
        stats = self.state.stats()
        self.resting = stats == shown and not stats.pending and not self._spool.peers
        return stats

    def _pass_on(self, streams: list[str]) -> None:
        if streams:
            self._dispatch.obsolete += streams
            self.state.nudge()

    def _adopt(self) -> None:
        for stream, count in self._spool.adopt():
            try:
                store = self._graveyard.store
                pin, buried = store.pins().get(stream), store.numbers(stream)
            except (OSError, StorageError):
                pin, buried = 0, set()  # so the ledger keeps all that it knows of this stream
            self.state.run(self._shelve, stream, count, pin, buried)
            status.remove(self._dir, stream)
            if count:
                self._story.say(logging.INFO, "recovered %d unwritten items from %s", count, self._dir)

    def _shelve(self, stream: str, count: int, pin: int | None, buried: set[int]) -> None:
        state = self.state
        if pin is not None:
            self._dispatch.pins[stream] = pin
        if count and state.phase == "open":
            state.gather()  # or an open window would let new items past these
            state.backlog.adopt(stream, count, buried, state.clock())
            state.books.recovered += count
            state.nudge()
