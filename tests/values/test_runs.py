"""One CSV split over several runs: each cell reads back with its own value, wherever the splits fall."""

import csv
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import pairwise
from random import Random

import pytest

from tests import needs
from tests.cli.piping import pipe

FAMILIES = [
    ["7", "94110", "-20", "0"],
    ["9007199254740993", "9223372036854775807"],
    ["10.50", "0.1", "-2.5e-07", "0.30000000000000004", "3.0"],
    ["12345678901234567.89", "0.12345678901234567891", "1e-40"],
    ["007", "02134", "+1555", "12E3", "9" * 25, "-0"],
    ["true", "FALSE", "True"],
    ["2026-03-02", "1999-12-31"],
    ["2026-03-02T09:14:07", "2026-03-02 09:14:07.000500"],
    ["2026-03-02T09:14:07Z", "2026-11-01 01:30:00+05:30"],
    ["2026-03-02T09:14:07.123456789", "2026-02-30", "31/12/2026", "09:14", "3 Marbles 1000"],
    ["n/a", "NaN", "yes", "NO", " padded ", "é🌊", '{"a": 1}', "null"],
    [""],
]
_NUMBER = re.compile(r"(?!-0$)-?(0|[1-9]\d*)(\.\d+)?([eE][+-]\d+|e\d+)?")


def meaning(value):
    """What a cell or a stored value stands for, whatever its spelling. Codes such as 007 are text."""
    if type(value) in (int, float, Decimal):
        return Decimal(str(value))
    if type(value) is not str:
        return value if type(value) is not bool else str(value).lower()
    if _NUMBER.fullmatch(value):
        return Decimal(value)
    if value == "31/12/2026":
        return date(2026, 12, 31)
    with suppress(ValueError):
        if value[4:5] == "-" and not re.search(r"\.\d{7}", value):
            return (date if len(value) == 10 else datetime).fromisoformat(value)
    return value.lower() if value.lower() in ("true", "false") else value or None


def is_same(cell, found, store):
    meant, found = meaning(cell), meaning(found)
    if store == "mariadb" and meant in ("true", "false") and type(found) is Decimal:
        return found == (meant == "true")  # its BOOLEAN is a small integer
    if isinstance(meant, datetime) and meant.tzinfo and isinstance(found, datetime):
        found = found.replace(tzinfo=UTC) if store == "mariadb" and not found.tzinfo else found
        return not found - meant
    return found == meant


def random_column(random, length):
    """Cells of one family, which others join as the rows go on."""
    pool, cells = list(random.choice(FAMILIES)), []
    for _ in range(length):
        if random.random() < 0.15:
            cells.append(random.choice(family := random.choice(FAMILIES)))
            pool += family
        else:
            cells.append(random.choice(pool))
    return cells


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
@pytest.mark.parametrize(
    "store", ["sqlite", "postgres", pytest.param("mariadb", marks=pytest.mark.slow), "parquet"]
)
def test_each_cell_reads_back_with_its_own_value(open_database, tmp_path, store, seed):
    random, length, width = Random(seed), 12, 80
    rows = list(zip(range(length), *(random_column(random, length) for _ in range(width)), strict=True))
    names = ["id", *(f"c{number}" for number in range(width))]
    if store == "parquet":
        duckdb = needs.module("duckdb")
        dest = [f"files:///{tmp_path}/objects?format=parquet"]
    else:
        db = open_database(store)
        dest = [
            f"sqlite:///{db.path}" if store == "sqlite" else db.server.url,
            "--table",
            "events",
            "--create",
        ]
    cuts = [0, *sorted(random.sample(range(1, length), 4)), length]
    for start, end in pairwise(cuts):
        with open(path := tmp_path / f"{start}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([names, *rows[start:end]])
        result = pipe(path, *dest)
        assert result.exit_code == 0, result.stderr
    if store == "parquet":
        query = f"SELECT * FROM read_parquet('{tmp_path}/objects/*', union_by_name = true) ORDER BY id"
        found = duckdb.connect().sql(query).to_arrow_table().to_pylist()
        stored = [[row.get(name) for name in names] for row in found]
    else:
        stored = db.rows(", ".join(names))
    pairs = [pair for both in zip(rows, stored, strict=True) for pair in zip(*both, strict=True)]
    assert [pair for pair in pairs if not is_same(*pair, store)] == []
