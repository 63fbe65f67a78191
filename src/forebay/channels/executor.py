"""A thread pool with a bounded queue, and a policy for when that is full.

The threads are a standard `ThreadPoolExecutor`'s. A task first takes a permit from a bounded channel, which
does the waiting and the counting, and holds it until it ends or is cancelled.
"""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast, get_args

from forebay.channels import ExecutorStats, Permit, bounded
from forebay.errors import Closed, Full, PutTimeout
from forebay.model.checks import check_choice, check_count, check_seconds
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.model.per_process import PerProcess, this_process
from forebay.waiting import FOREVER, seconds_allowed

P = ParamSpec("P")
R = TypeVar("R")

Overflow: TypeAlias = Literal["block", "reject", "caller_runs"]

_SHUT_DOWN = "the executor has been shut down; submit tasks, and read the results of map, before that"


class ShutDown(Closed, RuntimeError):
    """No more tasks are taken. It is a `RuntimeError` too, as the standard library raises one here."""


class _Task(NamedTuple):
    call: Callable[[], Any]
    slot: Permit[None]


class _Pool:
    """Owns the threads and waiting tasks of one process, under its own lock.

    The bound is a channel that carries no items: each task holds one of its permits.
    """

    def __init__(self, workers: int, capacity: int, overflow: Literal["block", "reject"], name: str) -> None:
        # Importing it registers an exit hook, which would fail an `import forebay` made during exit.
        from concurrent.futures import ThreadPoolExecutor

        self._process = this_process()
        # A task holds its slot until it ends, so one that an idle worker is about to take is not "waiting".
        self.slots, self._receiver = bounded(workers + capacity, overflow)
        self._threads = ThreadPoolExecutor(workers, name)
        # Tasks wait here, not in the threads' queue, from which a cancelled one could not be removed.
        self._waiting: OrderedDict[Future[Any], _Task] = OrderedDict()
        self._calls_queued = 0
        self._lock = threading.RLock()

    def is_reentered(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined, no-any-return]

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        with self._lock:
            self._receiver.close()
            unwanted = list(self._waiting) if cancel_futures else []
        for future in unwanted:
            future.cancel()
        self._threads.shutdown(wait)

    def enqueue(self, future: Future[Any], task: _Task) -> None:
        future.add_done_callback(self._remove_if_cancelled)
        with self._lock:
            try:
                if self.slots.is_closed():
                    raise Closed
                self._waiting[future] = task
                if self._calls_queued < len(self._waiting):  # else a cancelled task has left one spare
                    self._threads.submit(self._run_next)
                    self._calls_queued += 1
            except BaseException:
                self._waiting.pop(future, None)
                task.slot.close()
                raise

    def _remove_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled() and self._process.is_current():
            with self._lock:
                task = self._waiting.pop(future, None)
            if task is not None:
                task.slot.close()
                future.set_running_or_notify_cancel()  # tells `wait` and `as_completed`

    def _run_next(self) -> None:
        if not self._process.is_current():
            return  # a task forked, and this is the child's copy of its worker
        with self._lock:
            self._calls_queued -= 1
            try:
                future, task = self._waiting.popitem(last=False)
            except KeyError:
                return  # its task was cancelled
        try:
            # The slot is freed first, so that whoever sees the result can count on it.
            with task.slot:
                if not future.set_running_or_notify_cancel():
                    return
                result = task.call()
        except BaseException as error:
            future.set_exception(error)
            del future, task  # the traceback holds this frame
        else:
            future.set_result(result)


