"""`forebay pipe` at full size, in bounded memory."""

import gzip
import subprocess
import sys

import pytest

from forebay import DeadLetters
from tests.cli.piping import DB, ids, lines, piping, until, write
from tests.servers.postgres import PostgresServer

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.slow]


def capped(megabytes, *arguments):
    """Run `forebay pipe` with a cap on its address space, and give its exit status."""
    program = (
        f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({megabytes} << 20,) * 2)\n"
        "from forebay.__main__ import run; run()"
    )
    return subprocess.run([sys.executable, "-c", program, "pipe", *arguments]).returncode


def test_lines_that_swell_when_parsed_are_written_or_name_a_limit():
    def array(element, count):
        return '{"id": 0, "a": [' + ",".join([element] * count) + "]}\n"

    over = array("{}", 5_000_000) + "{" + ",".join(f'"k{n}":0' for n in range(1_000_000)) + "}\n"
    within = array("{}", 249_000) * 12 + array("1.5", 1_990_000) + array("0.10000000000000001", 700_000)
    write(lines([1]) + over + within + lines([2]))
    assert capped(768, "in.jsonl", *DB, "--dir", "state") == 3
    assert ids() == [1, *[0] * 14, 2]
    assert ["over the limit of 250,000" in letter.error for letter in DeadLetters("state")] == [True, True]


def test_a_million_gzipped_rows_of_csv_reach_a_new_table_once_through_three_kills():
    with gzip.open("in.csv.gz", "wt", compresslevel=1) as file:
        file.write("id,zip,note,price\n")
        file.writelines(f'{id},{99_999 - id // 10:05},"a, {id}",{id % 1000}.50\n' for id in range(10**6))
    with PostgresServer() as server:

        def count():
            exists = server.sql("SELECT to_regclass('sales')") != [(None,)]
            return (server.sql("SELECT max(id) FROM sales")[0][0] or 0) if exists else 0

        arguments = "in.csv.gz", server.url, "--table", "sales", "--create", "--dir", "state"
        for goal in (100_000, 400_000, 700_000):
            with piping(*arguments):
                until(lambda: count() > goal)  # noqa: B023
        assert count() < 999_999
        assert capped(512, *arguments) == 0
        totals = server.sql("SELECT count(*), count(DISTINCT id), min(zip), sum(price) FROM sales")
        assert totals == [(10**6, 10**6, "00000", 500 * 10**6)]
