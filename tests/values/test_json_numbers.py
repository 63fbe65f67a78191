"""Through an ORM, a long integer inside JSON keeps its digits or is refused."""

import pytest

from tests.values.destinations import column_name


@pytest.mark.parametrize("destination", ["sqlalchemy-mariadb", "django-mariadb"], indirect=True)
def test_a_long_integer_inside_json_is_never_rounded(destination, mariadb_server):
    value = {"n": 10**20 + 1}
    refusals = destination.write([{"id": 1, column_name("json"): value}])
    if "MariaDB" in mariadb_server.sql("SELECT VERSION()")[0][0]:
        assert (refusals, destination.read("json")) == ({}, {1: value})
    else:
        assert "an integer inside JSON" in refusals[1]
        assert destination.read("json") == {}
