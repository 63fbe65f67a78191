"""`batched`: each caller gives one input and waits for its result, and the function is called with batches.

Each decorated function, and each instance with a decorated method, has an ordinary batcher. Its sink is an
`AnsweringSink`, for which the engine holds no suspects, stores no dead letters and drops the inputs of
callers who have left (`engine/core/scheduling/waiting_callers`).
"""

from __future__ import annotations

import inspect
import math
import weakref
from collections.abc import Callable, Coroutine, Hashable, Iterator
from functools import partial, update_wrapper
from typing import Any, Generic, Literal, Protocol, Self, TypeAlias, TypedDict, TypeVar, Unpack, overload

from forebay.async_batcher import AsyncBatcher
from forebay.base_batcher import BaseBatcher
from forebay.batcher import Batcher
from forebay.engine.callers import current_job
from forebay.engine.core import figures
from forebay.engine.engine import Engine
from forebay.errors import Closed, NoRoomInTime, PutTimeout
from forebay.model.batch import Batch
from forebay.model.callables import is_async, takes_one_argument
from forebay.model.checks import check_choice
from forebay.model.limits import Rate, Retry
from forebay.model.options import DEFAULT_CAPACITY, DEFAULT_TIMEOUT, Classifier
from forebay.model.stats import Stats
from forebay.model.traits import AnsweringSink
from forebay.waiting import TaskWaiter, Waiter, run_blocking, seconds_allowed
from forebay.waiting.receipt import Receipt

T = TypeVar("T")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

LONGEST_BACKOFF = 2.0
TRIES_WITHIN_TIMEOUT = 8
SECONDS_BETWEEN_CHECKS, MOST_CHECKS_PER_SECOND = 0.05, 5000
"""Nothing announces that an event loop has stopped, so callers on other loops must check."""


class BatchedOptions(TypedDict, total=False):
    """The options of `batched`. All but `timeout` are a batcher's."""

    timeout: float | None
    batch_size: int
    max_wait: float
    batch_bytes: int | None
    size: Callable[[Any], int] | None
    capacity: int
    concurrency: int
    key: Callable[[Any], Hashable] | None
    rate: Rate | None
    classify: Classifier | None
    name: str | None
    overflow: Literal["block", "reject"]


