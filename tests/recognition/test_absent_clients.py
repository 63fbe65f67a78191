"""Errors of clients whose servers cannot be started here, in the shapes that their sources give them."""

import pytest

from forebay.errors import BadItem, Broken, Refusal, ServerError
from tests.recognition.support import MAYBE_SENT, NOT_SENT, kind_of


def database_error(module, name, *arguments):
    base = type("DatabaseError", (Exception,), {"__module__": module})
    return type(name, (base,), {"__module__": module})(*arguments)


def from_pymssql(number):
    return database_error("pymssql.exceptions", "OperationalError", number, b"DB-Lib error message 20018")


def from_pyodbc(number):
    source = "[42000] [Microsoft][ODBC Driver 18 for SQL Server][SQL Server]"
    text = f"{source}Value: 'a (1205) (SQLx)'. ({number}) (SQLExecDirectW); {source}Terminated. (3621)"
    return database_error("pyodbc", "ProgrammingError", "42000", text)


@pytest.mark.parametrize("error", [from_pymssql, from_pyodbc])
def test_sql_servers_errors_go_by_their_number(error):
    kinds = {2628: Refusal, 245: Refusal, 2627: BadItem, 1205: NOT_SENT, 229: Broken, 50_000: None}
    assert {number: kind_of(error(number)) for number in kinds} == kinds


def test_a_connection_that_pymssql_has_lost_is_an_outage():
    assert kind_of(from_pymssql(20047)) == MAYBE_SENT


def test_odbcs_state_for_any_error_says_nothing():
    assert kind_of(database_error("pyodbc", "ProgrammingError", "42000", "[Teradata] too long")) is None


def test_gcsfs_errors_go_by_their_status():
    kinds = {429: NOT_SENT, 500: (ServerError, True), 401: Broken, None: None}
    assert {code: kind_of(type("HttpError", (Exception,), {"code": code})()) for code in kinds} == kinds
