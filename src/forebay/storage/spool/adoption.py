"""Taking over the parts of processes that have ended. A part that can be locked has no live holder."""

from __future__ import annotations

from forebay.errors import StorageError
from forebay.storage.layout import PartName, log
from forebay.storage.spool.part import Part
from forebay.storage.spool.part_locks import PartLocks
from forebay.storage.spool.writer import PartWriter
from forebay.waiting import InterruptSafeLock


class AdoptedParts:
    """Owns the parts that a spool has adopted, and their locks. Its methods do I/O, one at a time.

    Attributes:
        parts: By stream, in the order adopted. The engine's lock guards changes to it.
        peers: How many parts the last `adopt` left because they were in use.
        stopped_early: The last `adopt` left parts because of its `max_bytes`.
        cancelled: Set it to end an `adopt` that is under way.
    """

    def __init__(self, own: PartWriter) -> None:
        self.parts: dict[str, Part] = {}
        self.peers = 0
        self.stopped_early = self.cancelled = False
        self._own = own
        self._layout = own.layout
        self._locks = PartLocks(own.disk)
        self._one_at_a_time = InterruptSafeLock()
        self._logged: set[str] = set()
        self._finished: set[str] = set()  # A stray file can keep such a part's folder there.

    def adopt(self, max_bytes: float) -> list[tuple[str, int]]:
        return [] if self._own.closed else self._one_at_a_time.run(self._adopt, max_bytes)

    def remove_finished(self) -> list[str]:
        return [] if self._own.closed else self._one_at_a_time.run(self._remove_finished)

    def close(self) -> list[str]:
        """Let go of every part, and give the streams of those that were empty."""
        return self._close() if self._one_at_a_time.held_here() else self._one_at_a_time.run(self._close)

    def abandon(self) -> None:
        self._locks.abandon()
        self.parts.clear()

    def _adopt(self, max_bytes: float) -> list[tuple[str, int]]:
        own, adopted, peers, stopped_early = self._own, [], 0, False
        for name in self._candidates():
            part = Part(self._layout, name, own.lock, own.fsync, own.codec)
            try:
                if not self._locks.acquire(part.lock_path):
                    peers += 1
                    continue
                max_bytes -= sum(shape.size for shape in self._layout.shapes(name))
                stopped_early = max_bytes < 0
                if stopped_early or (count := part.recover(lambda: self.cancelled)) is None:
                    break
                with own.lock:
                    self.parts[name.stream] = part
                    adopted.append((name.stream, count))
            except FileNotFoundError:
                pass  # The part's holder has just finished it.
            except (OSError, StorageError) as error:
                self._log_once(part.path, error)
                peers += 1  # A part that counts as in use keeps the poll frequent, and is soon tried again.
            finally:
                if name.stream not in self.parts:
                    self._locks.release(part.lock_path)
        self.peers, self.stopped_early = peers, stopped_early
        return adopted

    def _remove_finished(self) -> list[str]:
        gone = []
        for stream, part in list(self.parts.items()):
            if all(segment.settled for segment in part.segments[:]) and part.remove_if_empty():
                with part.lock:
                    del self.parts[stream]
                self._finished.add(stream)
                self._locks.release(part.lock_path)
                gone.append(stream)
        return gone

    def _close(self) -> list[str]:
        try:
            return self._remove_finished()
        finally:
            for part in self.parts.values():
                self._locks.release(part.lock_path)
            with self._own.lock:
                self.parts.clear()

    def _candidates(self) -> list[PartName]:
        own = self._own
        try:
            found = [] if self.cancelled else self._layout.parts()
        except OSError as error:
            self._log_once(self._layout.spool, error)
            return []
        self._finished &= {name.stream for name in found}
        known, checks = {own.name.stream, *self.parts, *self._finished}, own.owner.checks
        others = (name for name in found if name.check in checks and name.stream not in known)
        return sorted(others, key=self._layout.order)

    def _log_once(self, path: str, error: Exception) -> None:
        if path not in self._logged:
            self._logged.add(path)
            log.error("cannot replay %s for now, and its items stay there: %s", path, error)
