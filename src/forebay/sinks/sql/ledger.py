"""The record of which identities a table holds, as docs/internals/ledger.md specifies it.

A stream's numbers are kept in pages, one ledger row each. A page holds the ranges from its `low` up to the
next page's, so a batch touches only the pages around its own numbers. The first page is never deleted
while the stream lives, and its row is the lock that writers of the stream take.

This module only builds statements and reads their answers, so it works on any connection. They must run in
the transaction that writes the rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forebay.errors import BadItem, Broken
from forebay.model.batch import DEAD, REDELIVERABLE, SHARED, Batch, Span
from forebay.sinks.sql.dialects import Dialect
from forebay.sinks.sql.ranges import Recorded
from forebay.sinks.sql.writer import Scope

NAME = "forebay_ledger"
FORMAT = 1
FIRST_PAGE = -(2**63)
RANGES_PER_PAGE = 256
PAGES_KEPT_BELOW_FLOOR = 32
_NAMED = "forebay.named:"
"""Goes before the streams of a sink with `name=`, to keep them apart from those of a table of that name."""


@dataclass(frozen=True)
class Claim:
    """The identities that a batch is about to write."""

    spans: Sequence[Span]
    floors: Mapping[str, int]
    extents: dict[str, tuple[int, int]]
    """Each stream's lowest and highest number, in the order in which every writer locks them."""
    overwrite: bool = False
    """A retried letter is written even if its record was pruned."""
    retry_id: str = ""
    """For retried letters, tells this retry from every other."""

    @classmethod
    def of(cls, batch: Sequence[Any], overwrite: bool = False, retry_id: str = "") -> Claim | None:
        """None if the batch has no identities.

        Raises:
            Broken: The sink's caller has changed the batch's length, so the identities match no items.
        """
        if not isinstance(batch, Batch) or not batch.spans:
            return None
        count, extents = 0, dict[str, tuple[int, int]]()
        for stream, first, last in batch.spans:
            count += last - first + 1
            for name in _recorded_in(stream):
                low, high = extents.get(name, (first, last))
                extents[name] = first if first < low else low, last if last > high else high
        floors = {_recorded_in(stream)[0]: floor for stream, floor in batch.floors.items()}
        if count != len(batch):
            raise Broken(
                f"a batch of {count} items had {len(batch)} when it reached the sink, so the ledger cannot "
                "tell which are written; filter or expand items before the put, or pass list(batch) to do "
                "without exactly-once writes"
            )
        return cls(batch.spans, floors, dict(sorted(extents.items())), overwrite, retry_id)


class Page(NamedTuple):
    """A stream's first page, with its ranges as they are stored."""

    stream: str
    ranges: str


class Recording(NamedTuple):
    """What a claim comes to, given the pages that were read."""

    skip: frozenset[int]
    """The places in the batch of items that are not to be written."""
    statements: list[str]
    """These record the rest."""
    before: Page | None
    after: Page | None
    """The first page, if the claim is for one stream and touched no other page."""


