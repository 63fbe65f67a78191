"""The core on its own: plain calls, with no thread, lock or clock."""

from random import Random

from forebay.engine.classify import classify
from forebay.engine.core import figures
from forebay.engine.core.scheduling.jobs import Send, StoreDeadLetters
from forebay.engine.core.sending.failure import Answer
from forebay.engine.locked_core import LockedCore
from forebay.engine.measure import measuring_slots
from forebay.model.options import Options
from forebay.model.traits import SinkTraits
from forebay.waiting import Waiter


class FakeWaiter(Waiter):
    def __init__(self):
        self.wakes = 0

    @property
    def owner(self):
        return id(self)

    def wake(self):
        self.wakes += 1
        return True


class Core:
    """The parts of the core. Each method is told the time."""

    def __init__(self, seed=0, drops_repeats=False, **options):
        sink = SinkTraits(print, drops_repeats=drops_repeats)
        parts = LockedCore(Options(**options), clock=None, random=Random(seed), sink=sink)
        self.options, self.state, self.admission = parts.options, parts.state, parts.admission
        self.scheduler, self.results, self.closing = parts.scheduler, parts.results, parts.closing
        self.admission.windows.use_measuring_slots(measuring_slots(self.options))
        self.worker = FakeWaiter()

    def offer(self, item, now=0, *, key=None, size=0, waiter=None):
        return self.admission.offer((item, key, size, None, None, 0), now, waiter)

    def offer_all(self, items, now=0):
        return {self.offer(item, now) for item in items}

    def next_job(self, now, worker=None):
        return self.scheduler.next_job(worker or self.worker, now)

    def send(self, now, worker=None):
        job = self.next_job(now, worker)
        assert isinstance(job, Send), job
        return job

    def succeed(self, job, now):
        self.results.sent(job.call, Answer(), now)

    def fail(self, job, error, now):
        self.results.sent(job.call, Answer(classify(error)), now)

    def store_dead_letters(self, now):
        job = self.next_job(now)
        assert isinstance(job, StoreDeadLetters), job
        letters = [letter for each in job.failed for letter in each.letters(now)]
        self.results.stored(len(letters), None, now)
        return [(letter.item, letter.cause) for letter in letters]

    def stats(self, now=0):
        self.state.gather()
        accepted = self.state.counters.accepted
        return figures.stats(self.scheduler, now, accepted=accepted, disk_bytes=0, worker_alive=True)
