"""A batcher's options: their defaults, help and checks."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, get_args

from forebay.errors import SinkError
from forebay.model.dead_letter import DeadLetter

V = TypeVar("V")

Overflow: TypeAlias = Literal["block", "reject", "drop_newest", "drop_oldest", "spill"]
Classifier: TypeAlias = Callable[[BaseException], SinkError | type[SinkError] | None]

DEFAULT_TIMEOUT = 30.0
DEFAULT_BATCH_SIZE = 500


class Codec(Protocol):
    """Turns items into bytes and back. The `pickle` and `json` modules both fit."""

    def dumps(self, item: Any, /) -> bytes | str: ...
    def loads(self, data: bytes, /) -> Any: ...


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}; give a whole number, 1 or more")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{name} is {value!r}; give a number of seconds, 0 or more")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; choose one of {', '.join(map(repr, choices))}")


@dataclass(frozen=True, slots=True)
class Retry:
    """Jittered exponential backoff, counted from a batch's first failure. None lifts a limit.

    Attributes:
        initial: The first delay, in seconds. Each one after is up to twice as long.
        max_delay: The longest delay.
        give_up_after: Seconds of failure after which the batch becomes dead letters.
        attempts: Failed attempts after which it does. Splitting spends none.
    """

    initial: float = 0.1
    max_delay: float | None = 30
    give_up_after: float | None = 900
    attempts: int | None = None

    def __post_init__(self) -> None:
        check_seconds("retry initial", self.initial)
        for name in ("max_delay", "give_up_after"):
            if getattr(self, name) is not None:
                check_seconds(f"retry {name}", getattr(self, name))
        if self.attempts is not None:
            check_count("retry attempts", self.attempts)


DEFAULT_RETRY = Retry()
PATIENT_RETRY = Retry(give_up_after=None)
"""The default for items that are safe elsewhere, in a spool or at their source."""


def _option(default: V, help: str) -> V:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Checked options. Each field's metadata has its `help`; `resolve` fills in the defaults that depend."""

    batch_size: int = _option(DEFAULT_BATCH_SIZE, "Most items in a batch.")
    max_wait: float = _option(0.1, "Longest a batch stays open, in seconds.")
    capacity: int = _option(10_000, "Most items held in memory, in flight included.")
    batch_bytes: int | None = _option(None, "Most bytes in a batch.")
    capacity_bytes: int | None = _option(None, "Most bytes held in memory.")
    size: Callable[[Any], int] | None = _option(None, "Measures an item in bytes.")
    concurrency: int = _option(1, "Sink calls at once.")
    key: Callable[[Any], Hashable] | None = _option(None, "Groups items: a batch holds one key.")
    overflow: Overflow = _option("block", "What a put does when the batcher is full.")
    put_timeout: float | None = _option(DEFAULT_TIMEOUT, "How long a put waits for room, in seconds.")
    retry: Retry = _option(DEFAULT_RETRY, "Backoff and its limits.")
    classify: Classifier | None = _option(None, "Says what kind of failure an exception is.")
    dead_letters: Callable[[DeadLetter], object] | None = _option(None, "Takes dead letters.")
    snapshot: Callable[[Any], Any] | None = _option(None, "Copies an item as it is put.")
    dir: str | os.PathLike[str] | None = _option(None, "Folder for the spool and the dead letters.")
    fsync: bool = _option(False, "Sync each item to disk before its put returns.")
    max_disk: int = _option(2**30, "Most bytes in the spool.")
    codec: Codec | None = _option(None, "Encodes items for disk, in place of pickle.")
    max_dead: int = _option(256 * 2**20, "Most bytes in the dead-letter store.")
    name: str = _option("batcher", "Name in logs, metrics and paths.")
    handle_sigterm: bool = _option(True, "Drain on SIGTERM if nobody else handles it.")

    def __post_init__(self) -> None:
        for name in ("capacity", "batch_size", "concurrency", "max_disk", "max_dead"):
            check_count(name, getattr(self, name))
        for name in ("size", "key", "classify", "dead_letters", "snapshot"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise ValueError(f"{name} is not callable; give a function")
        for name in ("batch_bytes", "capacity_bytes"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
                if self.size is None:
                    raise ValueError(f"{name} needs a way to measure items; pass size=, such as size=len")
        check_seconds("max_wait", self.max_wait)
        if self.put_timeout is not None:
            check_seconds("put_timeout", self.put_timeout)
        if self.overflow == "caller_runs":  # type: ignore[comparison-overlap]
            raise ValueError("overflow 'caller_runs' would break a batcher's order; use BoundedExecutor")
        check_choice("overflow", self.overflow, get_args(Overflow))
        self._check_together()

    def _check_together(self) -> None:
        if self.batch_size > self.capacity:
            raise ValueError(f"batch_size {self.batch_size} is over capacity {self.capacity}; lower it")
        if (self.batch_bytes or 0) > (self.capacity_bytes or math.inf):
            raise ValueError(f"batch_bytes {self.batch_bytes} is over capacity_bytes; lower it")
        if not isinstance(self.retry, Retry):
            raise ValueError(f"retry is {self.retry!r}; give a Retry, such as Retry(attempts=3)")
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name is {self.name!r}; give some text")
        if self.codec is not None and not (hasattr(self.codec, "dumps") and hasattr(self.codec, "loads")):
            raise ValueError("codec lacks dumps or loads; give an object with both, such as the json module")
        if self.dir is None:
            if self.overflow == "spill":
                raise ValueError("overflow 'spill' needs somewhere to spill to; pass dir=")
            if self.fsync:
                raise ValueError("fsync has nothing to sync; pass dir=")
        elif not isinstance(self.dir, str | os.PathLike) or not os.fspath(self.dir):
            raise ValueError(f"dir is {self.dir!r}; give the path of a folder")


class OptionArguments(TypedDict, total=False):
    """`Options` as keyword arguments, for type checkers."""

    batch_size: int | None
    max_wait: float
    capacity: int
    batch_bytes: int | None
    capacity_bytes: int | None
    size: Callable[[Any], int] | None
    concurrency: int
    key: Callable[[Any], Hashable] | None
    overflow: Overflow
    put_timeout: float | None
    retry: Retry
    classify: Classifier | None
    dead_letters: Callable[[DeadLetter], object] | None
    snapshot: Callable[[Any], Any] | None
    dir: str | os.PathLike[str] | None
    fsync: bool
    max_disk: int
    codec: Codec | None
    max_dead: int
    name: str | None
    handle_sigterm: bool


def resolve(sink: object, given: OptionArguments) -> Options:
    """Check `given`, and take what it leaves out from the sink and from the other options."""
    if not callable(sink):
        raise ValueError(f"sink is a {type(sink).__name__}; give a function that takes a list of items")
    values: dict[str, Any] = dict(given)
    on_disk = values.get("dir") is not None
    if values.get("batch_size") is None:
        capacity = values.get("capacity", DEFAULT_BATCH_SIZE)
        check_count("capacity", capacity)
        values["batch_size"] = min(DEFAULT_BATCH_SIZE, capacity)
    if values.get("name") is None:
        values["name"] = name_of(sink) or "batcher"
        if on_disk and name_of(sink) is None:
            raise ValueError("dir must know whose items it holds, and this sink has no name; pass name=")
    if on_disk:
        values.setdefault("retry", PATIENT_RETRY)
        if isinstance(values["dir"], str | os.PathLike) and os.fspath(values["dir"]):
            values["dir"] = os.path.abspath(os.path.expanduser(values["dir"]))  # a later chdir cannot move it
    values.setdefault("snapshot", getattr(sink, "snapshot", None))
    return Options(**values)


def name_of(sink: object) -> str | None:
    """What a sink calls itself. Never its `repr`, which could hold credentials."""
    sink = getattr(sink, "func", sink) if type(sink).__module__ == "functools" else sink
    for name in (getattr(sink, "name", None), getattr(sink, "__name__", type(sink).__name__)):
        if isinstance(name, str) and name:
            return None if name == "<lambda>" else name
    return None
