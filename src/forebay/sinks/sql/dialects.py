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
    """One database's spelling of names, and of the statements that do not depend on the driver.

    Attributes:
        quote_mark: Goes around an identifier.
        name_literal: A table's or stream's name as a literal, whatever the connection's settings are.
        fold_table: Gives the same for all the spellings of one table's name.
        name_type: The type of a column that holds such names, which must be compared exactly.
        table_options: Ends the ledger's CREATE TABLE.
        replace_ranges: Ends an INSERT into the ledger, so that a page that exists gets the new ranges.
        lock_existing: Ends an INSERT into the ledger, so that a page that exists is only locked.
        find_table: Given a schema or None, and a name, a query that gives a row if there is such a table.
            The row holds the name of the table's engine if that cannot roll back, and otherwise NULL.
    """

    quote_mark: str
    name_literal: Callable[[str], str]
    name_type: str
    table_options: str
    replace_ranges: str
    lock_existing: str
    find_table: Callable[[str | None, str], str]
    fold_table: Callable[[str], str] = str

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


def _find_in_postgres(schema: str | None, name: str) -> str:
    return f"SELECT NULL WHERE to_regclass({postgres_literal(POSTGRES.quote(schema, name))}) IS NOT NULL"


def _find_in_sqlite(schema: str | None, name: str) -> str:
    return f"SELECT NULL FROM {SQLITE.quote(schema, 'sqlite_master')} WHERE name = {_sqlite_literal(name)}"


def _find_in_mysql(schema: str | None, name: str) -> str:
    database = "DATABASE()" if schema is None else f"_utf8mb4 {_mysql_literal(schema)}"
    return (
        "SELECT IF(transactions = 'YES', NULL, engine) "
        "FROM information_schema.tables LEFT JOIN information_schema.engines USING (engine) "
        f"WHERE table_schema = {database} AND table_name = _utf8mb4 {_mysql_literal(name)}"
    )


POSTGRES = Dialect(
    '"',
    postgres_literal,
    "TEXT",
    "",
    replace_ranges=f"{_ON_SAME_PAGE} ranges = excluded.ranges",
    lock_existing=f"{_ON_SAME_PAGE} ranges = '' WHERE false",
    find_table=_find_in_postgres,
)
SQLITE = POSTGRES._replace(
    name_literal=_sqlite_literal,
    table_options=" WITHOUT ROWID",
    find_table=_find_in_sqlite,
    fold_table=ascii_lower,
)
MYSQL = Dialect(
    "`",
    _mysql_literal,
    "VARBINARY(256)",
    " ENGINE=InnoDB",
    replace_ranges="ON DUPLICATE KEY UPDATE ranges = VALUES(ranges)",
    lock_existing="ON DUPLICATE KEY UPDATE low = low",
    find_table=_find_in_mysql,
)

DIALECTS = {"postgresql": POSTGRES, "sqlite": SQLITE, "mysql": MYSQL, "mariadb": MYSQL}
"""By the names that Django and SQLAlchemy give the databases."""