class BaseBatched(Generic[T, R]):
    """What `batched` gives, whether the function is plain or async. On a class, it binds as a method does."""

    _batcher_class: type[Batcher[Any] | AsyncBatcher[Any]]
    _batcher: Any
    _instance: object = None
    """Keeps a bound method's instance alive. Its batcher refers to the instance only weakly."""

    def __init__(self, function: Callable[..., Any], options: BatchedOptions) -> None:
        update_wrapper(self, function, updated=())
        self._function = function
        self._seconds = seconds_allowed(options.get("timeout", DEFAULT_TIMEOUT))
        self._options = _batcher_options(function, options, self._seconds)
        self._by_instance: dict[int, BaseBatcher[T]] = {}
        self._batcher = self._new_batcher(function if takes_one_argument(function) else self._refuse_unbound)

    def __call__(self, item: T, /) -> object:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<batched {self.name!r}>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or self._instance is not None or not _binds(self._function):
            return self
        bound = object.__new__(type(self))
        bound.__dict__.update(self.__dict__, _instance=instance, _batcher=self._batcher_of(instance))
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """It is pickled by name, as a function or a method is."""
        if self._instance is None:
            return self._function.__qualname__
        return getattr, (self._instance, self._function.__name__)

    @property
    def name(self) -> str:
        """Its name in logs and metrics."""
        return str(self._options["name"])

    def stats(self) -> Stats:
        """As `Batcher.stats`. An input is `written` once it has a result, and `dead` once it has an error."""
        stats: Stats = self._batcher.stats()
        return stats

    def _new_batcher(self, function: Callable[..., Any], *first: object) -> BaseBatcher[T]:
        return self._batcher_class(AnsweringSink(function, *first), **self._options)

    def _refuse_unbound(self, inputs: list[T]) -> list[TypeError]:
        message = f"{self.name} needs more than a list of inputs; if it is a method, call it on an instance"
        return [TypeError(message)] * len(inputs)

    def _batcher_of(self, instance: object) -> BaseBatcher[T]:
        """It is kept outside the instance, so that a copy or a pickle of the instance does not share it."""
        if (batcher := self._by_instance.get(id(instance))) is not None:
            return batcher
        try:
            reference = weakref.ref(instance)
        except TypeError:
            raise TypeError(
                f"a batched method needs a weak reference to its {type(instance).__name__}; add "
                '"__weakref__" to its __slots__, or pass weakref_slot=True to its dataclass'
            ) from None
        call = _call_async_method if is_async(self._function) else _call_method
        batcher = self._new_batcher(call, self._function, reference)
        weakref.finalize(instance, self._by_instance.pop, id(instance), None).atexit = False
        return self._by_instance.setdefault(id(instance), batcher)

    async def _call(self, engine: Engine, item: T, waiter: Waiter) -> R:
        if engine.producer.cannot_wait():
            raise RuntimeError(f"{self.name} would wait for itself; do not call it from inside its function")
        receipt = Receipt(item, engine.core.clock)
        receipt._deadline = engine.core.clock() + self._seconds
        if entry := self._batcher._try_submit(engine, receipt, urgent=False):
            try:
                await engine.producer.put(item, entry, waiter, self._seconds_for_room(engine))
            except BaseException as error:
                receipt._deadline = -math.inf
                if isinstance(error, PutTimeout):
                    raise NoRoomInTime(str(error), item=item) from None
                raise
        return await self._result(engine, receipt, waiter)

    def _seconds_for_room(self, engine: Engine) -> float:
        """If callers waited for room to the last moment, every input that got in would be late."""
        callers = engine.core.scheduler.callers
        if callers is None or self._seconds == math.inf:
            return self._seconds
        return self._seconds - min(engine.core.run(callers.usual_wait_when_full), self._seconds / 2)

    async def _result(self, engine: Engine, receipt: Receipt[T], waiter: Waiter) -> R:
        """An input that was dropped as late still waits out its timeout, so a retry loop cannot spin."""
        receipt._waiters.append(waiter)
        try:
            while (outcome := receipt._outcome) is None or outcome[0] == "late":
                if (left := receipt._deadline - engine.core.clock()) <= 0:
                    outage = outcome[1] if outcome else None
                    raise TimeoutError(f"{self.name} gave no result within {self._seconds:g} s") from (
                        outage or engine.core.run(figures.outage, engine.core.scheduler)
                    )
                await waiter.wait(self._seconds_to_sleep(engine, left))
        finally:
            receipt._deadline = -math.inf
        if outcome[0] == "written":
            result: R = outcome[1]
            return result
        if outcome[0] == "raised":
            error, traceback = outcome[1]
            raise error.with_traceback(traceback)
        raise Closed(f"{self.name} was closed before it gave a result", receipt.item) from outcome[1]

    def _seconds_to_sleep(self, engine: Engine, left: float) -> float:
        return left


class Batched(BaseBatched[T, R]):
    """A batched plain function. It runs on threads of its own."""

    _batcher_class = Batcher
    _batcher: Batcher[T]

    def __call__(self, item: T, /) -> R:
        """Block until `item` has its result.

        Raises:
            Exception: What the function raised for this input alone, or returned as its entry.
            TimeoutError: No result came within `timeout`.
            Full: There is no room, and `overflow` is "reject".
            Closed: `close` was called.
        """
        engine = self._batcher._started_engine()
        return run_blocking(self._call(engine, item, engine.new_waiter()))

    async def aio(self, item: T, /) -> R:
        """As a call, for asyncio. Its inputs share batches with those of threads."""
        return await self._call(self._batcher._started_engine(), item, TaskWaiter())

    def close(self, timeout: float | None = None) -> Stats:
        """Refuse new calls and finish those that wait, with the time limits of `Batcher.close`."""
        return self._batcher.close(timeout)


