"""Where the SQL of the three databases differs. No driver is imported, so any connection can use this."""

from __future__ import annotations

import string
from collections.abc import Callable
from typing import NamedTuple

LONGEST_POSTGRES_NAME = 63
"""In bytes. The server cuts a longer name short, with no error."""

_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_ON_SAME_PAGE = "ON CONFLICT (target, stream, low) DO UPDATE SET"


class Dialect(NamedTuple):
    """One database's spelling of names, and of the ledger's statements.

    Attributes:
        quote_mark: Goes around an identifier.
        name_literal: A table's or stream's name as a literal, whatever the connection's settings are.
        name_type: The type of a column that holds such names, which must be compared exactly.
        table_options: Ends the ledger's CREATE TABLE.
        replace_ranges: Ends an INSERT into the ledger, so that a page that exists gets the new ranges.
        lock_existing: Ends an INSERT into the ledger, so that a page that exists is only locked.
    """

    quote_mark: str
    name_literal: Callable[[str], str]
    name_type: str
    table_options: str
    replace_ranges: str
    lock_existing: str

    def quote(self, *parts: str | None) -> str:
        """An identifier, qualified by the parts before it that are not None."""
        mark = self.quote_mark
        return ".".join(mark + part.replace(mark, mark * 2) + mark for part in parts if part is not None)


def ascii_lower(name: str) -> str:
    """How SQLite compares names, and how PostgreSQL reads one that is not quoted."""
    return name.lower() if name.isascii() else name.translate(_LOWER_CASE)


def postgres_literal(text: str) -> str:
    """The E form reads the same whatever `standard_conforming_strings` is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _sqlite_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _mysql_literal(text: str) -> str:
    """Hex reads the same whatever `sql_mode` and the connection's character set are."""
    return f"X'{text.encode().hex()}'"


POSTGRES = Dialect(
    '"',
    postgres_literal,
    "TEXT",
    "",
    replace_ranges=f"{_ON_SAME_PAGE} ranges = excluded.ranges",
    lock_existing=f"{_ON_SAME_PAGE} ranges = '' WHERE false",
)
SQLITE = POSTGRES._replace(name_literal=_sqlite_literal, table_options=" WITHOUT ROWID")
MYSQL = Dialect(
    "`",
    _mysql_literal,
    "VARBINARY(256)",
    " ENGINE=InnoDB",
    replace_ranges="ON DUPLICATE KEY UPDATE ranges = VALUES(ranges)",
    lock_existing="ON DUPLICATE KEY UPDATE low = low",
)

DIALECTS = {"postgresql": POSTGRES, "sqlite": SQLITE, "mysql": MYSQL, "mariadb": MYSQL}
"""By the names that Django and SQLAlchemy give the databases."""
