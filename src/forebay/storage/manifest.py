"""`forebay.json`, which records whose `dir` this is, so that items cannot reach the wrong destination.

Each part's name repeats a hash of the owner's name, called its check. So a damaged manifest can be written
again, but only by the batcher that made the parts.

Format 1 named an HTTP sink by its URL, whose path can be a secret. Such a name is hidden as it is read, and
replaced when the folder is migrated. Migrating rewrites only this file: segments are the same in all formats.
"""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from typing import NamedTuple

from forebay.errors import StorageError
from forebay.model.spelling import spell
from forebay.model.url import URL
from forebay.storage import status
from forebay.storage.layout import NEW, VERSION, Layout, log
from forebay.storage.moves import moved_together


class Owner(NamedTuple):
    """The batcher that a `dir` belongs to.

    Attributes:
        former_checks: Those of the parts that it made under an earlier name or format.
        folder: Where the `dir` was at first.
    """

    name: str
    former_checks: frozenset[str]
    folder: str
    version: int = VERSION

    @property
    def check(self) -> str:
        return check_of(self.name)

    @property
    def checks(self) -> frozenset[str]:
        return self.former_checks | {self.check}


def check_of(name: str, version: int = VERSION) -> str:
    return hashlib.sha256(f"{version}:{name}".encode(errors="surrogatepass")).hexdigest()[:16]


def read_owner(layout: Layout) -> Owner | None:
    """None if the manifest is missing or damaged."""
    try:
        found = json.loads(layout.disk.read(layout.manifest))
        version, name, check = int(found["format"]), str(found["name"]), found.get("check")
        former_checks = frozenset(map(str, found.get("former_checks", ())))
    except (FileNotFoundError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    folder = str(found.get("folder"))
    if version == 1 and check == check_of(name, 1):
        return Owner(_without_secret(name), frozenset({check}), folder, 1)
    for actual in range(2, VERSION + 1):
        if check == check_of(name, actual):  # whatever `format` says, since that may be what is damaged
            return Owner(name, (former_checks | {check}) - {check_of(name)}, folder, actual)
    if version > VERSION and check != check_of(name, 1):
        raise StorageError(f"{layout.folder} has format {version}, from a newer release; upgrade forebay")
    return None


def claim(layout: Layout, name: str, former_name: str | None = None) -> Owner:
    """What the manifest should say once the batcher `name` uses the folder. Nothing is written.

    Raises:
        StorageError: The folder is another batcher's.
    """
    names = (name, former_name or name)
    earlier_checks = {check_of(each, version) for each in names for version in range(1, VERSION)}
    owner = read_owner(layout)
    if owner is None:
        found = frozenset(part.check for part in layout.parts()) - {check_of(name)}
        if not found <= earlier_checks:
            raise StorageError(
                f"{layout.folder} holds the items of a batcher that is not named {name!r}; "
                "give each batcher a dir of its own"
            )
        return Owner(name, found, layout.folder)
    if owner.name == name:
        return owner._replace(version=VERSION)
    if owner.name in map(_without_secret, names):
        return Owner(name, owner.checks, owner.folder)
    if any(moved_together(owner.name, owner.folder, each, layout.folder) for each in names):
        return owner._replace(version=VERSION)
    raise StorageError(
        f"{layout.folder} belongs to the batcher named {owner.name!r}, not {name!r}; give each batcher a "
        f"dir of its own or, if the destination is the same or has moved, pass "
        f"{spell(f'name={owner.name!r}')}"
    )


def write_owner(layout: Layout, name: str, former_name: str | None, scratch: str) -> None:
    """Record the batcher's `claim`, by way of a file in `scratch`, unless another gets there first."""
    disk, draft = layout.disk, f"{scratch}/forebay.json{NEW}"
    found, owner = read_owner(layout), claim(layout, name, former_name)
    if found == owner:
        return
    fields = {"format": VERSION, "name": owner.name, "check": owner.check, "folder": owner.folder}
    former = {"former_checks": sorted(owner.former_checks)} if owner.former_checks else {}
    disk.create(draft, f"{json.dumps(fields | former)}\n".encode())
    if found is not None:
        for file in layout.names(folder := f"{layout.folder}/{status.FOLDER}"):
            # Status files show the former name. A live process rewrites its own.
            disk.remove(f"{folder}/{file}")
        disk.rename(draft, layout.manifest)
        return
    try:
        disk.link(draft, layout.manifest)
    except FileExistsError:
        claim(layout, name, former_name)
        if read_owner(layout) is None:
            disk.rename(draft, layout.manifest)
            log.warning("%s was damaged, and has been written again", layout.manifest)
    with suppress(OSError):
        disk.remove(draft)


def _without_secret(name: str) -> str:
    """The URL may follow a prefix, as in the name of a log handler's batcher."""
    return re.sub(
        r"https?://.*", lambda url: URL(url[0], strict=False).name(), name, flags=re.IGNORECASE | re.DOTALL
    )