class AsyncBatched(BaseBatched[T, R]):
    """A batched async function. It runs on the event loop of its callers."""

    _batcher_class = AsyncBatcher
    _batcher: AsyncBatcher[T]

    async def __call__(self, item: T, /) -> R:
        """Wait for the result of `item`. It raises as `Batched.__call__` does."""
        waiter, engine = TaskWaiter(), self._batcher._engine
        core = engine.core
        window = core.state.window
        if window is not None and waiter.loop is engine.pool.loop and not current_job.marker():
            # What follows is `_call` and `_result`, spelt out for an input that joins an open batch.
            seconds, receipt = self._seconds, object.__new__(Receipt)  # only these fields are read
            receipt.item, receipt._outcome, receipt._waiters = item, None, [waiter]
            receipt._deadline, receipt._awaited = core.clock() + seconds, True
            if window.store_with(item, receipt):
                try:
                    await waiter.begin_wait(seconds)
                except BaseException:
                    receipt._deadline = -math.inf
                    raise
                finally:
                    waiter.end_wait()
                if (outcome := receipt._outcome) is not None and outcome[0] == "written":
                    result: R = outcome[1]
                    return result
                return await self._result(engine, receipt, waiter)
        return await self._call(self._batcher._started_engine(), item, waiter)

    async def close(self, timeout: float | None = None) -> Stats:
        """As `Batched.close`."""
        return await self._batcher.close(timeout)

    def _seconds_to_sleep(self, engine: Engine, left: float) -> float:
        """If the function runs on another thread's event loop, this caller takes it over when that stops."""
        if engine.pool.shares_this_thread:
            return left
        self._batcher._started_engine()
        return min(left, max(SECONDS_BETWEEN_CHECKS, engine.core.state.held / MOST_CHECKS_PER_SECOND))


def batcher_behind(source: Any) -> Any:
    """The batcher of a batched function or method. Anything else is given back."""
    return source._batcher if isinstance(source, BaseBatched) else source


def _batcher_options(function: object, given: BatchedOptions, seconds: float) -> dict[str, Any]:
    if unknown := sorted(given.keys() - BatchedOptions.__annotations__.keys()):
        raise TypeError(
            f"batched has no option {unknown[0]}; use {', '.join(BatchedOptions.__annotations__)}"
        )
    if not callable(function):
        raise TypeError(f"batched got a {type(function).__name__}; give a function, and options by keyword")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("batched got a generator; return a list of the results instead of yielding them")
    if not seconds:
        raise ValueError("timeout is 0, so no call could succeed; give some seconds, or None for no limit")
    check_choice("overflow", given.get("overflow", "block"), ("block", "reject"))
    # A `capacity` lifts the default bound in bytes, which would save nothing: callers hold their inputs.
    options: dict[str, Any] = {"max_wait": 0, "capacity": DEFAULT_CAPACITY, **given}
    options.pop("timeout", None)
    if options.get("name") is None:
        named = function.func if isinstance(function, partial) else function
        options["name"] = getattr(named, "__name__", type(named).__name__)
    retry = Retry(max_delay=min(seconds / TRIES_WITHIN_TIMEOUT, LONGEST_BACKOFF), give_up_after=None)
    # An input is of no use without its caller, so there is nothing to save on SIGTERM or as a dead letter.
    return options | {"retry": retry, "handle_sigterm": False, "dead_letters": lambda letter: None}


def _binds(function: object) -> bool:
    return hasattr(type(function), "__get__") and not (
        inspect.ismethod(function) or isinstance(function, partial | staticmethod)
    )


def _call_method(method: Callable[..., Any], instance: weakref.ref[Any], inputs: Batch[Any]) -> Any:
    return method(instance(), inputs)


async def _call_async_method(
    method: Callable[..., Any], instance: weakref.ref[Any], inputs: Batch[Any]
) -> Any:
    return await method(instance(), inputs)


class _Entries(Protocol[R_co]):
    """A sequence or an array. To a type checker, an array is no `Sequence`."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[R_co | Exception]: ...


_Function: TypeAlias = Callable[[Batch[T]], R] | Callable[[Any, Batch[T]], R]


class _Decorator(Protocol):
    @overload
    def __call__(self, function: _Function[T, Coroutine[Any, Any, _Entries[R]]], /) -> AsyncBatched[T, R]: ...
    @overload
    def __call__(self, function: _Function[T, _Entries[R]], /) -> Batched[T, R]: ...


@overload
def batched(
    function: _Function[T, Coroutine[Any, Any, _Entries[R]]], /, **options: Unpack[BatchedOptions]
) -> AsyncBatched[T, R]: ...
@overload
def batched(function: _Function[T, _Entries[R]], /, **options: Unpack[BatchedOptions]) -> Batched[T, R]: ...
@overload
def batched(**options: Unpack[BatchedOptions]) -> _Decorator: ...
def batched(function: Any = None, /, **options: Unpack[BatchedOptions]) -> Any:
    """Turn a function of a list of inputs into a function of one input, whose calls are batched.

    The function, plain or async, gives a sequence with one entry for each input. It must be safe to repeat,
    since an outage is retried and any other error splits the batch. docs/batched.md lists the options.
    """
    if function is None:
        return partial(batched, **options)
    return (AsyncBatched if is_async(function) else Batched)(function, options)
