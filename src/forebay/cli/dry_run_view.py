"""Shows the report of `pipe --dry-run`, within the width of the terminal."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

from jiter import to_json
from rich.cells import cell_len
from rich.padding import Padding
from rich.text import Text

from forebay.cli.dry_run import FileReport, Preview
from forebay.cli.output import Exit, count, out, print_json, safe, say
from forebay.sources.files.records import Row

_INDENT = 2
_GAP = "  "
_WIDEST_CELL = 24
_WIDEST_NAME = 40
_SQL_TOKEN = re.compile(r""""[^"]*"|`[^`]*`|'[^']*'|[()]|, """)


def show(report: Preview, *, as_json: bool) -> Exit:
    """Print the report, and give the status that reading these inputs would end with."""
    if as_json:
        print_json(json.loads(to_json(asdict(report), fallback=str), parse_constant=str))
    else:
        for name, file in report.files.items():
            _show_file(name, file)
        _show_columns(report.columns)
        _show_ddl(report.ddl)
    files = report.files.values()
    refused = sum(file.outcome.startswith("refused") for file in files)
    unreadable = sum(file.unreadable for file in files)
    figures = [f"{count(sum(file.rows for file in files), 'row')} read", f"{unreadable:,} unreadable"]
    figures += [f"{count(refused, 'file')} refused"] if refused else []
    say(f"Dry run: {', '.join(figures)}. Nothing was written.")
    for error in report.errors:
        say(f"Error: {error}", "red")
    return Exit.FAILED if refused or report.errors else Exit.DEAD_LETTERS if unreadable else Exit.OK


def _show_file(name: str, file: FileReport) -> None:
    out.print(safe(name), style="bold", soft_wrap=True)
    _paragraph(_layout(file.layout))
    if file.outcome.startswith("refused"):
        _paragraph(file.outcome, "red")
    elif file.rows or file.unreadable:
        _paragraph(f"would be {file.outcome}: {count(file.rows, 'row')}")
    else:
        _paragraph(
            f"would be {file.outcome}" if file.outcome.startswith("skipped") else "has no rows to load"
        )
    if file.first_rows:
        out.print()
        _show_rows(file.first_rows)
    if file.unreadable:
        out.print()
        _paragraph(f"{count(file.unreadable, 'row')} could not be read:", "yellow")
        for row in file.first_unreadable:
            _paragraph(f"{row['origin']}: {row['error']}")
            _line(_GAP + _cut(row["text"], out.width - 2 * _INDENT), "dim")
        if more := file.unreadable - len(file.first_unreadable):
            _line(f"and {more:,} more")
    out.print()


def _layout(layout: dict[str, Any]) -> str:
    parts = [layout.get("format", "")]
    if "records" in layout:
        parts.append(f"records under {layout['records']}")
    if layout.get("header"):
        delimiter = {None: "one column", "\t": "delimiter tab"}.get(layout["delimiter"])
        parts.append(delimiter or f'delimiter "{layout["delimiter"]}"')
        header = f"header on line {layout['header_line']:,}" if layout["header_line"] else "no header"
        parts.append(f"{header}: {', '.join(layout['header'])}")
    return ", ".join(parts)


def _show_rows(rows: Sequence[Row]) -> None:
    """As many columns as fit. The list of columns names the rest."""
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    room = out.width - _INDENT
    widest = max(_WIDEST_CELL, room // max(len(keys), 1) - len(_GAP))
    columns: list[list[str]] = []
    for key in keys:
        cells = [_cut(text, widest) for text in (str(key), *(_spelt(row.get(key)) for row in rows))]
        if (room := room - max(map(cell_len, cells)) - len(_GAP) * bool(columns)) < 0:
            break
        columns.append(cells)
    _show_table(columns, heading_style="bold")
    if more := len(keys) - len(columns):
        _line(f"and {count(more, 'more column')}", "dim")


def _spelt(value: object) -> str:
    """Text is in quotes, so that it can be told from a number or a NULL."""
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, dict | list | bool):
        return to_json(value, fallback=str).decode()
    return "NULL" if value is None else str(value)


def _show_columns(columns: Sequence[dict[str, str]]) -> None:
    if columns:
        out.print("Columns", style="bold")
        _show_table([[_cut(each[part], _WIDEST_NAME) for each in columns] for part in columns[0]])
        out.print()


def _show_table(columns: Sequence[Sequence[str]], heading_style: str | None = None) -> None:
    widths = [max(map(cell_len, cells)) for cells in columns]
    for index, cells in enumerate(zip(*columns, strict=True)):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        _line(_GAP.join(padded).rstrip(), None if index else heading_style)


def _show_ddl(statements: Sequence[str]) -> None:
    """A statement that is too long for a line gets a line for each column. It is never cut."""
    if statements:
        out.print("DDL", style="bold")
        for statement in statements:
            fits = cell_len(statement) + _INDENT < out.width
            for index, part in enumerate([statement + ";"] if fits else _clauses(statement + ";")):
                _line(_GAP * bool(index) + safe(part))
        out.print()


def _clauses(statement: str) -> list[str]:
    """Cut before each column of a CREATE TABLE, or after each action of an ALTER TABLE."""
    cuts, depth, outermost = [0], 0, int(statement.startswith("CREATE TABLE"))
    for token in _SQL_TOKEN.finditer(statement):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == outermost and token[0] in ("(", ", "):
            cuts.append(token.end())
    return [statement[start:end].rstrip() for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


def _cut(text: str, width: int) -> str:
    shown = Text(safe(text, width + 1))
    shown.truncate(width, overflow="ellipsis")
    return shown.plain


def _line(text: str, style: str | None = None) -> None:
    out.print(" " * _INDENT + text, style=style, soft_wrap=True)


def _paragraph(text: str, style: str = "") -> None:
    """Wrapped for a terminal, and otherwise left on one line."""
    if text and out.is_terminal:
        out.print(Padding(Text(safe(text), style), (0, 0, 0, _INDENT), expand=False))
    elif text:
        _line(safe(text))
