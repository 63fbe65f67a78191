"""The error for a value that does not fit, and how it comes to name its column."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from forebay.errors import Refusal
from forebay.rows import shown


class Misfit(Refusal):
    """A column would not store a value as it was meant. Neither argument may quote the value.

    Args:
        what: Completes "the column cannot hold ...".
        remedy: Without one, the advice is for a program that puts rows.
    """

    def __init__(self, what: str, remedy: str | None = None) -> None:
        super().__init__(f"cannot hold {what}; {remedy or 'convert it before the put'}", code="value")
        self.what, self.remedy = what, remedy


@contextmanager
def in_column(name: str) -> Iterator[None]:
    """Any refusal of a value in this block names the column."""
    try:
        yield
    except Refusal as error:
        raise naming_column(error, name) from None


def naming_column(error: Refusal, name: str) -> Refusal:
    joint = " " if isinstance(error, Misfit) else ": "
    return Refusal(f"column {shown(name)}{joint}{error}", code=error.code, detail=error.detail, column=name)
