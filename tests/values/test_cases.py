"""Every destination gives each value of `CASES` the same meaning, or refuses it."""

import json
from datetime import datetime
from decimal import Decimal
from itertools import groupby
from typing import Any, NamedTuple

import pytest

from forebay.rows import to_json
from tests.values.cases import CASES, REFUSED, UNTRIED
from tests.values.destinations import column_name

QUICK = ["sink-sqlite", "sink-postgres", "sink-parquet", "csv-sqlite", "csv-postgres", "sqlalchemy-sqlite"]
SLOW = [
    *(f"{writer}-mariadb" for writer in ("sink", "csv", "sqlalchemy", "django")),
    *("sqlalchemy-postgres", "django-sqlite", "django-postgres", "async-sqlite", "async-postgres"),
    *("sink-clickhouse", "csv-clickhouse"),
]
DESTINATIONS = [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]


class Trial(NamedTuple):
    id: int
    type: str
    put: Any
    expected: Any

    def row(self):
        return {"id": self.id, column_name(self.type): self.put}


def trials_for(destination):
    words = destination.words
    cases = [(type, case) for type in destination.types for case in CASES[type]]
    trials = [Trial(id, type, case.put, case.expected(words)) for id, (type, case) in enumerate(cases)]
    trials = [trial for trial in trials if trial.expected is not UNTRIED]
    return [trial for trial in trials if isinstance(trial.put, str)] if "csv" in words else trials


def batches(trials, destination):
    """Values of one Python type go together, since a sink takes short cuts for a column of such values."""
    if "csv" in destination.words:
        return [trials]

    def kind(trial):
        return trial.type, type(trial.put).__name__, trial.expected is REFUSED

    return [list(group) for _, group in groupby(sorted(trials, key=kind), kind)]


def is_same(found, expected):
    if isinstance(expected, Decimal) or (isinstance(expected, datetime) and expected.tzinfo):
        # Python never finds a time in a repeated hour equal to one in another zone.
        return type(found) is type(expected) and not found - expected
    if isinstance(expected, dict | set):
        return found == expected
    return repr(found) == repr(expected)


def is_kept_as_put(found, put):
    """What SQLite does with a value that its column cannot convert, or that it has no type for."""
    if isinstance(found, str) and not isinstance(put, str):
        return found == to_json(put) or found == json.loads(to_json(put))
    return found == put or str(found) == str(put)


def is_right(trial, found, refusal, words):
    if refusal is not None:
        return trial.expected is REFUSED and column_name(trial.type) in refusal and found in (None, [])
    return is_same(found, trial.expected) or (
        {"sink", "sqlite"} <= words and is_kept_as_put(found, trial.put)
    )


@pytest.mark.parametrize("destination", DESTINATIONS, indirect=True)
def test_each_value_is_stored_as_it_was_meant_or_refused(destination):
    trials, refusals = trials_for(destination), {}
    for batch in batches(trials, destination):
        refusals |= destination.write([trial.row() for trial in batch])
    stored = {type: destination.read(type) for type in destination.types}
    wrong = []
    for trial in trials:
        found, refusal = stored[trial.type].get(trial.id), refusals.get(trial.id)
        if not is_right(trial, found, refusal, destination.words):
            wrong.append(f"{trial.type} {trial.put!r} gave {refusal or repr(found)}, not {trial.expected!r}")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
