"""`--delete` finds its column in a file, and never takes it for a column of the table."""

import json

import pytest

from tests.cli.piping import DB, load, pipe, rows, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

MIRROR = ("--key", "id", "--on-conflict", "update", "--delete", "is_deleted")


def test_a_header_matches_whatever_its_case_and_spacing():
    write("id,name,Is Deleted\n1,a,f\n2,b,\n1,,t\n", "in.csv")
    assert "--delete" not in load("in.csv", *MIRROR)
    assert rows() == [{"id": 2, "name": "b"}]


def test_a_file_without_the_column_draws_a_warning():
    write("id,name,gone\n1,a,f\n", "in.csv")
    assert '--delete names the column "is_deleted", which in.csv does not have' in load("in.csv", *MIRROR)


def test_empty_text_is_no_delete():
    write('{"id": 1, "is_deleted": ""}\n')
    load("in.jsonl", *MIRROR)
    assert rows() == [{"id": 1}]


def test_a_dry_run_plans_no_column_for_it():
    write("id,name,Is_Deleted\n1,a,f\n", "in.csv")
    report = json.loads(pipe("in.csv", *DB, *MIRROR, "--dry-run", "--json").stdout)
    assert '"name"' in report["ddl"][0] and "deleted" not in report["ddl"][0].lower()
    assert "not stored" in report["columns"][-1]["remark"]
