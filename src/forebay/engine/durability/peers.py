"""For a sink that updates rows: how long to wait for an ended process's items that another has adopted.

About once a second the adopter shows that it is at work, by changing the part's `heartbeat` file. The other
processes wait for as long as that goes on, and give up after `PEER_WAIT` of silence.

An adopter falls silent if it is stopped, if one of its jobs hangs, or once it has settled no adopted item for
`LONG_WAIT`. A clear outage does not count towards that, however long it is. Nor does a wait for an earlier
part that another adopter holds, since that adopter's own heartbeat limits the wait.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

from forebay.engine.core import figures
from forebay.engine.core.sending.delivery import LONG_WAIT
from forebay.engine.locked_core import LockedCore
from forebay.engine.log import RateLimitedLog
from forebay.storage.spool.spool import Spool

PEER_WAIT = 30.0


@dataclass(slots=True)
class _Wait:
    began: float
    heartbeat: bytes
    heard_at: float
    logged: str = ""


class Peers:
    """Owns the record of whom this process waits for. Call it without the engine's lock."""

    def __init__(self, core: LockedCore, spool: Spool, log: RateLimitedLog) -> None:
        self._core = core
        self._spool = spool
        self._log = log
        self._waits: dict[str, _Wait] = {}
        self._first_awaited = math.inf
        self._floors: list[int] = []
        self._progress_at = -math.inf

    def first_awaited(self) -> float:
        """The lowest `order` of an ended process's part that is waited for, or infinity if there is none.

        Calls must not overlap.
        """
        now, known, orders = self._core.clock(), self._waits, []
        self._waits = {}
        for stream, order, heartbeat in self._spool.ended_elsewhere():
            wait = self._waits[stream] = known.get(stream) or _Wait(now, heartbeat, now)
            if heartbeat != wait.heartbeat:
                wait.heartbeat, wait.heard_at = heartbeat, now
            if is_awaited := now - wait.heard_at < PEER_WAIT:
                orders.append(order)
            if now - wait.began >= PEER_WAIT:
                self._explain(stream, wait, is_awaited)
        self._first_awaited = min(orders, default=math.inf)
        return self._first_awaited

    def beat(self) -> None:
        """Tell the processes that wait for this one's adopted items that it is at work, if it is."""
        core, streams = self._core, self._spool.unsettled_adopted()
        floors = [self._spool.floor(stream) for stream in streams]
        if floors != self._floors or (streams and self._is_excused(streams)):
            self._floors, self._progress_at = floors, core.clock()
        if streams and core.clock() - self._progress_at < LONG_WAIT:
            heartbeat = b"%.3f" % core.run_now(core.scheduler.last_active)
            for stream in streams:
                self._spool.write_heartbeat(stream, heartbeat)

    def _is_excused(self, streams: list[str]) -> bool:
        """Whether something other than the adopted items keeps them from being written."""
        core, waits_its_turn = self._core, self._first_awaited < min(map(self._spool.order, streams))
        return waits_its_turn or core.run(figures.is_clear_outage, core.scheduler)

    def _explain(self, stream: str, wait: _Wait, is_awaited: bool) -> None:
        if is_awaited:
            level = logging.WARNING
            message = (
                "writes have waited over %.0f s for another process to write the items of ended run %s, "
                "which must go first; that process is still at work, and its log says what delays it"
            )
        else:
            level = logging.ERROR
            message = (
                "after %.0f s with no sign of work on them, no longer waiting for the items of ended run %s; "
                "they may overwrite newer rows if they are written later"
            )
        if message != wait.logged:
            wait.logged = message
            self._log.write(level, message, PEER_WAIT, stream)
