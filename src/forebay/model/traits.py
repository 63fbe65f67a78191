"""What a sink can do besides being called. Nothing else in forebay looks at a sink's attributes."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

from forebay.model.batch import Sink
from forebay.model.checks import check_count, check_function, check_seconds, check_switch, checks_switches

V = TypeVar("V")


def built_in(sink_class: type[V]) -> type[V]:
    """Mark one of forebay's own sink classes, and check its options that take True or False.

    A subclass or a wrapper is not built in: it is the user's code, and may do more.
    """
    sink_class.__init__ = checks_switches(sink_class.__init__)  # type: ignore[method-assign]
    sink_class._built_in_class = sink_class  # type: ignore[attr-defined]
    return sink_class


def counts_accepted(put_many: V) -> V:
    """Declare `SinkTraits.counts_accepted` of a function."""
    put_many.counts_accepted = True  # type: ignore[attr-defined]
    return put_many


class AnsweringSink(partial[Any]):
    """The function behind `batched`. Wrapped so, none of its own attributes is taken for a trait."""


def _instance_of(*kinds: type) -> Callable[[str, object], None]:
    def check(name: str, value: object) -> None:
        if not isinstance(value, kinds):
            raise ValueError(name)

    return check


def _attribute(check: Callable[[str, Any], None], default: Any = None) -> Any:
    """Declare a trait that a sink gives as an attribute of the same name."""
    return field(default=default, metadata={"check": check})


def _method() -> Any:
    return _attribute(check_function)


def _flag(default: bool = False) -> Any:
    return _attribute(_instance_of(bool), default)


@dataclass(frozen=True, slots=True, repr=False)
class SinkTraits:
    """The sink protocol. A sink declares a trait by having an attribute of that name and type.

    Every trait is optional, so a plain function is a sink. An attribute of another type is ignored, since a
    user's class may use the name for something else. A wrapper forwards every trait with `__getattr__`.
    """

    sink: Sink[Any]
    is_built_in: bool = False
    """The sink is one of forebay's own, with no user's subclass or wrapper around it."""

    # The defaults of the options that have these names.
    name: str | None = None
    """By default the function's or class's name. It is never the `repr`, which could hold credentials."""
    snapshot: Callable[[Any], Any] | None = _method()
    batch_size: int | None = _attribute(check_count)
    max_wait: float | None = _attribute(check_seconds)
    partition_by: Callable[[Any], Hashable] | None = _method()

    # What a batcher calls. All but `classify` may be async.
    open: Callable[[], object] | None = _method()
    """Called once in each process, before the first batch."""
    close: Callable[[], object] | None = _method()
    classify: Callable[[BaseException], Exception | type[Exception] | None] | None = _method()
    """As the option `classify`, which is asked first."""
    forget: Callable[[list[str]], object] | None = _method()
    """Told of streams that will never be sent again."""

    # How the destination behaves.
    has_ledger: bool = _flag()
    """The sink skips an item whose identity it has written, even in an earlier run."""
    drops_repeats: bool = _flag()
    """Resent items are dropped row by row, so a batch whose reply was lost may be split. A ledger does so."""
    updates: bool = _flag()
    """A later item can overwrite an earlier item, so their order decides what is stored."""
    items_cause_server_errors: bool = _flag(True)
    """A server error that lasts, such as a 500 or a timeout, may be the fault of one item."""
    counts_accepted: bool = _flag()
    """If the sink raises `Full` or `Closed`, it has taken the first `error.accepted` items of the batch."""

    # For dead letters.
    for_retry: Callable[..., Sink[Any]] | None = _method()
    """`for_retry(overwrite=)` gives a copy of the sink that knows its items may be out of date."""
    destination: Mapping[str, Any] | None = _attribute(_instance_of(dict))
    """The arguments of the command's `open_sink` that make this sink again."""
    former_name: str | None = _attribute(_instance_of(str))
    """The name that the sink had in an earlier release."""

    # For `forebay pipe`.
    path: str | os.PathLike[str] | None = _attribute(_instance_of(str, os.PathLike))
    """The local file or folder that the sink writes, which must not be read as input."""
    is_idempotent: bool = _flag()
    """A row that is written again replaces itself, as in an upsert that adds to no column."""
    keeps_newer: bool = _flag()
    """An older row never overwrites a newer row, whichever is written last."""
    column_types: Callable[[], dict[str, Any]] | None = _method()
    """Describes each column of the table. The result is empty if the table has yet to be made."""
    expect_columns: Callable[[Mapping[str, Any]], object] | None = _method()
    """Told an example value for each column that the sink may have to make."""
    makes_columns: bool = _flag()
    make_table: Callable[[list[str]], object] | None = _method()
    """Told the names in a header that has no rows below it."""
    start_dry_run: Callable[[], Callable[[Sequence[Any], Sequence[Any]], list[str]]] | None = _method()
    """Gives a function of rows and their keys, which gives the DDL that all its rows so far would need."""
    list_widenings: Callable[[], list[str]] | None = _method()
    """Gives a sentence for each column that the sink has widened."""
    untyped_columns: bool = _flag()
    """One column can hold values of several types, as in SQLite."""
    recorded_streams: Callable[[list[str]], set[str] | None] | None = _method()
    """Gives those of the streams that the ledger knows."""
    count_ignored: Callable[[], int] | None = _method()
    """Gives the number of rows that were skipped because the table already had their keys."""

    @property
    def answers_callers(self) -> bool:
        """Each item's caller waits for its result or error, and nothing is held or stored without them."""
        return isinstance(self.sink, AnsweringSink)

    @classmethod
    def of(cls, sink: Sink[Any]) -> SinkTraits:
        """Read the attributes of `sink`."""
        function = sink.func if isinstance(sink, partial) else sink
        found: dict[str, Any] = {"counts_accepted": getattr(function, "counts_accepted", None) is True}
        for trait in fields(cls):
            if check := trait.metadata.get("check"):
                with suppress(ValueError):
                    check(trait.name, value := getattr(sink, trait.name, None))
                    found[trait.name] = value
        found["drops_repeats"] = found.get("drops_repeats") or found.get("has_ledger", False)
        is_built_in = getattr(sink, "_built_in_class", None) is type(sink)
        if not (is_built_in or getattr(sink, "_opened_as", None) is type(sink)):
            # A sink that was opened from `destination` would lack the user's subclass or wrapper.
            found.pop("destination", None)
        return cls(sink, is_built_in, _name_of(function), **found)

    def retrying(self, overwrite: bool) -> Sink[Any]:
        """The sink to send dead letters to. A wrapper stays around the copy that `for_retry` makes."""
        check_switch("overwrite", overwrite)
        if self.for_retry is None:
            return self.sink
        inner = getattr(self.for_retry, "__self__", self.sink)
        retrying: Sink[Any] = _rewrap(self.sink, inner, self.for_retry(overwrite=overwrite))
        return retrying


