"""What a SQLite result code means. The `sqlite3` module raises `OperationalError` for most of them."""

from __future__ import annotations

from forebay.errors import BadItem, Broken, Refusal, SinkError, Unavailable

_GENERAL_ERROR = 1

# By extended code, or else by primary code, which is the lowest byte.
_MEANINGS: dict[int, tuple[type[SinkError], str, str]] = {
    3: (Broken, "SQLITE_PERM", "permission denied"),
    5: (Unavailable, "SQLITE_BUSY", "another connection is keeping the database locked"),
    6: (Unavailable, "SQLITE_LOCKED", "a table is locked"),
    7: (Unavailable, "SQLITE_NOMEM", "SQLite is out of memory"),
    8: (Broken, "SQLITE_READONLY", "the database is read-only"),
    9: (Unavailable, "SQLITE_INTERRUPT", "the statement was interrupted"),
    10: (Unavailable, "SQLITE_IOERR", "the disk failed to read or write"),
    11: (Broken, "SQLITE_CORRUPT", "the database is damaged"),
    13: (Unavailable, "SQLITE_FULL", "the database or its disk is full"),
    14: (Broken, "SQLITE_CANTOPEN", "the database's file cannot be opened"),
    15: (Unavailable, "SQLITE_PROTOCOL", "another connection is keeping the database locked"),
    17: (Unavailable, "SQLITE_SCHEMA", "the schema keeps changing"),
    18: (Refusal, "SQLITE_TOOBIG", "a value is too large for SQLite"),
    19: (Refusal, "SQLITE_CONSTRAINT", "a row breaks a constraint"),
    20: (Refusal, "SQLITE_MISMATCH", "a value does not fit an INTEGER PRIMARY KEY"),
    23: (Broken, "SQLITE_AUTH", "permission denied"),
    26: (Broken, "SQLITE_NOTADB", "the file is not a database"),
    275: (Refusal, "SQLITE_CONSTRAINT_CHECK", "a row fails a check"),
    787: (Refusal, "SQLITE_CONSTRAINT_FOREIGNKEY", "a row breaks a foreign key"),
    1299: (Refusal, "SQLITE_CONSTRAINT_NOTNULL", "a row has no value for a NOT NULL column"),
    1555: (BadItem, "SQLITE_CONSTRAINT_PRIMARYKEY", "a row repeats a unique key"),
    1811: (Refusal, "SQLITE_CONSTRAINT_TRIGGER", "a trigger raised an exception"),
    2067: (BadItem, "SQLITE_CONSTRAINT_UNIQUE", "a row repeats a unique key"),
    2579: (BadItem, "SQLITE_CONSTRAINT_ROWID", "a row repeats a unique key"),
    3091: (Refusal, "SQLITE_CONSTRAINT_DATATYPE", "a value does not fit its column's type"),
}

# SQLITE_ERROR covers much, and only its message says which.
_BY_MESSAGE: dict[str, tuple[type[SinkError], str]] = {
    "malformed JSON": (Refusal, "a value is not valid JSON"),
    "integer overflow": (Refusal, "a number is out of range"),
    "too many columns": (Refusal, "a row has too many columns"),
    "no such table": (Broken, "a table does not exist"),
    "no such column": (Broken, "a column does not exist"),
    "has no column": (Broken, "a column does not exist"),
    "no such ": (Broken, "the table needs a function, collation or module that is not loaded"),
    "ON CONFLICT clause does not match": (Broken, "no unique index matches the key; add one"),
    "cannot modify": (Broken, "the table is a view that takes no rows"),
    "UPSERT": (Broken, "the table does not support upserts"),
    "foreign key mismatch": (Broken, "a foreign key refers to no unique index"),
    "reserved for": (Broken, "the table's name is reserved by SQLite"),
}


def meaning(code: int, detail: str = "") -> SinkError | None:
    """The error for an extended result code, or None if it says nothing. `detail` is SQLite's message."""
    if code & 0xFF == _GENERAL_ERROR:
        for phrase, (kind, words) in _BY_MESSAGE.items():
            if phrase in detail:
                return kind(f"{words} (SQLITE_ERROR)", code="SQLITE_ERROR", detail=detail)
    known = _MEANINGS.get(code) or _MEANINGS.get(code & 0xFF)
    if known is None:
        return None
    kind, name, words = known
    error = kind(f"{words} ({name})", code=name, detail=detail)
    error.denied = name in ("SQLITE_PERM", "SQLITE_AUTH")
    return error
