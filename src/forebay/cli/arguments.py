"""The SOURCE arguments of `pipe`, and the flags that say how they are read."""

from __future__ import annotations

import codecs
import csv
import glob
import os
import stat
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import click

from forebay.cli.file_input import FileInput
from forebay.cli.flags import flag_for
from forebay.cli.inputs import BrokerInput, Input, StreamInput
from forebay.cli.inquiry import TableInquiry
from forebay.cli.output import safe
from forebay.sources.files.cells.columns import CellOptions, Columns
from forebay.sources.files.formats import FORMATS
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.formats.header import LayoutOptions
from forebay.sources.files.listing import is_pattern
from forebay.sources.files.options import FileOptions
from forebay.values import Kind, Spelling

F = TypeVar("F", bound=Callable[..., Any])


def _encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        "x".encode(name or "utf-8")
    except LookupError:
        raise click.BadParameter("it is not a text encoding; give one such as cp1252 or utf-16") from None
    return None if not name or codecs.lookup(name).name in ("utf-8", "utf-8-sig") else name


def _delimiter(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    text = "\t" if text in ("tab", r"\t") else text
    if text is not None and (len(text) != 1 or text in '"\r\n'):
        raise click.BadParameter("give one character, such as ';', or the word tab")
    return text


def _column_names(_context: click.Context, _option: click.Parameter, text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = [name.strip() for name in next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))]
    if not (names and all(names)) or len({name.casefold() for name in names}) < len(names):
        raise click.BadParameter("give each column a different name, as in id,name,price")
    return names


def _records(_context: click.Context, _option: click.Parameter, keys: str | None) -> str | None:
    if keys == "":
        raise click.BadParameter("give a key, such as data or result.items")
    return keys


# By the name that `read_options` takes. A flag that is left out is None.
TEXT_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "format": (
        "--format",
        {
            "type": click.Choice(list(FORMATS)),
            "help": "The input's format.  [default: by its name, or jsonl]",
        },
    ),
    "encoding": (
        "--encoding",
        {"metavar": "NAME", "callback": _encoding, "help": "The input's encoding.  [default: utf-8]"},
    ),
    "records": (
        "--records",
        {
            "metavar": "KEY",
            "callback": _records,
            "help": "The rows are the array under this key of a JSON object. Dots go deeper.",
        },
    ),
    "delimiter": (
        "--delimiter",
        {"metavar": "CHAR", "callback": _delimiter, "help": "What separates the cells of a CSV, or tab."},
    ),
    "header_line": (
        "--header-line",
        {
            "type": click.IntRange(1),
            "metavar": "N",
            "help": "The line of a CSV that has its header, or else its first row.",
        },
    ),
    "no_header": ("--no-header", {"is_flag": True, "help": "The first row of a CSV is data."}),
    "columns": (
        "--columns",
        {
            "metavar": "A,B,C",
            "callback": _column_names,
            "help": "The names of a CSV's columns.  [default: its header; with --no-header, the table's]",
        },
    ),
    "decimal_comma": (
        "--decimal-comma/--decimal-point",
        {"help": "Whether 1,234 in a CSV is 1.234 or 1234."},
    ),
    "day_first": (
        "--day-first/--month-first",
        {"help": "Whether 01/02/2026 in a CSV is in February or January."},
    ),
    "nulls": (
        "--null",
        {
            "metavar": "TEXT",
            "multiple": True,
            "callback": lambda _context, _option, texts: texts or None,
            "help": "A cell that means NULL, as an empty one does. Repeatable.  [default: \\N in a TSV]",
        },
    ),
    "keep_empty": (
        "--keep-empty",
        {"is_flag": True, "help": 'Read "" in a CSV as empty text. Only a cell with no quotes can be NULL.'},
    ),
}


def text_flags(command: F) -> F:
    for name, (flag, settings) in reversed(TEXT_FLAGS.items()):
        command = click.option(flag, name, default=None, **settings)(command)
    return command


def read_options(
    table: TableInquiry,
    *,
    mapped: bool,
    types: dict[str, Kind] | None,
    delete: str | None,
    decimal_comma: bool | None,
    day_first: bool | None,
    nulls: tuple[str, ...] | None,
    keep_empty: bool | None,
    **flags: Any,
) -> ReadOptions:
    """The options for `TEXT_FLAGS`. If the rows are `mapped`, headers need not be the table's columns."""
    layout = {each.name: value for each in fields(LayoutOptions) if (value := flags.pop(each.name))}
    if flags["records"] and flags["format"] not in (None, "json", "jsonl"):
        raise click.UsageError(f"--records is for JSON, not --format {flags['format']}; leave one out")
    spelling = Spelling(
        mark=None if decimal_comma is None else "," if decimal_comma else ".",
        order=None if day_first is None else "day" if day_first else "month",
    )
    makes_columns = table.makes_columns and not mapped
    columns = Columns(
        CellOptions(
            spelling=spelling,
            types=types or {},
            delete=None if mapped else delete,
            nulls=nulls or (),
            keep_empty=bool(keep_empty),
        ),
        table=dict if mapped else table.column_types,
        declare=table.expect_columns if makes_columns else None,
        make_table=table.make_table if makes_columns else None,
        typed=table.has_typed_columns and not mapped,
        exact=not (table.untyped_columns or table.is_function),
    )
    return ReadOptions(columns=columns, layout=LayoutOptions(**layout), **flags)


def choose_input(sources: Sequence[str], options: FileOptions, *, group: str | None) -> Input:
    """The input that the SOURCE arguments name. Nothing is opened."""
    if len(sources) > 1 and any("://" in source or source == "-" for source in sources):
        raise click.UsageError("only files can be one of several SOURCE arguments, and DEST comes last")
    if "://" in sources[0]:
        found: Input = BrokerInput(sources[0], group)
    elif group:
        raise click.UsageError("--group is for a broker's URL; leave it out")
    elif sources[0] != "-" and all([_names_files(source, options.follow) for source in sources]):  # noqa: C419
        return FileInput(sources, options)
    elif len(sources) > 1:
        raise click.UsageError("a FIFO or device cannot be one of several SOURCE arguments; give it alone")
    else:
        found = StreamInput(sources[0])
    if given := [name for name, value in vars(options).items() if value]:
        raise click.UsageError(f"{flag_for(given[0])} is for a file; leave it out")
    return found


def _names_files(source: str, follow: bool) -> bool:
    """False for a FIFO or a device."""
    if is_pattern(source):
        if not (follow or next(glob.iglob(source, recursive=True), None)):
            raise click.UsageError(safe(f"cannot read {source}: no file has that name or matches it"))
        return True
    try:
        mode = os.stat(source).st_mode
    except OSError as error:
        if follow and isinstance(error, FileNotFoundError):
            return True
        raise click.UsageError(safe(f"cannot read {source}: {error.strerror}")) from None
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode)
