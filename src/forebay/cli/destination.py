"""Turns DEST, a URL or `module:name`, and the flags that go with it, into a sink."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any, TypeVar

import click

from forebay import AsyncBatcher, Batcher, Sink
from forebay.cli.flags import flag_for, flags_in_messages
from forebay.cli.output import keep_stdout_for_json, safe, usage_errors
from forebay.model.callables import takes_one_argument
from forebay.model.traits import set_destination
from forebay.values import DECLARABLE, Kind, check_types

F = TypeVar("F", bound=Callable[..., Any])

_IMPORTABLE = re.compile(r"[\w.]+:[\w.]+")


def _columns(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(column for each in given for column in each.split(","))


def _types(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, Kind] | None:
    pairs = [each.rpartition("=") for each in given]
    if not all(name for name, _, _ in pairs):
        raise click.BadParameter("write COLUMN=TYPE, as in zip=text")
    try:
        return check_types({name: kind.lower() for name, _, kind in pairs}) or None
    except ValueError as error:
        raise click.BadParameter(safe(error)) from None


_COLUMNS: dict[str, Any] = {"metavar": "COLUMN", "multiple": True, "callback": _columns}

# By the name of the sink's argument. A flag that is left out is None or empty.
DESTINATION_FLAGS: dict[str, dict[str, Any]] = {
    "table": {"metavar": "NAME", "help": "The table, stream, subject or topic."},
    "create": {
        "is_flag": True,
        "default": None,
        "help": "Make the table, and add columns as keys appear. SQLite does so unless --extra or "
        "--extra-column is given.",
    },
    "types": {
        "metavar": "COLUMN=TYPE",
        "multiple": True,
        "callback": _types,
        "help": f"The type of a column that is made: {', '.join(DECLARABLE)}. Repeatable.",
    },
    "extra": {
        "type": click.Choice(["error", "ignore"]),
        "help": "What becomes of a key that has no column.  [default: error]",
    },
    "extra_column": {"metavar": "COLUMN", "help": "Keep the keys that have no column here, as JSON."},
    "key": {**_COLUMNS, "help": "The key for --on-conflict. Repeat it for several columns."},
    "on_conflict": {
        "type": click.Choice(["error", "ignore", "update"]),
        "help": "What a row whose key is already there does.  [default: error]",
    },
    "add": {**_COLUMNS, "help": "On update, add to this column. Repeatable."},
    "newer": {"metavar": "COLUMN", "help": "Update only if this column is not older than the table's."},
    "delete": {
        "metavar": "COLUMN",
        "help": "A row that is true in this column deletes the row with its key.",
    },
    "ledger": {
        "flag_value": False,
        "default": None,
        "help": "Do without the table forebay_ledger. A crash can then repeat rows.",
    },
}


def destination_flags(command: F) -> F:
    """Add the flags that `open_sink` takes as keyword arguments, and have messages name flags."""
    command = flags_in_messages(command)
    for name, settings in reversed(DESTINATION_FLAGS.items()):
        command = click.option(flag_for(name), name, **settings)(command)
    return command


@usage_errors()
def open_sink(dest: str, table: str | None = None, *, json_text: bool = True, **options: Any) -> Sink[Any]:
    """The sink that `dest` names, not yet connected.

    Its attribute `destination` holds the arguments that open it again, for `forebay dead retry`.

    Args:
        json_text: False for rows read from JSON, in which a string is never the text of another JSON value.
        options: For the sink's constructor, such as `key` and `on_conflict`. Empty ones are left out.
    """
    options = {name: value for name, value in options.items() if value not in (None, (), [])}
    if "://" in dest:
        sink = _from_url(dest, table, json_text, options)
    elif _IMPORTABLE.fullmatch(dest) and not dest.startswith(("sqlite:", "jsonl:")):
        options.pop("types", None)
        sink = _from_module(dest, {**options, "table": table} if table else options)
    else:
        # DEST is not repeated: a mistyped URL may hold a password.
        raise click.UsageError(
            "DEST is neither a URL nor module:function; "
            "give one such as sqlite:///events.db, jsonl:///out.jsonl or myapp:save"
        )
    set_destination(sink, {"dest": dest, "table": table, **options})
    return sink


def import_object(name: str) -> Any:
    """What `module:name` stands for, found in the current folder or on the Python path."""
    keep_stdout_for_json()
    # A console script has its own folder on the path, where `python -m` has the current one.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        if os.environ.get("DJANGO_SETTINGS_MODULE") and find_spec("django"):
            import_module("django").setup()
        return pkgutil.resolve_name(name)
    except SystemExit:
        raise click.UsageError(
            f'importing {name} ends the program; put what runs it under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        cause = safe(f"{type(error).__name__}: {error}")
        if ".py:" in name:
            cause += f"; write {name.replace('.py:', ':')}"
        raise click.UsageError(f"cannot load {name} from this folder or the Python path: {cause}") from None


def _from_url(url: str, table: str | None, json_text: bool, options: dict[str, Any]) -> Sink[Any]:
    """Adds to `options` those that the commands give this kind of sink by default."""
    from forebay.sinks.urls import from_url, kind_of

    kind = kind_of(url)
    if not json_text and "json_text" in kind.options():
        options["json_text"] = False
    if "types" not in kind.options():
        options.pop("types", None)  # --type still says how to read the cells of a CSV
    if kind.creates and not options.keys() & {"extra", "extra_column"}:
        options.setdefault("create", True)
    if not table:
        from forebay.sources.brokers.urls import parse

        with suppress(ValueError):  # A broker's URL may be spelt as for SOURCE, with the name at its end.
            _, url, table, _ = parse(url)
    return from_url(url, table, **options)


def _from_module(dest: str, options: dict[str, Any]) -> Sink[Any]:
    found = import_object(dest)
    if isinstance(found, type) and hasattr(found, "_meta"):
        from forebay.integrations.django import DjangoModel

        return DjangoModel(found, **options)
    if options:
        raise click.UsageError(f"{flag_for(next(iter(options)))} means nothing to a function; leave it out")
    sink: Sink[Any] = found.sink if isinstance(found, Batcher | AsyncBatcher) else found
    if isinstance(sink, type) or not takes_one_argument(sink):
        raise click.UsageError(f"{dest} is not a sink; name a function or object that takes a list of rows")
    Batcher(sink, handle_sigterm=False)  # only to check the sink; a new batcher starts no thread
    return sink
