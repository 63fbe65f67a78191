"""`--map`: runs the user's function on each row."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import click
from jiter import to_json

from forebay import Unreadable
from forebay.cli.destination import import_object
from forebay.model.callables import takes_one_argument
from forebay.redaction import full_text
from forebay.rows import plain, snapshot


class RowMapper:
    """A `Transform` for the reader's thread. It owns the count of rows that the function has `skipped`.

    A row that the function fails on is `Unreadable`, since `dead retry` would write a plain row unmapped.
    """

    def __init__(self, name: str) -> None:
        self.skipped = 0
        self._function: Callable[[Any], Any] = import_object(name)
        kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
        if not takes_one_argument(self._function) or any(is_kind(self._function) for is_kind in kinds):
            raise click.UsageError(
                f"--map cannot use {name}; name a plain function that takes a row and returns a row or None"
            )
        if _never_returns(self._function):
            raise click.UsageError(
                f"--map {name} returns nothing, which would skip every row; return the row"
            )

    def __call__(self, rows: Sequence[Any]) -> list[Any]:
        items = [row if isinstance(row, Unreadable) else self._mapped(row) for row in rows]
        self.skipped += sum(item is None for item in items)
        return items

    def _mapped(self, row: Any) -> Any:
        try:
            given = snapshot(row)  # so that a dead letter holds the row as it was read
            result = self._function(given)
            return result if result is None or result is given else snapshot(result)
        except (Exception, SystemExit) as error:
            return Unreadable(to_json(row, fallback=plain).decode(), f"--map failed: {full_text(error)}")


def _never_returns(function: Any) -> bool:
    """Whether the function's source shows that it can return nothing but None."""
    try:
        # Going by its code and not by the function, `getsource` looks at a decorator and not through it.
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (AttributeError, OSError, SyntaxError):
        return False
    return not any(
        isinstance(node, ast.Lambda) or (isinstance(node, ast.Return) and node.value)
        for node in ast.walk(tree)
    )
