"""A batcher's options: each one's type, default, check and help, declared once.

`forebay pipe` takes its flags from these declarations, and docs/options.md its table.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar, get_args

from forebay.model.checks import check_choice, check_count, check_function, check_seconds, check_switch
from forebay.model.dead_letter import DeadLetter
from forebay.model.limits import Rate, Retry
from forebay.model.spelling import spell
from forebay.model.traits import SinkTraits

V = TypeVar("V")

Overflow: TypeAlias = Literal["block", "reject", "drop_newest", "drop_oldest", "spill"]
Classifier: TypeAlias = Callable[[BaseException], Exception | type[Exception] | None]

DEFAULT_TIMEOUT = 30.0
DEFAULT_BATCH_SIZE = 500
UNNAMED = "batcher"
DEFAULT_CAPACITY = 10_000
DEFAULT_MAX_WAIT = 0.1
DEFAULT_CAPACITY_BYTES = 256 * 2**20


class _DefaultCapacity(int):
    """A capacity that the user did not choose, so memory is bounded in bytes as well."""


class Codec(Protocol):
    """Turns items into bytes and back. The `pickle` and `json` modules both fit."""

    def dumps(self, item: Any, /) -> bytes | str: ...
    def loads(self, data: bytes, /) -> Any: ...


def _check_overflow(name: str, value: object) -> None:
    if value == "caller_runs":
        raise ValueError("overflow 'caller_runs' would break a batcher's order; use BoundedExecutor")
    check_choice(name, value, get_args(Overflow))


def _check_retry(name: str, value: object) -> None:
    if not isinstance(value, Retry):
        raise ValueError(f"{name} is {value!r}; give a Retry, such as Retry(attempts=3)")


def _check_rate(name: str, value: object) -> None:
    if not isinstance(value, Rate):
        raise ValueError(f"{name} is {value!r}; give a Rate, such as Rate(calls=10)")


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{spell(name)} is {value!r}; give some text")


def _check_codec(name: str, value: object) -> None:
    if not (hasattr(value, "dumps") and hasattr(value, "loads")):
        raise ValueError(f"{name} lacks dumps or loads; give an object with both, such as the json module")


def _check_folder(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{spell(name)} is {value!r}; give the path of a folder")


def _option(
    default: V, check: Callable[[str, Any], None], help: str, *, flag: str = "", shown: str = ""
) -> V:
    """Declare an option. If its type allows None, None is not checked.

    Args:
        flag: What its flag takes: "N", "BYTES", "SECONDS", "DIR", "NAME", "CHOICE" or "SWITCH". Empty if it
            has no flag.
        shown: The default in words, where it depends on other things or is hard to read.
    """
    return field(default=default, metadata={"check": check, "help": help, "flag": flag, "shown": shown})


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """Checked options. `resolve` fills in the defaults that depend on the sink or on other options."""

    batch_size: int = _option(
        DEFAULT_BATCH_SIZE, check_count, "Most items in a batch.", flag="N", shown="500, or the sink's own"
    )
    max_wait: float = _option(
        DEFAULT_MAX_WAIT,
        check_seconds,
        "Longest a batch waits for more items, in seconds.",
        flag="SECONDS",
        shown="0.1, or the sink's own",
    )
    capacity: int = _option(
        DEFAULT_CAPACITY, check_count, "Most items held in memory, in flight included.", flag="N"
    )
    batch_bytes: int | None = _option(
        None, check_count, "Most bytes in a batch. A larger item goes alone.", flag="BYTES"
    )
    capacity_bytes: int | None = _option(
        None,
        check_count,
        "Most bytes held in memory.",
        flag="BYTES",
        shown="about 256 MiB, unless `capacity` is given",
    )
    size: Callable[[Any], int] | None = _option(
        None, check_function, "A function that measures an item, for bytes and rates."
    )
    concurrency: int = _option(
        1, check_count, "Most sink calls at once. Fewer run while the sink is busy.", flag="N"
    )
    key: Callable[[Any], Hashable] | None = _option(
        None, check_function, "A function of the item. A batch holds one key, and each key keeps its order."
    )
    partition_by: Callable[[Any], Hashable] | None = _option(
        None,
        check_function,
        "A function of the item. Items with equal values keep their order, and a batch mixes values.",
        shown="the sink's own",
    )
    rate: Rate | None = _option(
        None, _check_rate, "A `Rate`: the most that is sent, retries included. Processes can share one."
    )
    overflow: Overflow = _option(
        "block", _check_overflow, "What a put does when the batcher is full.", flag="CHOICE"
    )
    put_timeout: float | None = _option(
        DEFAULT_TIMEOUT, check_seconds, "How long a put waits for room, in seconds.", flag="SECONDS"
    )
    retry: Retry = _option(Retry(), _check_retry, "Backoff, and when to give up.", shown="`Retry()`")
    call_timeout: float | None = _option(
        None, check_seconds, "Seconds after which a call to an async sink is cancelled and retried."
    )
    hold_refusals: bool = _option(
        True,
        check_switch,
        "Hold the items when 100 in a row are refused alike, rather than make them dead letters.",
    )
    classify: Classifier | None = _option(
        None, check_function, "A function that says what kind of failure an exception is."
    )
    dead_letters: Callable[[DeadLetter], object] | None = _option(
        None, check_function, "A function that takes each dead letter.", shown="a file on disk"
    )
    snapshot: Callable[[Any], Any] | None = _option(
        None, check_function, "A function that copies an item as it is put.", shown="the sink's own"
    )
    dir: str | os.PathLike[str] | None = _option(
        None, _check_folder, "Folder for the spool and the dead letters.", flag="DIR"
    )
    fsync: bool = _option(
        False, check_switch, "Sync each item to disk before its put returns.", flag="SWITCH"
    )
    max_disk: int = _option(2**30, check_count, "Most bytes in the spool.", flag="BYTES", shown="1 GiB")
    codec: Codec | None = _option(None, _check_codec, "Encodes items for disk.", shown="pickle")
    max_dead: int = _option(
        256 * 2**20, check_count, "Most bytes in the dead-letter store.", flag="BYTES", shown="256 MiB"
    )
    name: str = _option(
        "batcher", _check_text, "Name in logs, metrics and paths.", flag="NAME", shown="the sink's own"
    )
    handle_sigterm: bool = _option(
        True, check_switch, "Drain on SIGTERM and SIGHUP if nobody else handles them."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, check = getattr(self, option.name), option.metadata["check"]
            if not (value is None and str(option.type).endswith(" | None")):
                check(option.name, value)
        self._check_together()

    @property
    def estimates_memory(self) -> bool:
        """Whether the default bound in bytes applies. It goes by an estimate, and never by `size`."""
        return self.capacity_bytes is None and isinstance(self.capacity, _DefaultCapacity)

    @property
    def most_bytes(self) -> float:
        return self.capacity_bytes or (DEFAULT_CAPACITY_BYTES if self.estimates_memory else math.inf)

    @property
    def keyed(self) -> bool:
        """Whether items are sorted into lanes, each with one batch in flight."""
        return self.key is not None or (self.partition_by is not None and self.concurrency > 1)

    @property
    def ordered(self) -> bool:
        """Whether the user asked for order."""
        return self.key is not None or self.partition_by is not None

    def _check_together(self) -> None:
        if self.rate is not None and self.rate.size is not None and self.size is None:
            raise ValueError("a rate with a size needs a way to measure items; pass size=, such as size=len")
        for name in ("batch_bytes", "capacity_bytes"):
            if getattr(self, name) is not None and self.size is None:
                raise ValueError(f"{name} needs a way to measure items; pass size=, such as size=len")
        if self.batch_size > self.capacity:
            raise ValueError(
                f"{spell('batch_size')} {self.batch_size} is over {spell('capacity')} {self.capacity}; "
                "lower it"
            )
        if (self.batch_bytes or 0) > (self.capacity_bytes or math.inf):
            raise ValueError(
                f"{spell('batch_bytes')} {self.batch_bytes} is over {spell('capacity_bytes')}; lower it"
            )
        if self.dir is None:
            if self.overflow == "spill":
                raise ValueError(
                    f"{spell('overflow')} 'spill' needs somewhere to spill to; pass {spell('dir=')}"
                )
            if self.fsync:
                raise ValueError(f"{spell('fsync')} has nothing to sync; pass {spell('dir=')}")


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
    partition_by: Callable[[Any], Hashable] | None
    rate: Rate | None
    overflow: Overflow
    put_timeout: float | None
    retry: Retry
    call_timeout: float | None
    hold_refusals: bool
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


def resolve(sink: SinkTraits, given: OptionArguments) -> Options:
    """Check `given`, and take what it leaves out from the sink and from the other options."""
    values: dict[str, Any] = dict(given)
    on_disk = values.get("dir") is not None
    preferred = sink.batch_size or DEFAULT_BATCH_SIZE
    # One batch of the size that the sink prefers must be able to fill while another is written.
    least = 2 * preferred if values.get("batch_size") is None else 0
    check_count("capacity", values.setdefault("capacity", _DefaultCapacity(max(DEFAULT_CAPACITY, least))))
    if values.get("batch_size") is None:
        values["batch_size"] = min(
            preferred, values["capacity"], max(values["capacity"] // 2, DEFAULT_BATCH_SIZE)
        )
    values.setdefault("max_wait", DEFAULT_MAX_WAIT if sink.max_wait is None else sink.max_wait)
    if values.get("partition_by") is None:
        values["partition_by"] = sink.partition_by
    if values.get("name") is None:
        values["name"] = sink.name or UNNAMED
        if on_disk and sink.name is None:
            raise ValueError(
                f"{spell('dir')} must know whose items it holds, and this sink has no name; "
                f"pass {spell('name=')}"
            )
    if on_disk:
        if isinstance(retry := values.get("retry", Retry()), Retry):
            values["retry"] = retry.for_stored_items()
        if isinstance(values["dir"], str | os.PathLike) and os.fspath(values["dir"]):
            # The path is made absolute, so that a later chdir cannot change it.
            values["dir"] = os.path.abspath(os.path.expanduser(values["dir"]))
    values.setdefault("snapshot", sink.snapshot)
    return Options(**values)