@dataclass(frozen=True)
class Ledger:
    """The rows of the ledger table `sql` that concern `target`, and whose streams begin with `prefix`."""

    sql: str
    target: str
    prefix: str
    dialect: Dialect

    @classmethod
    def of(cls, dialect: Dialect, scope: Scope) -> Ledger:
        target, prefix = (dialect.fold_table(scope.name), "") if scope.is_table else (scope.name, _NAMED)
        return cls(dialect.quote(scope.schema, NAME), target, prefix, dialect)

    def create(self) -> str:
        text = self.dialect.name_type
        return (
            f"CREATE TABLE IF NOT EXISTS {self.sql} (target {text} NOT NULL, stream {text} NOT NULL, "
            "low BIGINT NOT NULL, ranges TEXT NOT NULL, pruned_below BIGINT, version SMALLINT NOT NULL, "
            f"PRIMARY KEY (target, stream, low)){self.dialect.table_options}"
        )

    def lock(self, claim: Claim) -> str:
        """Locks the first page of each of the claim's streams, and makes it if it is missing."""
        return self._insert(((s, FIRST_PAGE, "[]") for s in claim.extents), self.dialect.lock_existing)

    def read(self, claim: Claim, *, past_snapshot: bool = False) -> list[str]:
        """Queries for the pages that the claim's numbers fall in or next to.

        Args:
            past_snapshot: Lock the pages, which makes MySQL read them as they are now at any isolation level.
        """
        lock = " FOR UPDATE" if past_snapshot else ""
        return [
            f"SELECT {index}, low, ranges, pruned_below, version {self.pages(stream)} "
            f"AND low <= {min(high + 1, 2**63 - 1)} "
            f"AND low >= (SELECT max(low) {self.pages(stream)} AND low <= {low}{lock}) ORDER BY low{lock}"
            for index, (stream, (low, high)) in enumerate(claim.extents.items())
        ]

    def enter(self, claim: Claim, answer: Sequence[Sequence[Any]]) -> Recording:
        """Set a claim against the rows that `read` gave."""
        streams = list(claim.extents)
        pages: dict[str, dict[int, str]] = {stream: {} for stream in streams}
        oldest_known = dict.fromkeys(streams, FIRST_PAGE)
        for index, low, text, pruned_below, version in answer:
            if version != FORMAT:
                raise Broken(f"{NAME} has records of format {version}, not {FORMAT}; upgrade forebay")
            pages[streams[index]][low] = text
            # A letter is not skipped just because old retries were pruned: that might lose it.
            if pruned_below is not None and not streams[index].startswith(DEAD):
                oldest_known[streams[index]] = pruned_below

        try:
            written = {stream: Recorded.loads(texts.values()) for stream, texts in pages.items()}
        except (ValueError, TypeError):
            raise Broken(
                f"{NAME} has a damaged record of {self.target}; restore or delete its rows"
            ) from None
        skip: list[int] = []
        place = 0
        for stream, first, last in claim.spans:
            offset, place = place - first, place + last - first + 1
            found, pruned = set[int](), range(0)
            for name in _recorded_in(stream):
                start = max(first, oldest_known[name])
                pruned = range(first, min(start, last + 1))
                if start <= last:
                    found.update(written[name].record(start, last))
            if unknown := [number for number in pruned if number not in found]:
                found.update(unknown if _pruned_is_settled(stream, claim) else ())
            skip += (offset + number for number in found)

        new = {
            stream: _paginate(written[stream], min(pages[stream], default=FIRST_PAGE)) for stream in streams
        }
        statements = []
        for stream in streams:
            statements += self._save(stream, pages[stream], new[stream], claim.floors.get(stream))
        return Recording(frozenset(skip), statements, _sole_page(pages), _sole_page(new))

    def swap(self, claim: Claim, page: Page) -> tuple[str, Page] | None:
        """One statement that locks, checks and records, and the page that it leaves.

        It changes a row only if `page` is still all that the ledger holds of the stream.
        """
        if list(claim.extents) != [page.stream]:
            return None
        written = Recorded.loads([page.ranges])
        # A page added while the statement waits for its lock is not seen by it. A split is sure to show in
        # the first page only if that was less than half full.
        if len(written) >= RANGES_PER_PAGE // 2:
            return None
        if (
            any(written.record(first, last) for _, first, last in claim.spans)
            or len(written) > RANGES_PER_PAGE
        ):
            return None
        text = written.dumps()
        others = (
            f"SELECT 1 FROM (SELECT low {self.pages(page.stream)} AND low > {FIRST_PAGE} LIMIT 1) AS others"
        )
        return (
            f"UPDATE {self.sql} SET ranges = '{text}' {self._where(page.stream)} AND low = {FIRST_PAGE} "
            f"AND ranges = '{page.ranges}' AND pruned_below IS NULL AND version = {FORMAT} "
            f"AND NOT EXISTS ({others})"
        ), Page(page.stream, text)

    def recorded(self, stream: str) -> str:
        """A query that gives a row if there is any record of `stream`."""
        return f"SELECT 1 {self.pages(stream)} LIMIT 1"

    def forget(self, streams: Iterable[str]) -> str:
        """Delete the records of `streams`."""
        return self._delete_where(f"stream IN ({', '.join(map(self._stream, streams))})")

    def clear(self) -> str:
        """Delete all the records of a table, but none of a sink whose `name=` is the same."""
        return self._delete_where(f"substr(stream, 1, {len(_NAMED)}) <> {self.dialect.name_literal(_NAMED)}")

    def put_pages(self, pages: Iterable[tuple[str, int, str]]) -> str:
        """Add or replace pages, each given as its stream, its `low` and its ranges."""
        return self._insert(pages, self.dialect.replace_ranges)

    def delete_pages(self, stream: str, lows: Iterable[int]) -> str:
        return f"DELETE {self.pages(stream)} AND low IN ({', '.join(map(str, lows))})"

    def pages(self, stream: str) -> str:
        """The FROM and WHERE of a statement about the pages of `stream`."""
        return f"FROM {self.sql} {self._where(stream)}"

    def _save(self, stream: str, old: dict[int, str], new: dict[int, str], floor: int | None) -> list[str]:
        statements = []
        if gone := old.keys() - new.keys():
            statements.append(self.delete_pages(stream, gone))
        if changed := [(stream, low, text) for low, text in new.items() if old.get(low) != text]:
            statements.append(self.put_pages(changed))
        # Merging alone keeps a stream without gaps in one row, so most are never pruned.
        if floor is not None and len(new) > max(len(old), 1):
            statements += self._prune(stream, floor)
        return statements

    def _prune(self, stream: str, floor: int) -> list[str]:
        # MySQL lets a statement read the table that it changes only through a derived table.
        cutoff = (
            f"(SELECT low FROM (SELECT low {self.pages(stream)} AND low > {FIRST_PAGE} AND low <= {floor} "
            f"ORDER BY low DESC LIMIT 1 OFFSET {PAGES_KEPT_BELOW_FLOOR}) AS oldest_kept)"
        )
        return [
            f"UPDATE {self.sql} SET ranges = '[]', pruned_below = {cutoff} {self._where(stream)} "
            f"AND low = {FIRST_PAGE} AND {cutoff} IS NOT NULL",
            f"DELETE {self.pages(stream)} AND low > {FIRST_PAGE} AND low < {cutoff}",
        ]

    def _insert(self, pages: Iterable[tuple[str, int, str]], ending: str) -> str:
        target = self.dialect.name_literal(self.target)
        values = (f"({target}, {self._stream(s)}, {low}, '{text}', {FORMAT})" for s, low, text in pages)
        columns = "(target, stream, low, ranges, version)"
        return f"INSERT INTO {self.sql} {columns} VALUES {', '.join(values)} {ending}"

    def _delete_where(self, condition: str) -> str:
        return (
            f"DELETE FROM {self.sql} WHERE target = {self.dialect.name_literal(self.target)} AND {condition}"
        )

    def _where(self, stream: str) -> str:
        return f"WHERE target = {self.dialect.name_literal(self.target)} AND stream = {self._stream(stream)}"

    def _stream(self, stream: str) -> str:
        return self.dialect.name_literal(self.prefix + stream)


