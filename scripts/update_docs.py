"""Writes the manual's tables of options, figures and flags from their declarations. Run it with `make docs`.

A page asks for a table with a line such as `<!-- generated: options -->`. The table follows it directly.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

import click

from forebay.cli import main
from forebay.model.options import Options
from forebay.model.stats import Stats

DOCS = Path(__file__).parent.parent / "docs"
GENERATED = re.compile(r"^(<!-- generated: (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)
OPTION_HELP = {option.name: option.metadata["help"] for option in fields(Options)}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines) + "\n"


def options_table() -> str:
    rows = (
        [f"`{option.name}`", option.metadata["shown"] or f"`{option.default!r}`", option.metadata["help"]]
        for option in fields(Options)
    )
    return table(["option", "default", "meaning"], rows)


def stats_table() -> str:
    return table(["field", "meaning"], ([f"`{each.name}`", each.metadata["help"]] for each in fields(Stats)))


def commands(group: click.Group = main, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    """Each command that can be run, under a name such as `dead retry`."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")
        elif command is not None:
            yield prefix + name, command


def flags(name: str) -> Iterator[tuple[click.Option, str, str]]:
    """Each flag of a command, with its spelling and its help."""
    command = dict(commands())[name]
    for flag in command.params:
        if isinstance(flag, click.Option):
            spelling, _ = flag.get_help_record(click.Context(command)) or ("", "")
            yield flag, f"`{spelling}`", re.sub(r" +\[default: (.*)\]", r" Default: \1.", flag.help or "")


def flags_table(subject: str) -> str:
    """For `a, b`, the flags that those commands share. For `a, b except c`, less those that `c` has too."""
    wanted, _, others = subject.partition(" except ")
    first, *rest = wanted.split(", ")

    def described(name: str) -> set[tuple[str, str]]:
        return {(spelling, text) for _, spelling, text in flags(name)}

    chosen = described(first).intersection(*map(described, rest))
    chosen = chosen.difference(*map(described, filter(None, others.split(", "))))
    rows, batcher_flags = [], []
    for flag, spelling, text in flags(first):
        if (spelling, text) not in chosen:
            continue
        if flag.name in OPTION_HELP and text.startswith(OPTION_HELP[flag.name]):
            batcher_flags.append(f"`{flag.opts[0]}`")
        else:
            rows.append([spelling, text])
    if batcher_flags:
        rows.append([", ".join(batcher_flags), "The batcher's [options](options.md)."])
    return table(["flag", "meaning"], rows)


def updated(text: str) -> str:
    """A page with each of its generated tables written afresh."""

    def write(found: re.Match[str]) -> str:
        marker, subject = found.groups()
        records = {"options": options_table, "stats": stats_table}
        return marker + (records[subject]() if subject in records else flags_table(subject))

    return GENERATED.sub(write, text)


if __name__ == "__main__":
    for page in DOCS.rglob("*.md"):
        page.write_text(updated(page.read_text("utf-8")), "utf-8")
