"""Random puts, faults, flushes, cancellations and closes on a fake clock, checked at every step."""

import asyncio
import logging

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from forebay import BadItem, Broken, Closed, Full, Rejected, Retry, StillPending, TooLarge, Unwritten
from tests.batcher.support import VirtualBatcher, VirtualLoop, assert_balanced


class Mystery(Exception):
    pass


def key_of(item):
    return item % 3


def size_of(item):
    return 1 + item % 7


class Batching(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 60),
        batch_size=st.integers(1, 40),
        concurrency=st.sampled_from([1, 1, 3]),
        max_wait=st.sampled_from([0, 0.1, 5]),
        overflow=st.sampled_from(["block", "block", "reject", "drop_newest", "drop_oldest"]),
        key=st.sampled_from([None, key_of]),
        by_bytes=st.sampled_from([{}, {}, {"size": size_of, "batch_bytes": 12, "capacity_bytes": 40}]),
        retry=st.sampled_from([Retry(), Retry(give_up_after=3), Retry(attempts=4)]),
    )
    def start(self, by_bytes, **options):
        logging.disable()
        self.loop = VirtualLoop()
        self.options = options | by_bytes | {"batch_size": min(options["batch_size"], options["capacity"])}
        self.offered, self.accepted, self.written, self.dead = 0, [], [], []
        self.receipts, self.tasks, self.calls = {}, [], []
        self.outage, self.delay, self.largest, self.bad = None, 0, 1000, {}
        self.closing = False

        async def bury(letter):
            self.dead.append(letter)

        async def build():
            return VirtualBatcher(self.sink, dead_letters=bury, handle_sigterm=False, **self.options)

        self.batcher = self.loop.run_until_complete(build())

    async def sink(self, batch):
        options = self.options
        assert_in_sink = [
            0 < len(batch) <= options["batch_size"],
            "size" not in options or len(batch) == 1 or sum(map(size_of, batch)) <= options["batch_bytes"],
            len(self.calls) < options["concurrency"],
            not options["key"] or all(key_of(item) == batch.key for item in batch),
            not options["key"] or all(other.key != batch.key for other in self.calls),
        ]
        self.sink_is_content = self.sink_is_content and all(assert_in_sink)
        self.calls.append(batch)
        try:
            await asyncio.sleep(self.delay)
        finally:
            self.calls.remove(batch)
        if self.outage:
            raise self.outage
        if len(batch) > self.largest:
            raise TooLarge
        for item in batch:
            if item in self.bad:
                raise self.bad[item]
        self.written += batch

    sink_is_content = True

    def run(self, seconds=0):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def spawn(self, work):
        self.tasks.append(self.loop.create_task(work))
        self.run()

    @rule(
        count=st.integers(1, 50),
        submit=st.booleans(),
        timeout=st.sampled_from([0, 0.3, 30]),
        bad=st.sampled_from([None, None, BadItem, ValueError, Mystery]),
    )
    def put(self, count, submit, timeout, bad):
        items = range(self.offered, self.offered + count)
        self.offered += count
        if bad:
            self.bad[items[count // 2]] = bad

        async def produce():
            for item in items:
                try:
                    if submit:
                        self.receipts[item] = await self.batcher.submit(item, timeout=timeout)
                    else:
                        await self.batcher.put(item, timeout=timeout)
                    self.accepted.append(item)
                except (Full, Closed) as refusal:
                    assert refusal.item == item

        self.spawn(produce())

    @rule(seconds=st.sampled_from([0, 0.01, 0.1, 1, 10]))
    def wait(self, seconds):
        self.run(seconds)

    @rule(
        outage=st.sampled_from([None, None, ConnectionError, TimeoutError, Broken, Mystery, KeyError]),
        delay=st.sampled_from([0, 0, 0.05, 2]),
        largest=st.sampled_from([1000, 1000, 3]),
    )
    def change_the_weather(self, outage, delay, largest):
        self.outage, self.delay, self.largest = outage, delay, largest

    @rule(timeout=st.sampled_from([0, 1, 100]))
    def flush(self, timeout):
        async def flush():
            before, began = set(self.accepted), self.loop.time()
            try:
                await self.batcher.flush(timeout)
            except StillPending:
                assert self.closing or abs(self.loop.time() - began - timeout) < 1e-3
            else:
                unsettled = before - set(self.written) - {letter.item for letter in self.dead}
                assert len(unsettled) <= self.batcher.stats().dropped

        self.spawn(flush())

    @rule(which=st.integers(0, 20))
    def cancel(self, which):
        if self.tasks:
            self.tasks[which % len(self.tasks)].cancel()
            self.run()

    @precondition(lambda self: self.offered > 60)
    @rule()
    def close(self):
        async def close():
            self.closing = True
            try:
                await self.batcher.close()
            except Unwritten as error:
                assert not set(error.items) - {letter.item for letter in self.dead}

        self.spawn(close())

    @invariant()
    def the_books_match_what_happened(self):
        stats = self.batcher.stats()
        assert_balanced(stats, self.options["capacity"])
        assert self.sink_is_content
        assert stats.accepted == len(self.accepted)
        maybe = {letter.item for letter in self.dead if letter.maybe_written}
        settled = [item for item in self.written if item not in maybe] + [letter.item for letter in self.dead]
        assert len(set(settled)) == len(settled) and set(settled) <= set(self.accepted)
        if stats.health != "closed":
            assert (stats.written, stats.dead) == (len(self.written), len(self.dead))
        # Without a key, a probe may land ahead of a suspect. The figures then say so.
        in_order = self.options["concurrency"] == 1 and not stats.out_of_order and not stats.suspects
        if self.options["key"] or in_order:
            key, place = (
                self.options["key"] or (lambda item: 0),
                {item: n for n, item in enumerate(self.accepted)},
            )
            assert sorted(self.written, key=key) == sorted(
                self.written, key=lambda item: (key(item), place[item])
            )
        for task in [task for task in self.tasks if task.done()]:
            self.tasks.remove(task)
            assert task.cancelled() or task.exception() is None

    def teardown(self):
        if not hasattr(self, "batcher"):
            return
        self.outage, self.delay, self.bad = None, 0, {}

        async def drain():
            await asyncio.sleep(300)
            assert self.batcher.stats().pending == 0
            assert all(task.done() for task in self.tasks)
            await self.batcher.close()

        try:
            self.loop.run_until_complete(drain())
            self.the_books_match_what_happened()
            for item, receipt in self.receipts.items():
                try:
                    receipt.result(timeout=0)
                    assert item in self.written
                except Rejected:
                    assert item not in self.written or item in {letter.item for letter in self.dead}
        finally:
            logging.disable(logging.NOTSET)
            self.loop.close()


TestBatching = Batching.TestCase
TestBatching.settings = settings(max_examples=250, stateful_step_count=30)
