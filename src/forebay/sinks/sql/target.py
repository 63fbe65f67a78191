"""The table that a SQL sink writes to, and the options that say how. They are checked here, once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from forebay.errors import BadItem
from forebay.model.batch import RETRY_PREFIXES, Batch
from forebay.model.checks import check_choice
from forebay.model.spelling import spell
from forebay.sinks.sql import ledger

OnConflict: TypeAlias = Literal["error", "ignore", "update"]
Extra: TypeAlias = Literal["error", "ignore"]
Names: TypeAlias = str | Sequence[str] | None


@dataclass(frozen=True)
class Target:
    """A sink's options, as docs/sql.md describes them.

    Attributes:
        retrying: Every batch holds retried dead letters, whatever its streams are called.
        overwrite: Retried letters are written even if they may be stale, or may have been written before.
    """

    table: str
    key: tuple[str, ...] = ()
    on_conflict: OnConflict = "error"
    add: tuple[str, ...] = ()
    newer: str | None = None
    create: bool = False
    extra: Extra = "error"
    extra_column: str | None = None
    json_text: bool = True
    retrying: bool = False
    overwrite: bool = False

    @property
    def updates(self) -> bool:
        return self.on_conflict == "update"

    def may_be_stale(self, batch: Sequence[Any]) -> bool:
        """Whether `batch` holds retried letters that must not update a row, since it may be newer."""
        if not self.updates or self.overwrite or self.add or self.newer:
            return False
        spans = batch.spans if isinstance(batch, Batch) else ()
        return self.retrying or any(span.stream.startswith(RETRY_PREFIXES) for span in spans)


def stale_letter() -> BadItem:
    """The error for a letter that `may_be_stale`, and whose key exists."""
    return BadItem(
        "the table has a row with this key, which may be newer than this letter; "
        "to update it anyway, retry with --overwrite (overwrite=True)"
    )


def check_target(
    table: str,
    key: Names = None,
    on_conflict: OnConflict = "error",
    add: Names = (),
    newer: str | None = None,
    *,
    create: bool = False,
    extra: Extra = "error",
    extra_column: str | None = None,
    json_text: bool = True,
) -> Target:
    """The options as a `Target`.

    Raises:
        ValueError: One is invalid, or they contradict one another.
    """
    if not _is_name(table):
        raise ValueError(f"{spell('table')} is {table!r}; give the name of a table")
    if table.rpartition(".")[2].lower() == ledger.NAME:
        raise ValueError(f"{ledger.NAME} is forebay's own table; choose another name")
    check_choice("on_conflict", on_conflict, get_args(OnConflict))
    check_choice("extra", extra, get_args(Extra))
    key, add = _names("key", key), _names("add", add)
    single = {"newer": newer, "extra_column": extra_column}
    for option, name in single.items():
        if name is not None and not _is_name(name):
            raise ValueError(f"{spell(option)} is {name!r}; give a column's name")
    named = [name.lower() for name in (*key, *add, *single.values()) if name is not None]
    if len(set(named)) < len(named):
        options = ", ".join(map(spell, ("key=", "add=", "newer=")))
        raise ValueError(f"{options} and {spell('extra_column=')} must each name different columns")
    if on_conflict == "update" and not key:
        example = spell('key="id"')
        raise ValueError(
            f'{spell("on_conflict")} "update" must know which row to update; '
            f"pass {spell('key=')}, such as {example}"
        )
    if on_conflict != "update" and (add or newer):
        update = spell('on_conflict="update"')
        raise ValueError(f"{spell('add=' if add else 'newer=')} applies to updates; pass {update}")
    if extra == "ignore" and extra_column:
        ignore = spell('extra="ignore"')
        raise ValueError(f"{ignore} drops the keys that {spell('extra_column=')} would keep; pass only one")
    return Target(table, key, on_conflict, add, newer, create, extra, extra_column, json_text)


def _names(option: str, given: Names) -> tuple[str, ...]:
    names = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(map(_is_name, names)):
        raise ValueError(f"{spell(option)} is {given!r}; give a column's name, or a tuple of them")
    return tuple(map(str, names))


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name)
