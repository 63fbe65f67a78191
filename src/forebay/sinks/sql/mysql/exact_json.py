"""Oracle's JSON parser changes the last digit of some long floats. Its SQL parser reads them exactly.

So a document that has such a float is sent as an expression that builds it. No driver is imported.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from forebay.values import Misfit

_DEEPEST = 100
_LONG_FLOAT = re.compile(r"\d[eE][+-]?\d|[\d.]{17}")


def _in_hex(text: str) -> str:
    """This needs no escaping, by a driver or an ORM, in any `sql_mode`."""
    return f"_utf8mb4 X'{text.encode().hex()}'"


def exact_json(text: str, literal: Callable[[str], str] = _in_hex) -> str | None:
    """The SQL for the JSON document `text`, or None if the server reads that text exactly.

    Args:
        literal: Spells a string.
    """
    if not _LONG_FLOAT.search(text):
        return None
    return f"JSON_EXTRACT(JSON_ARRAY({_expression(json.loads(text), literal, 0)}), '$[0]')"


def _expression(value: Any, literal: Callable[[str], str], depth: int) -> str:
    if depth > _DEEPEST:
        raise Misfit(f"JSON nested over {_DEEPEST} levels deep", "flatten it")
    if type(value) is dict:
        pairs = (f"{literal(key)},{_expression(inner, literal, depth + 1)}" for key, inner in value.items())
        return f"JSON_OBJECT({','.join(pairs)})"
    if type(value) is list:
        return f"JSON_ARRAY({','.join(_expression(inner, literal, depth + 1) for inner in value)})"
    if type(value) is str:
        return literal(value)
    if type(value) is not float:
        return json.dumps(value)
    if not math.isfinite(value):
        raise Misfit("NaN or infinity inside JSON")
    return f"{value:.16e}"