def _recorded_in(stream: str) -> tuple[str, ...]:
    """A letter whose item may be sent again by its source is recorded in its first stream as well."""
    if not stream.startswith((SHARED, REDELIVERABLE)):
        return (stream,)
    origin = stream.partition(":")[2]
    return DEAD + origin, origin


def _paginate(written: Recorded, low: int) -> dict[int, str]:
    head, *rest = written.split(RANGES_PER_PAGE)
    return {low: head.dumps()} | {part.edges[0]: part.dumps() for part in rest}


def _sole_page(pages: dict[str, dict[int, str]]) -> Page | None:
    (stream, texts), *others = pages.items()
    return Page(stream, texts[FIRST_PAGE]) if not others and list(texts) == [FIRST_PAGE] else None


def _pruned_is_settled(stream: str, claim: Claim) -> bool:
    """Whether to skip an item whose record was pruned. If not, it is written.

    Raises:
        BadItem: It is a retried letter, and nothing shows whether it was written.
    """
    if stream.startswith(SHARED):
        return False  # only the letter's own store could have sent the item, and it kept the letter
    if not stream.startswith(REDELIVERABLE) and stream in claim.floors:
        return True  # only a reader of the stream gives floors, and another reader has overtaken this one
    if claim.overwrite:
        return False
    raise BadItem(
        "the ledger's record of this item has been pruned, so it may or may not be in the table; "
        "look, and if it is not, retry with --overwrite (overwrite=True)"
    )
