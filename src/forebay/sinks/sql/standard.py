"""SQL that SQLite and PostgreSQL spell alike."""

from __future__ import annotations

from collections.abc import Sequence

from forebay.sinks.sql.table import quoted
from forebay.sinks.sql.target import Target


def conflict_clause(target: Target, given: Sequence[str]) -> str:
    """The end of an INSERT of the quoted columns `given`. It passes over conflicts, but not bad values."""
    if target.on_conflict == "error":
        return ""
    key = [quoted(name) for name in target.key]
    on = f" ON CONFLICT ({', '.join(key)})" if key else " ON CONFLICT"
    changes = [f"{name} = excluded.{name}" for name in given if name not in key]
    if target.on_conflict == "ignore" or not changes:
        return f"{on} DO NOTHING"
    return f"{on} DO UPDATE SET {', '.join(changes)}"