def set_destination(sink: Any, destination: dict[str, Any]) -> None:
    """Note the arguments that the command has just made `sink` from."""
    with suppress(AttributeError):  # a built-in function or a bound method takes no attribute
        sink.destination, sink._opened_as = destination, type(sink)


def _name_of(sink: object) -> str | None:
    for name in (getattr(sink, "name", None), getattr(sink, "__name__", type(sink).__name__)):
        if isinstance(name, str) and name:
            return None if name == "<lambda>" else name
    return None


def _rewrap(wrapper: object, inner: object, replacement: object) -> Any:
    """A shallow copy of `wrapper`, and of any wrappers within it, with `replacement` in place of `inner`."""
    if wrapper is inner:
        return replacement
    attributes = vars(wrapper) if type(wrapper).__dictoffset__ else {}
    replaced = {
        name: _rewrap(value, inner, replacement)
        for name, value in attributes.items()
        if callable(value) and getattr(getattr(value, "for_retry", None), "__self__", None) is inner
    }
    if not replaced:
        raise ValueError(
            f"{type(wrapper).__name__} forwards for_retry to a sink that is not one of its attributes, so a "
            "retry would bypass it; give it a for_retry(overwrite=) that wraps the inner sink's"
        )
    twin = object.__new__(type(wrapper))  # `copy.copy` recurses for ever in the usual `__getattr__`
    vars(twin).update(attributes | replaced)
    return twin
