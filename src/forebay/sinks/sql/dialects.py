"""Where the SQL of the databases differs. No driver is imported, so any connection can use this."""

from __future__ import annotations

import string
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

Query: TypeAlias = Callable[[str | None, str], str]
"""Gives a query about a table, from its schema or None, and its name."""

LONGEST_POSTGRES_NAME = 63
"""In bytes. The server cuts a longer name short, with no error."""

_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_ON_SAME_PAGE = "ON CONFLICT (target, stream, low) DO UPDATE SET"


class Dialect(NamedTuple):
    """One database's spelling of names, and of the statements that do not depend on the driver."""

    quote_mark: str
    """Goes around an identifier."""
    name_literal: Callable[[str], str]
    """A table's or stream's name as a literal, whatever the connection's settings are."""
    find_table: Query
    """Gives a row if the table exists. It holds the name of the table's engine if that cannot roll back."""
    foreign_keys: Query
    """For each column of each foreign key: the constraint, the parent table, the column, and the parent's."""
    fold_table: Callable[[str], str] = str
    """Gives the same for all the spellings of one table's name."""

    # The ledger
    name_type: str = "TEXT"
    """The type of a column that holds names, which must be compared exactly."""
    table_options: str = ""
    """Ends the ledger's CREATE TABLE."""
    replace_ranges: str = f"{_ON_SAME_PAGE} ranges = excluded.ranges"
    """Ends an INSERT into the ledger, so that a page that exists gets the new ranges."""
    lock_existing: str = f"{_ON_SAME_PAGE} ranges = '' WHERE false"
    """Ends an INSERT into the ledger, so that a page that exists is only locked."""

    # What only some databases have or need
    nulls_not_distinct: Query | None = None
    """Gives the columns of each unique index in which NULLs conflict."""
    advisory_lock: Callable[[str | None, str, bool], str] | None = None
    """Locks a name until the transaction ends: for it alone if the last argument is true, or else shared."""
    find_schema: Callable[[str], str] | None = None
    """A query for the schema that a table's bare name means now, if the session can change that."""
    count_endings: str | None = None
    """A query whose answer changes whenever the client begins, commits or rolls back."""
    rolls_back_for_errors: bool = True
    """Some errors roll back the whole transaction, and leave the connection open."""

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


def _postgres_name(schema: str | None, name: str) -> str:
    return postgres_literal(POSTGRES.quote(schema, name))


def _postgres_advisory_lock(schema: str | None, name: str, alone: bool) -> str:
    """PostgreSQL takes a second to notice a deadlock, and may then end the batch that was nearly done."""
    lock = "pg_advisory_xact_lock" if alone else "pg_advisory_xact_lock_shared"
    return f"SELECT 1 FROM {lock}(hashtext('forebay turns'), hashtext({_postgres_name(schema, name)}))"


POSTGRES = Dialect(
    '"',
    postgres_literal,
    find_table=lambda *table: f"SELECT NULL WHERE to_regclass({_postgres_name(*table)}) IS NOT NULL",
    foreign_keys=lambda *table: (
        f"""
        SELECT conname::text, relname::text, child.attname::text, parent.attname::text
        FROM pg_constraint JOIN pg_class ON pg_class.oid = confrelid
        CROSS JOIN unnest(conkey, confkey) AS pair (own, other)
        JOIN pg_attribute child ON (child.attrelid, child.attnum) = (conrelid, own)
        JOIN pg_attribute parent ON (parent.attrelid, parent.attnum) = (confrelid, other)
        WHERE contype = 'f' AND conrelid = to_regclass({_postgres_name(*table)})"""
    ),
    # Through JSON, the query also runs before PostgreSQL 15, where pg_index has no such column.
    nulls_not_distinct=lambda *table: (
        f"""
        SELECT ARRAY(SELECT attname::text FROM pg_attribute
            WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1]))
        FROM pg_index WHERE indrelid = to_regclass({_postgres_name(*table)})
            AND to_jsonb(pg_index) ->> 'indnullsnotdistinct' = 'true'
        """
    ),
    advisory_lock=_postgres_advisory_lock,
    find_schema=lambda name: (
        f"""
        SELECT coalesce((SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
            WHERE pg_class.oid = to_regclass({_postgres_name(None, name)})), current_schema())"""
    ),
    rolls_back_for_errors=False,
)


def _sqlite_literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


SQLITE: Dialect = Dialect(
    '"',
    _sqlite_literal,
    find_table=lambda schema, name: (
        f"SELECT NULL FROM {SQLITE.quote(schema, 'sqlite_master')} WHERE name = {_sqlite_literal(name)}"
    ),
    # A foreign key that names no column of its parent refers to the primary key.
    foreign_keys=lambda schema, name: (
        f"""
        SELECT id, "table", "from",
            coalesce("to", (SELECT name FROM pragma_table_info("table") WHERE pk = seq + 1), '')
        FROM pragma_foreign_key_list({_sqlite_literal(name)}, {_sqlite_literal(schema or "main")})"""
    ),
    fold_table=ascii_lower,
    table_options=" WITHOUT ROWID",
)


def _mysql_literal(text: str) -> str:
    """Hex reads the same whatever `sql_mode` and the connection's character set are."""
    return f"X'{text.encode().hex()}'"


def _mysql_table(schema: str | None, name: str) -> str:
    database = "DATABASE()" if schema is None else f"_utf8mb4 {_mysql_literal(schema)}"
    return f"table_schema = {database} AND table_name = _utf8mb4 {_mysql_literal(name)}"


MYSQL = Dialect(
    "`",
    _mysql_literal,
    find_table=lambda *table: (
        f"""
        SELECT IF(transactions = 'YES', NULL, engine)
        FROM information_schema.tables LEFT JOIN information_schema.engines USING (engine)
        WHERE {_mysql_table(*table)}"""
    ),
    foreign_keys=lambda *table: (
        f"""
        SELECT constraint_name, referenced_table_name, column_name, referenced_column_name
        FROM information_schema.key_column_usage
        WHERE {_mysql_table(*table)} AND referenced_table_name IS NOT NULL"""
    ),
    name_type="VARBINARY(256)",
    table_options=" ENGINE=InnoDB",
    replace_ranges="ON DUPLICATE KEY UPDATE ranges = VALUES(ranges)",
    lock_existing="ON DUPLICATE KEY UPDATE low = low",
    count_endings="SHOW SESSION STATUS WHERE Variable_name IN ('Com_begin', 'Com_commit', 'Com_rollback')",
)

DIALECTS = {"postgresql": POSTGRES, "sqlite": SQLITE, "mysql": MYSQL, "mariadb": MYSQL}
"""The databases on which an ORM sink keeps a ledger, by the names that Django and SQLAlchemy give them."""
