"""The loop that takes jobs and does them. The same code runs on a thread and as a task."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from forebay.engine.calling import Caller, working_for
from forebay.engine.dispatch import Bury, Dispatch, Forget, Open, Send
from forebay.engine.failure import Failure, describe, judge
from forebay.engine.flight import Flight, Outcome
from forebay.engine.graveyard import Graveyard
from forebay.engine.loading import Load
from forebay.engine.lot import Lot
from forebay.engine.story import Story
from forebay.errors import BadItem, Unavailable
from forebay.model.batch import Results, Sink

SINK = "the sink"
CHORE_PAUSE = 1.0

_STOPPED = Unavailable("the worker was stopped during the call", maybe_written=True)
STOPPED = judge(_STOPPED)


def tell_parcels(lots: Iterable[Lot], story: Story) -> None:
    for lot in lots:
        for parcel, positions in lot.parcels():
            try:
                if parcel.on_settled is not None:
                    parcel.on_settled(positions)
            except Exception as error:
                story.say(logging.ERROR, "a parcel's on_settled raised %s", describe(error))


class Work:
    """What workers do. Each passes its own `Caller`."""

    def __init__(self, sink: Sink[Any], dispatch: Dispatch, graveyard: Graveyard, story: Story) -> None:
        self.sink = sink
        self.state = dispatch.state
        self.dispatch = dispatch
        self.graveyard = graveyard
        self.story = story
        self._classifiers = (self.state.options.classify, getattr(sink, "classify", None))

    async def turn(self, caller: Caller) -> float | None:
        """Do one job and give 0, or give the seconds to sleep, or None when there is no more to do."""
        state = self.state
        job = state.run(self.dispatch.next_job, caller.waiter)
        if job is None or isinstance(job, int | float):
            return job if job is None else max(job, 0)
        shift = working_for.begin(state)
        try:
            match job:
                case Send():
                    await self._send(job, caller)
                case Open():
                    await self._open(job, caller)
                case Bury():
                    await self._bury(job, caller)
                case Load():
                    await self._load(job, caller)
                case Forget():
                    await self.forget(job.streams, caller)
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                raise  # its loop has closed, and this is the garbage collector
            state.run(self.dispatch.reclaim, caller.waiter, STOPPED)
            if caller.must_stop(error):
                raise
            state.last_error = describe(error)
            self.story.failing("the worker", replace(judge(error), kind="broken"), state.held)
            await caller.waiter.wait(CHORE_PAUSE)
        finally:
            shift.clear()
        return 0

    async def forget(self, streams: list[str], caller: Caller) -> None:
        if streams := [stream for stream in streams if stream not in self.dispatch.pins]:
            await self.call_hook("forget", caller, streams)

    async def call_hook(self, name: str, caller: Caller, *args: object) -> None:
        """Call a method that the sink may have. Its failure loses nothing, and is only logged."""
        try:
            if callable(hook := getattr(self.sink, name, None)):
                await caller.call(hook, *args)
        except BaseException as error:
            if caller.must_stop(error):
                raise
            self.state.last_error = describe(error)
            self.story.say(logging.ERROR, "the sink's %s() raised %s", name, describe(error))

    def report(self, lots: list[Lot]) -> None:
        if lots:
            try:
                tell_parcels(lots, self.story)
            finally:
                self.state.run(self.dispatch.reported, lots)

    async def _open(self, job: Open, caller: Caller) -> None:
        failure = None
        try:
            await caller.call(self.sink.open)  # type: ignore[attr-defined]
        except BaseException as error:
            if caller.must_stop(error):
                raise
            failure = judge(error, self._classifiers)
            if failure.kind != "unavailable":
                failure = replace(failure, kind="broken")  # no item has been sent, so none is at fault
            self.story.failing(SINK, failure, self.state.held)
        self.state.run(self.dispatch.opened, job, failure)

    async def _send(self, job: Send, caller: Caller) -> None:
        state, flight, lot = self.state, job.flight, job.lot
        floors = {lot.stream: job.floor}
        for parcel, _ in lot.parcels():
            if parcel.stream is not None and parcel.floor is not None:
                floors[parcel.stream] = parcel.floor
        batch = lot.batch(
            {each: min(floor, self.dispatch.pins.get(each, floor)) for each, floor in floors.items()}
        )
        setbacks = flight.setbacks
        conclude: Callable[[float], Outcome]
        try:
            answer = await caller.call(self.sink, batch)
        except BaseException as error:
            if caller.must_stop(error):
                raise
            failure: Failure | None = (thrown := judge(error, self._classifiers))
            conclude = partial(flight.failed, thrown)
        else:
            conclude, failure = _read_answer(flight, len(lot), answer)
        self.report(state.run(self.dispatch.sent, flight, conclude, failure))
        if flight.setbacks > setbacks and (setback := flight.failure) is not None:
            self.story.failing(SINK, setback, state.held + state.backlog.count)
        elif failure is None and not any(other.failure for other in state.flights[:]):
            self.story.working(SINK)

    async def _bury(self, job: Bury, caller: Caller) -> None:
        state = self.state
        count, failure = await self.graveyard.bury(job.dooms, caller)
        self.story.dead(state.books.dead + count, self.graveyard.where if count else "")
        self.report(state.run(self.dispatch.buried, job, count, failure))
        if failure is None:
            self.story.working("the dead-letter store")
        elif caller.must_stop(failure.error):
            raise failure.error
        else:
            self.story.failing("the dead-letter store", failure, state.held)

    async def _load(self, job: Load, caller: Caller) -> None:
        loader = self.dispatch.loader
        self.state.run(loader.admit, job, await caller.call_apart(loader.read, job))


def _read_answer(
    flight: Flight, count: int, answer: object
) -> tuple[Callable[[float], Outcome], Failure | None]:
    if not isinstance(answer, Results):
        return lambda now: flight.succeeded(), None
    results = list(answer)
    if len(results) != count:
        error = ValueError(f"the sink gave {len(results)} results for {count} items; it must give one each")
        garbled = Failure("bad_item", error, describe(error))
        return lambda now: flight.garbled(garbled), garbled
    failures = {
        index: judge(each, [_only_as_raised])
        for index, each in enumerate(results)
        if isinstance(each, BaseException)
    }
    if not failures:
        return lambda now: flight.succeeded(results), None
    return partial(flight.answered, results, failures), next(iter(failures.values()))


def _only_as_raised(error: BaseException) -> type[BadItem]:
    """Among results, any error but forebay's own `Unavailable` and `Broken` is the item's."""
    return BadItem