class BoundedExecutor(Executor):
    """Runs tasks on `max_workers` threads, with at most `capacity` more waiting.

    After a fork the child starts empty with its own workers, and the parent keeps its tasks.

    Args:
        overflow: What `submit` does when it is full: "block" waits for room, "reject" raises `Full`, and
            "caller_runs" runs the task on the submitter's thread.
        put_timeout: How long "block" waits before `PutTimeout`. None waits for ever.
    """

    def __init__(
        self,
        max_workers: int,
        capacity: int,
        overflow: Overflow = "block",
        *,
        put_timeout: float | None = DEFAULT_TIMEOUT,
        thread_name_prefix: str = "forebay-executor",
    ) -> None:
        check_count("max_workers", max_workers)
        check_count("capacity", capacity)
        check_choice("overflow", overflow, get_args(Overflow))
        if put_timeout is not None:
            check_seconds("put_timeout", put_timeout)
        self._max_workers = max_workers
        self._capacity = capacity
        self._overflow = overflow
        self._put_timeout = seconds_allowed(put_timeout)
        policy: Literal["block", "reject"] = "block" if overflow == "block" else "reject"
        self._new_pool = partial(_Pool, max_workers, capacity, policy, thread_name_prefix)
        self._pools = PerProcess[_Pool]()
        self._pool_for_pid()
        self._shut_down = False

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Schedule `fn(*args, **kwargs)`. A task that the caller ran comes back as a finished future.

        Raises:
            Full: The policy is "reject". Like the others, this error's `item` is the call, as a `partial`.
            PutTimeout: No room came in time.
            Closed: The executor has been shut down. It is a `RuntimeError` too.
        """
        return self._submit(partial(fn, *args, **kwargs), self._put_timeout)

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[R]:
        """Like `Executor.map`, but reading only `buffersize` inputs ahead of the results taken.

        That is `max_workers + capacity` by default, so the input may be endless. The rest runs only as the
        results are read, so read them before shutdown. An error in reading or submitting an input is raised
        in that input's turn.
        """
        if buffersize is not None:
            check_count("buffersize", buffersize)
        if self._shut_down:
            raise ShutDown(_SHUT_DOWN)
        deadline = monotonic() + seconds_allowed(timeout)
        futures = self._submit_each((partial(fn, *args) for args in zip(*iterables, strict=False)), deadline)
        results = _results(futures, buffersize or self._max_workers + self._capacity, deadline)
        next(results)
        return cast("Iterator[R]", results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse further tasks, blocked submitters' too. Accepted ones still run, unless `cancel_futures`."""
        self._shut_down = True
        self._pool_for_pid().shutdown(wait, cancel_futures)

    def stats(self) -> ExecutorStats:
        """The current stats, from any thread."""
        slots = self._pool_for_pid().slots.stats()
        ran_here = slots.rejected if self._overflow == "caller_runs" else 0
        return ExecutorStats(
            rejected=slots.rejected - ran_here,
            timed_out=slots.timed_out,
            caller_runs=ran_here,
            length=max(0, slots.reserved - self._max_workers),
            running=min(slots.reserved, self._max_workers),
            high_watermark=max(0, slots.high_watermark - self._max_workers),
            send_wait_max=slots.send_wait_max,
            blocked_senders=slots.blocked_senders,
        )

    def _pool_for_pid(self) -> _Pool:
        return self._pools.get(self._new_pool)

    def _submit(self, call: Callable[[], R], seconds: float) -> Future[R]:
        if self._shut_down:
            raise ShutDown(_SHUT_DOWN, call)
        pool = self._pool_for_pid()
        if pool.is_reentered():
            raise Full("a signal handler or destructor interrupted this executor; submit later", call)
        future: Future[R] = Future()
        try:
            pool.enqueue(future, _Task(call, pool.slots.reserve(seconds)))
        except Closed:
            raise ShutDown(_SHUT_DOWN, call) from None
        except PutTimeout:
            message = f"the executor stayed full for {seconds:g} s; add workers, or raise put_timeout"
            raise PutTimeout(message, call) from None
        except Full:
            if self._overflow != "caller_runs":
                raise Full(f"the executor is full (capacity {self._capacity}); try later", call) from None
        else:
            return future
        try:
            future.set_result(call())
        except Exception as error:  # Ctrl-C is for the caller, not for the future
            future.set_exception(error)
        return future

    def _submit_each(self, calls: Iterator[Callable[[], R]], deadline: float) -> Iterator[Future[R]]:
        try:
            for call in calls:
                yield self._submit(call, min(self._put_timeout, max(0, deadline - monotonic())))
        except Exception as error:
            failed: Future[R] = Future()
            late = isinstance(error, PutTimeout) and monotonic() >= deadline
            failed.set_exception(
                TimeoutError("map's timeout passed while the executor was full") if late else error
            )
            yield failed


def _results(futures: Iterator[Future[R]], buffersize: int, deadline: float) -> Iterator[R | None]:
    """Yield None once the first tasks are submitted, then each result."""
    ahead = deque(islice(futures, buffersize))
    try:
        yield None
    except GeneratorExit:
        # The standard `map` is often called for its effects alone, and here that would skip work unseen.
        if len(ahead) == buffersize:
            message = f"map's results were never read, so inputs past the first {buffersize} did not run"
            warnings.warn(f"{message}; loop over them, or use submit", RuntimeWarning, stacklevel=2)
        raise
    try:
        while ahead:
            yield ahead[0].result(None if deadline == FOREVER else deadline - monotonic())
            ahead.popleft()
            ahead.extend(islice(futures, 1))
    finally:
        for future in ahead:
            future.cancel()
