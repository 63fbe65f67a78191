"""What a dead-letter store remembers of where its letters were bound, so that a retry needs no arguments.

No credential is stored: see `URL.storable`.
"""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple

from forebay.model.traits import SinkTraits
from forebay.model.url import URL

_FILE_URL = re.compile(r"(sqlite|jsonl|file)(\+\w+)?:///", re.IGNORECASE)
_ENVIRONMENT = ("DJANGO_SETTINGS_MODULE",)


class Destination(NamedTuple):
    """How to build a batcher's sink again.

    Attributes:
        dest: A URL or `module:name`. None if the sink has none, or if it cannot be stored safely.
        options: The other arguments of the command line's `open_sink`.
        had_secret: A password was taken out of `dest`, or `dest` was left out.
        cwd, environment: What relative paths and imports were resolved with.
        folder: Where the store was. If it has been moved or copied since, the rest may no longer hold.
        name: The sink's. One that is built again under another name would write somewhere else.
        first_id: Letters with a lower id were bound for another destination.
    """

    dest: str | None
    options: dict[str, Any]
    batch_size: int
    had_secret: bool = False
    cwd: str | None = None
    environment: dict[str, str] = {}  # noqa: RUF012 - never changed
    folder: str | None = None
    name: str | None = None
    first_id: int = 0

    @classmethod
    def of(cls, sink: SinkTraits, batch_size: int) -> Destination:
        """From the sink's `destination`, which holds the arguments of `open_sink`."""
        given = sink.destination
        if given is None or not isinstance(given.get("dest"), str):
            return cls(None, {}, batch_size)
        options = {name: value for name, value in given.items() if name not in ("dest", "password")}
        dest, cwd = without_password(given["dest"]), None
        with suppress(OSError):
            cwd = os.getcwd()
        environment = {name: os.environ[name] for name in _ENVIRONMENT if name in os.environ}
        had_secret = dest != given["dest"] or bool(given.get("password"))
        return cls(dest, options, batch_size, had_secret, cwd, environment, name=sink.name)

    @classmethod
    def loads(cls, text: str) -> Destination:
        return cls(**json.loads(text))

    def replacing(self, earlier: Destination, next_id: int) -> Destination:
        """As it should be stored in place of `earlier`, when the next letter will get `next_id`."""
        return self._replace(first_id=earlier.first_id if self._target() == earlier._target() else next_id)

    def _target(self) -> tuple[object, ...]:
        """What must match for a letter of one to be retried into the other. `add` changes what rows mean."""
        is_url = "://" in (self.dest or "")
        return self.name, is_url or (self.dest, self.cwd), list(self.options.get("add") or ())

    def dumps(self) -> str:
        try:
            return json.dumps(self._asdict())
        except (TypeError, ValueError):  # An option is a function or an object.
            return self._replace(dest=None, options={}).dumps()


def without_password(dest: str) -> str | None:
    """`dest` as it may be stored, or None if it may not be."""
    if "://" not in dest or _FILE_URL.match(dest):
        return dest
    try:
        return URL(dest).storable()
    except ValueError:
        return None
