"""Every time limit that applies while a batcher or its process shuts down."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class ShutdownDeadlines:
    """All are in seconds."""

    # Draining, in `close()` with no timeout and at exit.
    failing_sink: float = 5
    """How long a sink may keep failing."""
    one_call: float = 30
    """How long one sink call may run."""
    peer: float = 35
    """How long items may wait for another process to write an ended peer's. It outlasts a stuck adopter."""
    isolating: float = 30
    """How long a search for bad items may take before the sink counts as failing."""
    retry_after: float = 60
    """How long the sink's `Retry-After`, or the rate, may do the same."""
    longest_backoff: float = 0.5
    """The longest backoff meanwhile, unless the sink asked for more."""
    after_interrupt: float = 1
    """What is left of the wait at exit after Ctrl-C."""
    after_loop: float = 3
    """How long an async sink may keep its event loop from ending."""

    # Past the deadline of `close(timeout=)`.
    saving_to_store: float = 2
    saving_to_function: float = 0.5
    closing_sink: float = 0.2

    # SIGTERM and SIGHUP.
    sigterm_writing: float = 3
    """How long batchers may go on writing. The rest of the time is for saving what they still hold."""
    failing_with_many_items: float = 1
    """How long a sink may keep failing meanwhile, if saving its backlog will take seconds."""
    sigterm_total: float = 7.8
    """The process is dead by then, whatever hangs."""

    # Past the deadline for writing, when several batchers close together.
    handing_over: float = 0.3
    """For one batcher's `dead_letters` function to feed another, before that one stops."""
    last_write: float = 1
    """For that other batcher to write what it was fed."""
    saving: float = 4.6
    """For saving everything that is left."""

    def without_progress(self, *, failing: bool) -> float:
        """How long a drain that is watched from outside the engine may settle nothing."""
        return self.failing_sink if failing else self.one_call


DEADLINES = ShutdownDeadlines()
