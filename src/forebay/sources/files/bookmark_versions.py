"""Makes the tables of `bookmark_store`, and brings those of earlier releases up to date."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

from forebay.sources.files.listing import is_named_as_log

VERSION = 3

_Run: TypeAlias = Callable[..., list[Any]]


def upgrade(run: _Run, from_dir: Callable[[str], str]) -> None:
    """`run` runs a statement in the caller's transaction. `from_dir` makes a path relative to the dir."""
    tables = {name for (name,) in run("SELECT name FROM sqlite_master")}
    if "contents" not in tables:
        run("CREATE TABLE contents (stream TEXT PRIMARY KEY, first_record TEXT, state TEXT)")
        run("CREATE INDEX contents_by_first_record ON contents (first_record)")
        run("CREATE TABLE paths (path BLOB PRIMARY KEY, from_dir BLOB, state TEXT)")
        run("CREATE INDEX paths_by_from_dir ON paths (from_dir)")
    run("CREATE TABLE texts (digest TEXT, stream TEXT, PRIMARY KEY (digest, stream)) WITHOUT ROWID")
    run("CREATE INDEX contents_by_inode ON contents (json_extract(state, '$.inode'))")
    if "bookmarks" in tables:
        _from_1_to_2(run)
    _from_2_to_3(run, from_dir)
    run(f"PRAGMA user_version = {VERSION}")


def _from_1_to_2(run: _Run) -> None:
    """Version 1 had one table, with a row for each content."""
    streams: dict[bytes, list[str]] = {}
    for stream, path, from_dir, _, text in run("SELECT * FROM bookmarks ORDER BY rowid"):
        old = json.loads(text)
        offset, number, *_ = old["settled"]
        mark = {name: old[name] for name in ("seen", "digest", "inode", "modified", "settled")}
        mark |= {"path": os.fsdecode(path), "torn": old["torn_line"], "written": number > 0}
        mark |= {"in_ledger": number > 0, "signature": [] if offset >= old["seen"] else None}
        run("INSERT INTO contents VALUES (?, ?, ?)", stream, old["first_line"], json.dumps(mark))
        streams.setdefault(path, []).append(stream)
        signature = [old["inode"], old["seen"], old["modified"], 0]
        visit = {"streams": streams[path], "location": os.fsdecode(path), "signature": signature}
        run("REPLACE INTO paths VALUES (?, ?, ?)", path, from_dir, json.dumps(visit))
    run("DROP TABLE bookmarks")


def _from_2_to_3(run: _Run, from_dir: Callable[[str], str]) -> None:
    """Version 2 knew a file by its text alone, so only its visits say which files had that text."""
    visits: dict[str, dict[str, Any]] = {}
    holders: dict[str, list[str]] = {}
    folders: dict[str, str] = {}
    for stored, relative, text in run("SELECT * FROM paths"):
        visits[path := os.fsdecode(stored)] = visit = json.loads(text)
        visit.pop("grew", None)
        holders.setdefault(visit["streams"][-1], []).append(path)
        folders[os.path.dirname(path)] = os.path.dirname(os.fsdecode(relative))

    def save(stream: str, first_record: str, mark: dict[str, Any], signature: list[int] | None) -> None:
        folder, name = os.path.split(mark["path"])
        mark["from_dir"] = (
            os.path.join(folders[folder], name) if folder in folders else from_dir(mark["path"])
        )
        if signature:
            mark["inode"], _, mark["last_modified"], _ = signature
        run("REPLACE INTO contents VALUES (?, ?, ?)", stream, first_record, json.dumps(mark))

    for order, (stream, first_record, text) in enumerate(run("SELECT * FROM contents ORDER BY rowid"), 1):
        mark = json.loads(text)
        signatures = {path: visits[path]["signature"] for path in holders.get(stream, ())}
        own = signatures.get(mark["path"]) or mark["signature"]
        if mark["signature"] is not None:
            run("INSERT INTO texts VALUES (?, ?)", mark["digest"], stream)
        # A copy shared the bookmark of its original. It gets its own, as it would from --skip-copies.
        for path, signature in signatures.items() if own and mark["settled"][0] >= mark["seen"] else ():
            is_copy = signature[0] != own[0] and signature[1] == own[1] >= mark["seen"]
            if is_copy and not is_named_as_log(path) and len(visits[path]["streams"]) == 1:
                visits[path]["streams"] = [copy := f"file-{uuid.uuid4().hex}"]
                skipped = {"path": path, "skipped": True, "first_put": 0, "written": False, "torn": None}
                save(copy, first_record, mark | skipped, signature)
        save(stream, first_record, mark | {"first_put": order}, own)
    for path, visit in visits.items():
        run("UPDATE paths SET state = ? WHERE path = ?", json.dumps(visit), os.fsencode(path))
