"""What a driver or an ORM must supply for a `Session` to run its transaction. It concerns no table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from forebay.errors import Broken, Refusal, SinkError, Unavailable
from forebay.rows import LONE_SURROGATE, shown
from forebay.sinks.sql.dialects import Dialect
from forebay.sinks.sql.loan import Loan


class Outdated(Exception):
    """A table, the ledger or a row is not as the transaction assumed, so the transaction must run again."""


class Backend(ABC):
    """One connection. One thread uses it at a time.

    Its methods raise the driver's errors. Callers put them in `translating`.

    Attributes:
        has_dialect: False if an ORM has reached a kind of database that forebay has no `dialect` for.
        is_server: Columns have strict types, and writers lock single rows. Neither is so in SQLite.
        schema: Where a table goes if its schema is not named. None leaves that to the database.
        usable: False once a rollback has failed.
        reads_committed: Each statement sees all that was committed before it, or else the commit fails.
        limit_codes: The codes of errors that a smaller batch may avoid.
    """

    dialect: Dialect
    has_dialect = True
    is_server = True
    schema: str | None = None
    usable = True
    reads_committed = True
    limit_codes: frozenset[str] = frozenset()

    @property
    def keeps_ledger(self) -> bool:
        return self.has_dialect

    @abstractmethod
    def transaction(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """A block that either calls `commit`, or raises and is rolled back.

        A server must end the transaction by itself if the client is lost, since it may hold the ledger's
        lock. Unless `wait`, a statement need wait only a second for a lock.
        """

    @abstractmethod
    def execute(self, *statements: str) -> list[Any]:
        """Run statements in order, and give the rows of them all."""

    @abstractmethod
    def change(self, statement: str) -> int:
        """Run an UPDATE, and give the number of rows that it changed."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def lend(self) -> Loan:
        """Get ready for the user's own statements, in the open transaction."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def translate(self, error: Exception) -> SinkError | None:
        """What a driver's error means, or None if it is not the driver's."""

    def flush(self) -> None:  # noqa: B027 - only PostgreSQL puts anything off
        """Send the statements that have been put off."""

    def surely_uncommitted(self, error: Unavailable) -> bool:
        """Whether a commit that raised `error` is known to have had no effect."""
        return False

    def note_limit(self, error: Unavailable, batch: Sequence[Any]) -> None:
        """Mark `error` if the size of `batch` may be its cause."""
        error.over_limit = len(batch) > 1 and error.code in self.limit_codes

    def commit_if(self, update: str | None) -> bool:
        """Run `update`, if any, and commit if it changes a row. If not, give False or raise `Outdated`."""
        try:
            if update is not None:
                with self.translating():
                    if not self.change(update):
                        return False
        except Unavailable:
            raise
        except SinkError:
            raise Outdated from None  # the next attempt reads the ledger, and reports what is wrong there
        with self.committing():
            self.commit()
        return True

    @contextmanager
    def translating(self) -> Iterator[None]:
        """The driver's own error is left out of the chain, since it quotes the row."""
        try:
            yield
        except SinkError:
            raise
        except UnicodeEncodeError:
            raise Refusal(LONE_SURROGATE, code="value") from None
        except Exception as error:
            if (meaning := self.translate(error)) is None:
                raise
            meaning.maybe_written = False  # only a commit can leave the outcome in doubt
            raise meaning from None

    @contextmanager
    def committing(self) -> Iterator[None]:
        try:
            with self.translating():
                yield
        except Unavailable as error:
            error.maybe_written = not self.surely_uncommitted(error)
            raise


def about_column(error: SinkError, name: str | None) -> SinkError:
    """`error`, with the name of the column at fault, if that is news, before its message."""
    if name is not None and error.column is None:
        error.args, error.column = (f"column {shown(name)}: {error}",), name
    return error


def cannot_roll_back(table: str, what: str) -> Broken:
    """For a MySQL table whose engine has no transactions."""
    return Broken(
        f"{shown(table)} is {what}, so a failed batch might stay half written; "
        "write to a table with ENGINE=InnoDB"
    )


def note_packet_limit(error: Unavailable, batch: Sequence[Any], limit: int) -> None:
    """Past `max_allowed_packet` MySQL hangs up, often with no word of why, which would pass for an outage."""
    if 2 * len(repr(batch).encode()) > limit:  # escaping can double a value
        error.over_limit, error.args = True, (f"{error}; the write may be over max_allowed_packet",)


def unexplained(code: str, detail: str) -> SinkError:
    """For a code that does not say who is at fault. It has no subclass, so a batcher weighs the evidence."""
    return SinkError(f"the database reported error {code}", code=code, detail=detail)
