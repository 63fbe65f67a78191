"""The plain values that pass between the readers."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from io import FileIO
from typing import Any, NamedTuple, TypeAlias

from forebay.errors import ForebayError
from forebay.model.parcel import Unreadable

Row: TypeAlias = dict[str, Any]

HEAD_BYTES = 2**20
"""How much of an input is enough to judge its format."""


class InputError(ForebayError):
    """An input cannot be read. The message names the cause and the way out.

    Attributes:
        public: The message for a log. It differs if the message quotes a value.
    """

    def __init__(self, message: str, public: str | None = None) -> None:
        super().__init__(message)
        self.public = public or message


class FlagNeeded(InputError):
    """The way out is a flag that says how to read the input, and could misread the run's other files."""


class Stopped(Exception):
    """The run has been told to stop reading."""


class Sample(NamedTuple):
    """What a parser may look at before it is fed.

    Attributes:
        head: The start of the text.
        whole: There is no more than `head`, for now.
        reread: Gives the text from its start: all of a file, or as much of a pipe as `head` holds.
        file: None for a pipe.
    """

    name: str
    head: bytes
    whole: bool
    reread: Callable[[], Iterable[bytes]]
    file: FileIO | None = None


class Place(NamedTuple):
    """A point between records: the bytes of text before it, and the number of the last record.

    A record's number is its identity in a ledger. It is the record's first line, except in Parquet, and
    in a JSON array, where elements can share a line. There it counts the rows or elements, and `newlines`
    counts the line ends.
    """

    offset: int = 0
    number: int = 0
    newlines: int = 0


@dataclass(slots=True)
class Chunk:
    """The rows between two places. Blank lines and headers have none.

    Attributes:
        size: Stands for the memory that the rows hold, in bytes of input.
        locate: Says where the record with a given number is, for its dead letter.
    """

    rows: Sequence[Row | Unreadable]
    numbers: Sequence[int]
    size: int
    end: Place
    locate: Callable[[int], str] = str

    def without(self, numbers: Container[int]) -> Chunk:
        rest = [index for index, number in enumerate(self.numbers) if number not in numbers]
        return replace(self, rows=[self.rows[x] for x in rest], numbers=[self.numbers[x] for x in rest])
