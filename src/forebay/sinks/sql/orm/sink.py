"""What a batcher sees of a sink that writes through an ORM."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from typing import Any, TypeAlias

from forebay.errors import SinkError
from forebay.model.spelling import spell
from forebay.rows import shown
from forebay.sinks.sql.orm.columns import ModelColumns
from forebay.sinks.sql.orm.session import OrmSession
from forebay.sinks.sql.table import Row
from forebay.sinks.sql.table_sink import TableSink
from forebay.sinks.sql.target import Target

Work: TypeAlias = Callable[[OrmSession], None]


class OrmSink(TableSink):
    """Turns each batch into work for an `OrmSession`. A subclass provides the connections."""

    def __init__(self, name: str, columns: ModelColumns, target: Target, has_ledger: bool) -> None:
        super().__init__(name, _with_names(target, columns), has_ledger)
        self._read = columns.read

    def snapshot(self, item: Any) -> Row:
        """The item as a dict. Defaults such as the current time are filled in now, and not at the write."""
        return self._read(item)

    def __call__(self, batch: Sequence[Any]) -> Any:
        if batch:
            with self._noting_outages():
                self._run(self._writing(batch))

    def forget(self, streams: Iterable[str]) -> Any:
        """Delete the ledger's records of streams that will never be sent again, if that can be done now."""
        if work := self._forgetting(streams):
            with suppress(SinkError):
                self._run(work)

    def _run(self, work: Work) -> None:
        raise NotImplementedError

    def _writing(self, batch: Sequence[Any]) -> Work:
        claim = self._claim(batch)
        return lambda session: self._count_ignored(session.write(batch, claim))

    def _forgetting(self, streams: Iterable[str]) -> Work | None:
        names = list(streams)
        return methodcaller("forget", names) if names and self._can_forget() else None


def _with_names(target: Target, columns: ModelColumns) -> Target:
    """`target` with each column spelt as it is in a row.

    Raises:
        ValueError: An option names no column, or the key is not unique.
    """
    names = columns.names

    def spelt(option: str, name: str) -> str:
        if name not in names:
            raise ValueError(
                f"{spell(option + '=')} names {shown(name)}; choose from {', '.join(sorted(names))}"
            )
        return names[name]

    key = tuple(spelt("key", name) for name in target.key)
    if key and set(key) not in map(set, columns.unique_keys):
        raise ValueError(
            f"{shown(target.table)} declares no unique constraint on {spell(f'key={key}')}, "
            "so rows would never conflict on it; add one"
        )
    add = tuple(spelt("add", name) for name in target.add)
    return replace(target, key=key, add=add, newer=target.newer and spelt("newer", target.newer))
