"""Checks of arguments. Each raises a `ValueError` that names the argument and says what to give."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

from forebay.model.spelling import spell

P = ParamSpec("P")
R = TypeVar("R")


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{spell(name)} is {value!r}; give a whole number, 1 or more")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{spell(name)} is {value!r}; give a number of seconds, 0 or more")


def check_switch(name: str, value: object) -> None:
    """Text such as "false", as read from a settings file, would otherwise count as true."""
    if value not in (True, False):
        raise ValueError(f"{spell(name)} is {value!r}; give True or False")


def checks_switches(function: Callable[P, R]) -> Callable[P, R]:
    """Apply `check_switch` to every keyword argument of `function` that is annotated `bool`."""
    parameters = inspect.signature(function).parameters
    switches = {name for name, each in parameters.items() if each.annotation == "bool"}

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in switches & kwargs.keys():
            check_switch(name, kwargs[name])
            kwargs[name] = bool(kwargs[name])
        return function(*args, **kwargs)

    return checked if switches else function


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{spell(name)} is {value!r}; choose one of {', '.join(map(repr, choices))}")


def check_function(name: str, value: object) -> None:
    if not callable(value):
        raise ValueError(f"{spell(name)} is not callable; give a function")
