"""`--delete` finds its column in a file, and never takes it for a column of the table."""

import pytest

from tests.cli.piping import load, rows, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

MIRROR = ("--key", "id", "--on-conflict", "update", "--delete", "is_deleted")


def test_a_header_matches_whatever_its_case_and_spacing():
    write("id,name,Is Deleted\n1,a,f\n2,b,\n1,,t\n", "in.csv")
    assert "--delete" not in load("in.csv", *MIRROR)
    assert rows() == [{"id": 2, "name": "b"}]


def test_a_file_without_the_column_draws_a_warning():
    write("id,name,gone\n1,a,f\n", "in.csv")
    assert '--delete names the column "is_deleted", which in.csv does not have' in load("in.csv", *MIRROR)
