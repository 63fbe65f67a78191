"""The real core, driven by simulated producers, workers and a faulty sink, on a simulated clock."""

import heapq
import math
from collections import deque
from functools import lru_cache
from itertools import count

from forebay import Retry
from forebay.engine.classify import classify, read_return_value
from forebay.engine.core import figures
from forebay.engine.core.intake.admission import KEY_IS_FULL, NO_ROOM
from forebay.engine.core.scheduling.jobs import Send
from forebay.engine.core.sending.failure import Answer
from forebay.engine.measure import measure
from forebay.engine.worker import with_partition_values
from tests.engine.support import Core, FakeWaiter


class Mystery(Exception):
    """An error that nothing recognises."""


def bad(items, error=Mystery):
    """A fault that fails every call with one of `items`."""
    items = set(items)
    return lambda batch, now: None if items.isdisjoint(batch) else error


@lru_cache
def failure_of(error):
    return classify(error() if isinstance(error, type) else error)


class Simulation:
    """Items are numbers from 0. `fault(items, now)` gives the error of a call that begins then, or None.

    It may also give a list with an error or None for each item. `seconds` is how long a call takes, or a
    function of its error that says so.
    """

    def __init__(self, fault, *, seconds=0.005, seed=0, stored=False, **options):
        if stored:  # to the core, `dir` means that it must not give items up
            options |= {"dir": "unused", "retry": options.get("retry", Retry()).for_stored_items()}
        self.core = Core(seed=seed, **options)
        self.fault, self.seconds = fault, seconds
        self.now, self.offered = 0.0, 0
        self.written, self.letters, self.calls = [], [], []
        self.written_at, self.dead_at = {}, {}
        self.batch = None
        """That of the call for which `fault` is being asked."""
        self._events, self._order = [], count()
        self._idle = [FakeWaiter() for _ in range(self.core.options.concurrency)]
        self._wake_at = 0.0
        self._arrivals = deque()

    @property
    def dead(self):
        return [letter.item for letter in self.letters]

    @property
    def stats(self):
        return self.core.stats(self.now)

    def put(self, items, per_second=math.inf):
        """A producer offers this many items from now on, and waits whenever there is no room."""
        self._arrivals += (self.now + number / per_second for number in range(items))

    def flush(self):
        """A caller waits from now on."""
        self.core.state.add_watcher(FakeWaiter())

    def run(self, seconds=10**7, until=lambda: False):
        """Stop when everything is settled, or `until` holds, or after `seconds`."""
        state, end, spins = self.core.state, self.now + seconds, 0
        while (self._arrivals or state.pending) and not until():
            self._step()
            moments = [end, self._wake_at, *(moment for moment, *_ in self._events[:1])]
            if self._arrivals and self._arrivals[0] > self.now:
                moments.append(self._arrivals[0])
            if self.now >= end or not (self._arrivals or state.pending):
                break
            spins = 0 if min(moments) > self.now else spins + 1
            assert spins < 100_000, "a worker spins"
            self.now = max(self.now, min(moments))
        return self

    def oversleeps(self):
        """Whether a worker that is asleep, and has not been woken, would find a job."""
        if not self._idle or self._wake_at <= self.now + 1e-9 or any(each.wakes for each in self._idle):
            return False
        return not isinstance(self.core.next_job(self.now, self._idle[-1]), float | int)

    def is_in_order(self, key=lambda item: 0):
        return sorted(self.written, key=key) == sorted(self.written, key=lambda item: (key(item), item))

    def _step(self):
        core = self.core
        while self._events and self._events[0][0] <= self.now:
            _, _, worker, call, answer = heapq.heappop(self._events)
            core.results.sent(call, answer, self.now)
            core.scheduler.forget_worker(worker)
            self._idle.append(worker)
            self._wake_at = self.now
        while self._arrivals and self._arrivals[0] <= self.now:
            key, size = measure(core.options, self.offered)
            if core.offer(self.offered, self.now, key=key, size=size) in (NO_ROOM, KEY_IS_FULL):
                break
            self._arrivals.popleft()
            self.offered += 1
        while self._idle and (self._wake_at <= self.now or any(worker.wakes for worker in self._idle)):
            for worker in self._idle:
                worker.wakes = 0
            job = core.next_job(self.now, self._idle[-1])
            if isinstance(job, float | int):
                self._wake_at = self.now + max(job, 0) + 1e-9
                return
            self._wake_at = self.now
            if isinstance(job, Send):
                self._call(job.call, self._idle.pop())
            else:
                letters = [letter for each in job.failed for letter in each.letters(self.now)]
                self.letters += letters
                self.dead_at |= {letter.item: self.now for letter in letters}
                core.results.stored(len(letters), None, self.now)
                return  # so that a blocked producer takes the room
        self._wake_at = self._wake_at if self._idle else math.inf

    def _call(self, call, worker):
        items, options = call.batch.items, self.core.options
        self.calls.append((self.now, len(items)))
        self.batch = call.batch
        error = self.fault(items, self.now)
        if error is None:
            self.written += items
            self.written_at |= dict.fromkeys(items, self.now)
            answer = Answer()
        elif type(error) is list:
            self.written += [item for item, each in zip(items, error, strict=True) if each is None]
            answer = read_return_value(error, len(items), ())
        else:
            answer = Answer(failure_of(error))
        answer = with_partition_values(answer, options, call)
        ends = self.now + (self.seconds(error) if callable(self.seconds) else self.seconds)
        heapq.heappush(self._events, (ends, next(self._order), worker, call, answer))

    def health(self):
        return figures.health(self.core.scheduler, self.now)
