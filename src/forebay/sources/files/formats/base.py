"""What every input format provides."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from forebay.sources.files.cells.columns import Columns
from forebay.sources.files.formats.header import LayoutOptions
from forebay.sources.files.records import Chunk, Place, Sample

FIRST_RECORD_BYTES = 4096


@dataclass(kw_only=True)
class ReadOptions:
    """How the inputs of one run are read.

    Attributes:
        format: The name of a format, in place of what a file's name says.
        encoding: None for UTF-8.
        chunk_records: Most records in a chunk, which is the step in which progress is recorded.
        exact: See `float_if_it_fits`.
        records: The keys, joined by dots, of the array in a JSON object that holds the rows.
        layout: What is known of a CSV's delimiter and header.
        columns: Gives the cells of a CSV their types.
        added_columns: The table's columns that the run fills, and so no file has.
        follow: The inputs are followed, so their rows may be yet to come.
        on_parser: Told of each parser that is made.
        stop: Set when reading should end.
    """

    format: str | None = None
    encoding: str | None = None
    chunk_records: int = 1000
    exact: bool = False
    records: str | None = None
    layout: LayoutOptions = LayoutOptions()
    columns: Columns = field(default_factory=Columns)
    added_columns: Sequence[str | None] = ()
    follow: bool = False
    on_parser: Callable[[Parser], object] | None = None
    stop: threading.Event = field(default_factory=threading.Event)

    def given_layout(self) -> list[object]:
        """What the user has said that bears on `Parser.layout_flags`."""
        layout = self.layout
        header = [layout.header_line, layout.no_header, *layout.columns]
        return [self.format, self.records, layout.delimiter, *header]


class Parser(ABC):
    """Cuts the text of one input into chunks. It owns the record that is not yet complete.

    A record must get the same number however the text is cut into blocks, and wherever the parser starts.

    Attributes:
        format: The name that `--format` has for it.
        rows_can_lengthen: Only a line end shows that a row is complete, so added text can change a last row.
        place: The end of the last chunk.
    """

    format: str
    rows_can_lengthen = False

    def __init__(self, sample: Sample, options: ReadOptions) -> None:
        self.sample, self.options = sample, options
        self.place = Place()
        self._mid_line = False

    def start_at(self, place: Place, last_byte: bytes) -> None:
        """Carry on from the end of an earlier chunk, whose `last_byte` shows whether its line had ended."""
        self.place, self._mid_line = place, last_byte not in b"\n"

    @abstractmethod
    def can_check(self) -> bool:
        """Whether the sample is enough for `check`, so that a slow pipe need not wait for more."""

    @abstractmethod
    def check(self) -> None:
        """Raise `InputError` if the sample is of another format, to spare a dead letter for each line."""

    @abstractmethod
    def first_record(self) -> bytes:
        """The start of the first row's text. It tells most files apart, which a header would not."""

    @abstractmethod
    def feed(self, text: bytes) -> Iterable[Chunk]:
        """The records that `text` completes. Take them all before the next call."""

    @abstractmethod
    def finish(self) -> Iterable[Chunk]:
        """The records that the end of the input completes."""

    @abstractmethod
    def holds_a_record(self) -> bool:
        """Whether there is text after the last chunk that `finish` would make something of."""

    def describe(self) -> dict[str, object]:
        """How the input is read, for `--dry-run`."""
        return {"format": self.format}

    def layout_flags(self) -> list[str]:
        """The flags that give the same records with the same names, whether they were given or found."""
        return ["--format", self.format]

    def holds_a_whole_record(self) -> bool:
        """Whether that text is surely a complete record, so that a follower need not wait for a line end."""
        return False
