"""`forebay top`: a live view of every process on a `dir`."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from forebay.cli.output import command_line, count, json_option, out, print_json, safe
from forebay.cli.overview import SILENT_SECONDS, Monitor, Overview, ProcessStatus, diagnose, duration, rate
from forebay.cli.stores import file_errors

REFRESH_SECONDS = 0.5
POLL_SECONDS = 0.1

_HEALTH_STYLES = {"ok": "green", "retrying": "yellow", "stalled": "red", "broken": "red", "frozen": "red"}
_COLUMNS = ("queued", "in\nflight", "on\ndisk", "in/s", "out/s", "oldest", "blocked", "dead")
_JSON_TOTALS = ("queued", "in_flight", "blocked_producers", "suspects", "out_of_order")


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--once", is_flag=True, help="Print one view and end, as when the output is not a terminal.")
@json_option
def top(folder: Path, once: bool, as_json: bool) -> None:
    """Watch where the items in DIR are, and what holds them up.

    It shows every process whose batcher has DIR as its dir, until Ctrl-C.

    \b
    Examples:
      forebay top ./spool
      forebay top ./spool --json | jq .oldest_age
    """
    with file_errors():
        monitor = Monitor(folder)
        if as_json:
            print_json(_as_json(_with_rates(monitor)))
        elif once or not out.is_terminal:
            out.print(render(_with_rates(monitor)), crop=False)
        else:
            with suppress(KeyboardInterrupt), Live(console=out, auto_refresh=False) as live:
                while True:
                    live.update(render(monitor.read()), refresh=True)
                    time.sleep(REFRESH_SECONDS)


def _with_rates(monitor: Monitor) -> Overview:
    """Read until each process has reported twice, or has shown that it has nothing new to report."""
    view, deadline = monitor.read(), time.monotonic() + SILENT_SECONDS
    first = {process.status.time for process in view.processes}
    while time.monotonic() < deadline and any(
        process.status.time in first and process.silent_for < SILENT_SECONDS for process in view.processes
    ):
        time.sleep(POLL_SECONDS)
        view = monitor.read()
    return view


def render(view: Overview) -> Group:
    """The sentence comes first, so that a short terminal cuts off only the table."""
    sentence, style = diagnose(view)
    lines: list[Text | Table] = [
        Text.assemble((safe(view.name or "(no name)", 200), "bold"), f" in {safe(view.folder)}"),
        Text(safe(sentence), style),
    ]
    if view.processes:
        lines.append(_table(view))
    if suspects := view.total("suspects"):
        held = f"{count(suspects, 'item')} held, to find out whether the item or the sink is at fault"
        lines.append(Text(f"Suspects: {held}", "yellow"))
    for process in view.processes:
        if holding := process.stats.holding:
            lines.append(Text(f"Holding (pid {safe(process.status.pid)}): {safe(holding, 600)}", "yellow"))
    if early := view.total("out_of_order"):
        lines.append(Text(f"Out of order: {count(early, 'item')} written early, to test the sink", "yellow"))
    if view.dead_letters:
        listing = command_line("dead", "list", view.folder)
        lines.append(Text(safe(f"{count(view.dead_letters, 'dead letter')} stored: {listing}"), "yellow"))
    errors: dict[str, list[str]] = {}
    for process in view.processes:
        if error := process.stats.error_summary:
            errors.setdefault(safe(error, 300), []).append(safe(process.status.pid))
    lines += [Text(f"Last error (pid {', '.join(pids)}): {error}") for error, pids in errors.items()]
    return Group(*lines)


def _table(view: Overview) -> Table:
    table = Table("pid", "health", box=box.SIMPLE_HEAD, padding=0, min_width=min(out.width, 88))
    for heading in _COLUMNS:
        table.add_column(heading, justify="right", overflow="fold")
    many_hosts = len({process.status.host for process in view.processes}) > 1
    for process in view.processes:
        status, health = process.status, _health(process)
        who = safe(f"{status.host}:{status.pid}" if many_hosts else status.pid)
        table.add_row(
            Text(who), Text(safe(health), _HEALTH_STYLES.get(health, "")), *_cells(view.of([process]))
        )
    if len(view.processes) > 1:
        table.add_row("all", "", *_cells(view), style="bold")
    return table


def _cells(view: Overview) -> list[str]:
    return [
        *(f"{view.total(field):,}" for field in ("queued", "in_flight", "on_disk")),
        rate(view.rates.accepted),
        rate(view.rates.written),
        duration(view.oldest_age) if view.total("pending") else "-",
        *(f"{view.total(field):,}" for field in ("blocked_producers", "dead")),
    ]


def _health(process: ProcessStatus) -> str:
    return "frozen" if process.frozen else process.stats.health


def _as_json(view: Overview) -> dict[str, Any]:
    return {
        "name": view.name,
        "diagnosis": diagnose(view).sentence,
        **{field: view.total(field) for field in _JSON_TOTALS},
        **{field: view.total(field) + view.left_behind for field in ("on_disk", "pending")},
        "left_behind": view.left_behind,
        "oldest_age": view.oldest_age,
        "dead_letters": view.dead_letters,
        "rates": view.rates._asdict(),
        "processes": [
            {
                "host": process.status.host,
                "pid": process.status.pid,
                "time": process.status.time,
                "frozen": process.frozen,
                "rates": process.rates._asdict(),
                **asdict(process.stats),
                "last_error": process.stats.error_summary,
            }
            for process in view.processes
        ],
    }
