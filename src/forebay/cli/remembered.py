"""Fills in what `dead retry` and `spool drain` were not told, from what the dead-letter store remembers."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple

import click

from forebay.cli.destination import open_sink
from forebay.cli.output import say
from forebay.errors import StorageError
from forebay.model.batch import Sink
from forebay.model.traits import SinkTraits
from forebay.storage.letters.destination import Destination, without_password
from forebay.storage.letters.store import Filter, LetterStore

# Giving a flag also drops these remembered flags, since a sink would refuse them together.
_REPLACES = {
    "on_conflict": ("add", "newer", "delete"),
    "create": ("extra", "extra_column"),
    "extra": ("create", "extra_column"),
    "extra_column": ("create", "extra"),
}


class RetryTarget(NamedTuple):
    """`lacks_password` means that the batcher's URL had one, and the remembered URL is being used."""

    sink: Sink[Any]
    dest: str
    batch_size: int | None
    lacks_password: bool


def open_retry_target(
    store: LetterStore, only: Filter, dest: str | None, flags: dict[str, Any]
) -> RetryTarget:
    """The remembered options apply unless `dest` and --table name another destination."""
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    stored = store.destination()
    if dest is None:
        stored = _usable(store, only, stored)
        assert stored.dest is not None
        options = _merged(stored, given)
        table = f", table {options['table']}" if options.get("table") else ""
        say(f"Retrying into {stored.dest}{table}.")
        return RetryTarget(
            open_sink(stored.dest, **options), stored.dest, stored.batch_size, stored.had_secret
        )
    given["json_text"] = _json_text(stored)
    if (
        stored is None
        or stored.dest not in (None, without_password(dest))
        or _has_earlier(store, only, stored)
    ):
        return RetryTarget(open_sink(dest, **given), dest, None, False)
    same_table = given.get("table") in (None, stored.options.get("table"))
    options = _merged(stored, given) if stored.dest is not None and same_table else given
    return RetryTarget(open_sink(dest, **options), dest, stored.batch_size, False)


def open_drain_target(store: LetterStore, dest: str, flags: dict[str, Any]) -> Sink[Any]:
    stored = None
    with contextlib.suppress(StorageError):  # A store that is damaged must not keep the spool from draining.
        stored = store.destination()
    return open_sink(dest, json_text=_json_text(stored), **flags)


def _json_text(stored: Destination | None) -> bool:
    """False for rows that `pipe` read. It says what their strings mean, so it holds for any destination."""
    return stored is None or bool(stored.options.get("json_text", True))


def _has_earlier(store: LetterStore, only: Filter, stored: Destination) -> bool:
    """Whether some of the chosen letters were bound for the destination before `stored`."""
    oldest = next(store.previews(**only), None)
    return oldest is not None and (oldest.id or 0) < stored.first_id


def _usable(store: LetterStore, only: Filter, stored: Destination | None) -> Destination:
    """`stored`, if it leads where the letters were bound. Its folder and environment are restored."""
    if stored is None or not (stored.dest or stored.had_secret):
        why = "these letters do not record where they were bound"
    elif stored.dest is None:
        why = "the URL that these letters were bound for may hold a secret, so it was not stored"
    elif stored.folder != os.path.realpath(store.table.file.parent):
        why = f"these letters were bound for {stored.dest}, but their folder has been moved or copied since"
    elif _has_earlier(store, only, stored):
        why = (
            f"the letters before #{stored.first_id} were bound for another destination than {stored.dest}, "
            "so choose some by id or with --since"
        )
    else:
        _restore_cwd_and_environment(stored)
        if (name := SinkTraits.of(open_sink(stored.dest, **stored.options)).name) == stored.name:
            return stored
        why = f"these letters were bound for {stored.name}, but {stored.dest} now leads to {name}"
    raise click.UsageError(f"{why}; name the destination with --to, as a URL or module:name")


def _restore_cwd_and_environment(stored: Destination) -> None:
    if stored.cwd and os.path.isdir(stored.cwd):
        click.get_current_context().with_resource(contextlib.chdir(stored.cwd))
    for name, value in stored.environment.items():
        os.environ.setdefault(name, value)


def _merged(stored: Destination, given: dict[str, Any]) -> dict[str, Any]:
    changed = [name for name, value in given.items() if value != stored.options.get(name)]
    replaced = {other for name in changed for other in _REPLACES.get(name, ())}
    return {name: value for name, value in stored.options.items() if name not in replaced} | given
