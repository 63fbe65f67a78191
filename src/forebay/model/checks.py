"""Checks of arguments. Each raises a `ValueError` that names the argument and says what to give."""

from __future__ import annotations

from collections.abc import Sequence

from forebay.model.spelling import spell


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{spell(name)} is {value!r}; give a whole number, 1 or more")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{spell(name)} is {value!r}; give a number of seconds, 0 or more")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{spell(name)} is {value!r}; choose one of {', '.join(map(repr, choices))}")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise ValueError(f"{spell(name)} is not callable; give a function")
