"""The table that a SQL sink writes to, and the options that say how. They are checked here, once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypeAlias, TypedDict, get_args

from forebay.model.checks import check_choice, check_switch
from forebay.model.spelling import spell
from forebay.sinks.sql import ledger
from forebay.values import Kind, check_types

OnConflict: TypeAlias = Literal["error", "ignore", "update"]
Extra: TypeAlias = Literal["error", "ignore"]
Names: TypeAlias = str | Sequence[str] | None


class UpsertOptions(TypedDict, total=False):
    """The options of every sink for a SQL table, as docs/sql.md describes them.

    Attributes:
        key: The column, or tuple of columns, on which rows conflict. It needs a unique index.
        on_conflict: Whether such a row is a bad item (`"error"`), is skipped (`"ignore"`), or sets the
            columns that it gives on the row that is there (`"update"`).
        add: Columns that an update adds to.
        newer: An update sets the other columns only if its value in this one is not older than the table's.
        delete: A row whose value under this name is true deletes the row with its key. It is not stored.
        ledger: Record progress in `forebay_ledger`, so that a resent item is not written twice.
    """

    key: Names
    on_conflict: OnConflict
    add: Names
    newer: str | None
    delete: str | None
    ledger: bool


class TableOptions(UpsertOptions, total=False):
    """`UpsertOptions`, and those of a sink that reads its columns from the database and not from a model.

    Attributes:
        create: Make the table, add columns as keys appear, widen those columns, and make `key` unique.
        types: The types of some columns that `create` makes, as in `{"zip": "text"}`. They are never widened.
        extra: Whether a key that has no column refuses its row (`"error"`) or is dropped (`"ignore"`).
        extra_column: Keep such keys in this column, as a JSON object.
    """

    create: bool
    types: Mapping[str, str] | None
    extra: Extra
    extra_column: str | None


class JSONTextOptions(TableOptions, total=False):
    """`TableOptions`, and one more for a database whose `JSON` type is text.

    Attributes:
        json_text: A `str` for such a column is JSON text. If False, it is a JSON string.
    """

    json_text: bool


@dataclass(frozen=True)
class Target:
    """A table's name, and the options above with their defaults."""

    table: str
    key: tuple[str, ...] = ()
    on_conflict: OnConflict = "error"
    add: tuple[str, ...] = ()
    newer: str | None = None
    delete: str | None = None
    ledger: bool = True
    create: bool = False
    types: dict[str, Kind] = field(default_factory=dict)
    extra: Extra = "error"
    extra_column: str | None = None
    json_text: bool = True

    @property
    def updates(self) -> bool:
        return self.on_conflict == "update"

    def changed_options(self) -> dict[str, Any]:
        """The options that do not have their defaults, as JSON holds them."""
        defaults = asdict(Target(self.table))
        changed = {name: value for name, value in asdict(self).items() if value != defaults[name]}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}


def check_target(table: str, options: Mapping[str, Any], allowed: type[Any]) -> Target:
    """The options as a `Target`. `allowed` is the class above that lists those which the sink takes.

    Raises:
        TypeError: An option is unknown.
        ValueError: An option is invalid, or they contradict one another.
    """
    if unknown := options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"this sink got an unexpected keyword argument {min(unknown)!r}")
    given = {**options, **{option: _names(option, options.get(option)) for option in ("key", "add")}}
    for switch in given.keys() & {each.name for each in fields(Target) if each.type == "bool"}:
        check_switch(switch, given[switch])
        given[switch] = bool(given[switch])
    given["types"] = check_types(options.get("types"))
    target = Target(table, **given)
    _check(target)
    return target


def _check(target: Target) -> None:
    table, key, add, newer = target.table, target.key, target.add, target.newer
    on_conflict, extra, extra_column = target.on_conflict, target.extra, target.extra_column
    if not _is_name(table):
        raise ValueError(f"{spell('table')} is {table!r}; give the name of a table")
    if table.rpartition(".")[2].lower() == ledger.NAME:
        raise ValueError(f"{ledger.NAME} is forebay's own table; choose another name")
    check_choice("on_conflict", on_conflict, get_args(OnConflict))
    check_choice("extra", extra, get_args(Extra))
    single = {"newer": newer, "delete": target.delete, "extra_column": extra_column}
    for option, name in single.items():
        if name is not None and not _is_name(name):
            raise ValueError(f"{spell(option)} is {name!r}; give a column's name")
    named = [name.lower() for name in (*key, *add, *single.values()) if name is not None]
    if len(set(named)) < len(named):
        options = ", ".join(map(spell, ("key=", "add=", "newer=", "delete=")))
        raise ValueError(f"{options} and {spell('extra_column=')} must each name different columns")
    if on_conflict == "update" and not key:
        example = spell('key="id"')
        raise ValueError(
            f'{spell("on_conflict")} "update" must know which row to update; '
            f"pass {spell('key=')}, such as {example}"
        )
    given = [option for option in ("add", "newer", "delete") if getattr(target, option)]
    if on_conflict != "update" and given:
        update = spell('on_conflict="update"')
        raise ValueError(f"{spell(given[0] + '=')} applies to updates; pass {update}")
    if extra == "ignore" and extra_column:
        ignore = spell('extra="ignore"')
        raise ValueError(f"{ignore} drops the keys that {spell('extra_column=')} would keep; pass only one")


def _names(option: str, given: Names) -> tuple[str, ...]:
    names = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(map(_is_name, names)):
        raise ValueError(f"{spell(option)} is {given!r}; give a column's name, or a tuple of them")
    return tuple(map(str, names))


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name)
