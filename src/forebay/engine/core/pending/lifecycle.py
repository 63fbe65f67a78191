"""The phases of a batcher's life, and the events that lead from one to the next."""

from __future__ import annotations

from enum import Enum


class Phase(Enum):
    OPEN = "accepts and writes items"
    INTAKE_STOPPED = "refuses new items, and writes those it has"
    DRAINING = "writes what it has without waiting for max_wait, then closes the sink"
    CLOSED = "has settled every item, and closed the sink"
    SAVING = "has given up writing, and is saving what is left"
    GAVE_UP = "has saved all that it could"


class Event(Enum):
    STOP_INTAKE = "stop_accepting() was called"
    CLOSE = "close() was called, or the process is ending"
    DRAINED = "the last worker has closed the sink"
    GIVE_UP = "the time for draining has run out"
    SAVED = "saving has ended"


OPEN, INTAKE_STOPPED, DRAINING, CLOSED, SAVING, GAVE_UP = Phase

TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    OPEN: {Event.STOP_INTAKE: INTAKE_STOPPED, Event.CLOSE: DRAINING, Event.GIVE_UP: SAVING},
    INTAKE_STOPPED: {Event.CLOSE: DRAINING, Event.GIVE_UP: SAVING},
    DRAINING: {Event.DRAINED: CLOSED, Event.GIVE_UP: SAVING},
    SAVING: {Event.SAVED: GAVE_UP},
    CLOSED: {},
    GAVE_UP: {},
}
"""An event that is not listed changes nothing, so `close()` can be repeated."""

RUNNING = (OPEN, INTAKE_STOPPED)
"""Closing has not begun."""
STOPPED = (CLOSED, SAVING, GAVE_UP)
"""No sink call begins, and the result of one that was abandoned is ignored."""
FINISHED = (CLOSED, GAVE_UP)
"""No counter changes any more."""


class SinkState(Enum):
    UNOPENED = "its open() has not been called"
    OPENING = "a worker is in its open()"
    OPEN_FAILED = "its open() raised, and is called again before the next batch"
    OPEN = "it can be called"
    CLOSED = "its close() has returned"
