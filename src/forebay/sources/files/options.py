"""The flags of `pipe` that apply only to regular files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Each field has the name of its flag."""

    follow: bool = False
    from_start: bool = False
    reload: Sequence[str] = ()
    skip_copies: bool = False
    source_column: str | None = None
