"""The sources that one exporter reports in one process."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field

from forebay.base_batcher import BaseBatcher
from forebay.integrations.metrics.figures import Figures, Measured, combine, read, without_gauges
from forebay.model.per_process import PerProcess


@dataclass(slots=True, eq=False)
class _Entry:
    name: str
    source: weakref.ref[Measured]
    last: Figures = field(default_factory=dict)


@dataclass(slots=True)
class _ProcessState:
    lock: threading.RLock = field(default_factory=threading.RLock)
    collected_counts: Figures = field(default_factory=dict)


class SourceRegistry:
    """Owns an exporter's sources, and the last counts of those that have been garbage collected.

    It holds sources weakly, since a channel stays open while a handle lives. It has a lock for each process.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._processes = PerProcess[_ProcessState]()

    def add(self, source: Measured, name: str | None) -> bool:
        """Register `source`. False if it is already registered."""
        if not callable(getattr(source, "stats", None)):
            raise ValueError(
                f"a {type(source).__name__} has no stats(); give a batcher, a channel's handle or an executor"
            )
        if name is None and isinstance(source, BaseBatcher):
            name = source.name
        if not isinstance(name, str) or not name:
            raise ValueError(f"a {type(source).__name__} needs a name; pass it by keyword, as in jobs=sender")
        with self._state_for_pid().lock:
            if source in self.sources():
                return False
            encodable = name.encode(errors="backslashreplace").decode()  # a path in a name may not be UTF-8
            self._entries.append(_Entry(encodable, weakref.ref(source)))
            return True

    def sources(self) -> list[Measured]:
        return [source for each in self._entries[:] if (source := each.source()) is not None]

    def read(self) -> Figures:
        """The figures now. Sources that share a name are added up."""
        process = self._state_for_pid()
        with process.lock:
            for each in self._entries[:]:
                if (source := each.source()) is not None:
                    each.last = read(source, each.name)
                else:
                    process.collected_counts = combine([process.collected_counts, without_gauges(each.last)])
                    self._entries.remove(each)
            return combine([process.collected_counts, *(each.last for each in self._entries)])

    def _state_for_pid(self) -> _ProcessState:
        if (process := self._processes.peek()) is not None:
            return process
        fresh = _ProcessState()
        with fresh.lock:
            if (process := self._processes.get(lambda: fresh)) is fresh:
                for each in self._entries:
                    # The parent reports the counts so far, and a source starts from zero in a child.
                    each.last = {}
        return process
