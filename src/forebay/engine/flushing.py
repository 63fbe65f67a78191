"""Waiting until everything accepted before a given moment is settled."""

from __future__ import annotations

from collections.abc import Callable

from forebay.engine.dispatch import Dispatch
from forebay.engine.state import State
from forebay.waiting import Waiter


class Barrier:
    """Stands behind the items that are pending when it is made. Both methods need the lock."""

    def __init__(self, dispatch: Dispatch) -> None:
        self._dispatch = dispatch
        state = dispatch.state
        state.queue.ripen_all("flush")
        self._on_disk = [(shelf, shelf.stored) for shelf in state.backlog.shelves()]
        self._serial = state.queue.serial

    def passed(self) -> bool:
        state = self._dispatch.state
        if state.phase == "ended":
            return not (state.held or state.backlog.count)
        if self._on_disk:
            if any(shelf.loaded < stored for shelf, stored in self._on_disk):
                return False
            self._on_disk, self._serial = [], state.queue.serial
            state.queue.ripen_all("flush")
        return all(lot.serial > self._serial for lot in (*state.oldest_lots(), *self._dispatch.reporting))


async def watch(
    state: State, waiter: Waiter, done: Callable[[], bool], patience: Callable[[], float]
) -> bool:
    """Wait until `done`, or until `patience` gives no more seconds. Both are called under the lock."""

    def look() -> float | None:
        state.watchers[waiter] = None
        return None if done() else patience()

    def leave() -> None:
        state.watchers.pop(waiter, None)

    try:
        while (seconds := state.run(look)) is not None and seconds > 0:
            await waiter.wait(seconds)
    finally:
        state.run_soon(leave)
    return seconds is None
