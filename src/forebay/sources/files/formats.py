"""Recognises input that is not JSON Lines, which gets one message instead of a dead letter per line."""

from __future__ import annotations

import re
from codecs import BOM_UTF8

from jiter import from_json

from forebay.errors import ForebayError

HEAD_BYTES = 2**20
"""How much of the input is enough to judge it."""

_SIGNATURES = {
    rb"\x1f\x8b": "is compressed with gzip; pipe it through gzip -dc",
    rb"BZh\d1AY&SY": "is compressed with bzip2; pipe it through bzip2 -dc",
    rb"\xfd7zXZ": "is compressed with xz; pipe it through xz -dc",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd; pipe it through zstd -dc",
    rb"PK\x03\x04": "is a zip archive or a spreadsheet; unpack it, or export it as JSON Lines",
    rb"PAR1\x15": "is a Parquet file; export it as JSON Lines",
    rb"SQLite format 3\0": "is a SQLite database; give the JSON Lines first and the destination second",
    rb"\xff\xfe\0\0|\0\0\xfe\xff|\0{0,3}(?:[ -~]\0\0\0){2}": "is UTF-32; convert it to UTF-8 with iconv",
    rb"\xff\xfe|\xfe\xff|\0?(?:[\t-~]\0){3}": "is UTF-16; convert it with iconv -f UTF-16 -t UTF-8",
}
_MANY_LINES = 10


class InputError(ForebayError):
    """The input cannot be read as JSON Lines. The message names the cause and the way out."""


def check_format(name: str, head: bytes, *, whole: bool) -> None:
    """Refuse `head`, the start of the input or the `whole` of it, if it is plainly something else."""
    if fault := _signature(head) or _layout(head.removeprefix(BOM_UTF8).strip(), whole):
        raise InputError(f"{name} {fault}")


def can_judge(head: bytes) -> bool:
    """Whether more input could not change what `check_format` says, so a slow pipe need not wait for it."""
    if len(head) >= HEAD_BYTES or _signature(head):
        return True
    lines = head.removeprefix(BOM_UTF8).rpartition(b"\n")[0].strip()
    return _has_rows(lines, whole=False)


def _signature(head: bytes) -> str | None:
    return next((fault for start, fault in _SIGNATURES.items() if re.match(start, head)), None)


def _layout(text: bytes, whole: bool) -> str | None:
    if _has_rows(text, whole):
        return None
    lines = text.splitlines()
    if len(lines) > 1 and b"\n" not in text and _is_object(lines[0]):
        return r"has lines that end in CR alone; pipe it through tr '\r' '\n'"
    if text.startswith(b"[") and _is_document(text, whole):
        return "is a JSON array, not JSON Lines; pipe it through jq -c '.[]'"
    if len(lines) > 1 and text.startswith(b"{") and _is_document(text, whole):
        return "is JSON spread over several lines, not JSON Lines; pipe it through jq -c ."
    if len(lines) < 2 or any(line.lstrip().startswith(b"{") for line in lines):
        return None
    if any(all(mark in line for line in lines[-3:-1] + lines[1:2] if line) for mark in b",;\t|"):
        return "looks like CSV, not JSON Lines; convert it to one JSON object a line"
    if len(lines) >= _MANY_LINES:
        return "is not JSON Lines: no line at its start is a JSON object"
    return None


def _has_rows(text: bytes, whole: bool) -> bool:
    """Whether some line is an object in its own right, and not a part of a larger document."""
    first, _, rest = text.partition(b"\n")
    if _is_object(first):
        return True
    if first.rstrip() in (b"[", b"{") and rest[:1] in (b" ", b"\t") and _is_document(text, whole):
        return False
    return any(map(_is_object, rest.split(b"\n"))) and _fault(text) not in ("", None if whole else "EOF")


def _is_object(line: bytes) -> bool:
    return line.lstrip().startswith(b"{") and not _fault(line)


def _is_document(text: bytes, whole: bool) -> bool:
    """Whether `text` starts with one JSON value, or could be the start of one."""
    return _fault(text) in ("", "trailing characters", None if whole else "EOF")


def _fault(text: bytes) -> str:
    try:
        from_json(text)
    except ValueError as error:
        return "EOF" if str(error).startswith("EOF") else str(error).rpartition(" at line ")[0] or "other"
    return ""
