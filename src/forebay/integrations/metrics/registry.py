"""The sources that one exporter follows in one process."""

from __future__ import annotations

import os
import threading
import weakref
from dataclasses import dataclass, field

from forebay.base_batcher import Face
from forebay.integrations.metrics.figures import Figures, Source, combine, lasting, read


@dataclass(slots=True, eq=False)
class _Followed:
    name: str
    source: weakref.ref[Source]
    last: Figures = field(default_factory=dict)


@dataclass(slots=True)
class _Process:
    lock: threading.RLock = field(default_factory=threading.RLock)
    gone: Figures = field(default_factory=dict)


class Census:
    """Holds sources weakly, since a channel stays open while a handle lives. Their counts outlast them."""

    def __init__(self) -> None:
        self._followed: list[_Followed] = []
        self._processes = {os.getpid(): _Process()}

    def add(self, source: Source, name: str | None) -> bool:
        """Follow `source`. False if it is followed already."""
        if not callable(getattr(source, "stats", None)):
            raise ValueError(
                f"a {type(source).__name__} has no stats(); give a batcher, a channel's handle or an executor"
            )
        if name is None and isinstance(source, Face):
            name = source.name
        if not isinstance(name, str) or not name:
            raise ValueError(f"a {type(source).__name__} needs a name; pass it by keyword, as in jobs=sender")
        with self._here().lock:
            if source in self.sources():
                return False
            spelt = name.encode(errors="backslashreplace").decode()  # a path in a name may not be UTF-8
            self._followed.append(_Followed(spelt, weakref.ref(source)))
            return True

    def sources(self) -> list[Source]:
        return [source for each in self._followed[:] if (source := each.source()) is not None]

    def take(self) -> Figures:
        """The figures now. Sources that share a name are added up."""
        process = self._here()
        with process.lock:
            for each in self._followed[:]:
                if (source := each.source()) is not None:
                    each.last = read(source, each.name)
                else:
                    process.gone = combine([process.gone, lasting(each.last)])
                    self._followed.remove(each)
            return combine([process.gone, *(each.last for each in self._followed)])

    def _here(self) -> _Process:
        if (process := self._processes.get(os.getpid())) is not None:
            return process
        fresh = _Process()
        with fresh.lock:
            if (process := self._processes.setdefault(os.getpid(), fresh)) is fresh:
                for each in self._followed:
                    each.last = {}  # the parent reports those, and a source starts from zero in a child
        return process
