import errno
import json
import pickle
import re
import sqlite3
from contextlib import closing
from urllib.error import HTTPError

import pytest

from forebay.errors import BadItem, Broken
from forebay.model.url import URL
from forebay.recognition.http_status import failure_for
from forebay.redaction import full_text, public_text


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://host", "https://host"),
        ("https://host:8443/", "https://host:8443/"),
        ("https://host/hooks/hunter2", "https://host/~"),
        ("HTTP://[::1]:80?hunter2", "http://[::1]:80/~"),
        ("https://hunter2:hunter2@host", "https://host/~"),
        ("simplecache::https://host/hunter2", "simplecache::https://host/~"),
        ("postgresql://hunter2:x@hunter2@a:1,b:2/db?password=hunter2", "postgresql://a:1,b:2/db"),
        ("postgresql:///db?host=/run/hunter2", "postgresql:///db?~"),
        ("sqlite:////data/a@b.db", "sqlite:////data/a@b.db"),
        ("mysql://hunter2:hunter2/hunter2@host/db", "mysql://~"),
        ("host=a password=hunter2", "~"),
    ],
)
def test_a_name_shows_no_secret(url, name):
    assert re.sub("~[0-9a-f]{12}$", "~", URL(url, strict=False).name()) == name


def test_two_endpoints_never_share_a_name():
    urls = [f"https://host{rest}" for rest in ("", "/a", "/b", "/a/", "/a?token=1", "/a?token=2", "?a")]
    urls += ["https://one@host/a", "https://two@host/a", "redis://host?db=1", "redis://host?db=2"]
    assert len({URL(url).name() for url in urls}) == len(urls)


@pytest.mark.parametrize("scheme", ["postgresql", "https"])
def test_a_new_login_or_setting_does_not_rename_a_database(scheme):
    forms = ["host/db", "a:b@host/db", "c:d@host/db", "host/db?user=a&password=b&sslmode=require"]
    assert len({URL(f"{scheme}://{form}").name(database=scheme == "https") for form in forms}) == 1


def test_a_new_password_does_not_rename_an_endpoint():
    assert URL("https://user:old@host/a").name() == URL("https://user:new@host/a").name()


def caught(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def throw(error, cause=None):
    raise error from cause


def without_place(error):
    text, places = re.subn(rf" at {re.escape(__file__)}:\d+", "", public_text(error))
    assert places == 1, text
    return text


@pytest.mark.parametrize(
    ("error", "cause", "text"),
    [
        (KeyError("hunter2"), None, "KeyError"),
        (RuntimeError("hunter2"), KeyError("hunter2"), "RuntimeError: caused by KeyError"),
        (
            OSError(errno.ENOENT, "hunter2", "hunter2"),
            None,
            "FileNotFoundError: ENOENT (No such file or directory)",
        ),
        (
            RuntimeError("hunter2"),
            OSError(errno.ECONNREFUSED, "hunter2"),
            "RuntimeError: cannot connect, ECONNREFUSED (Connection refused)",
        ),
        (HTTPError("http://host/hunter2", 429, "hunter2", {}, None), None, "HTTPError: HTTP 429"),
        (BadItem("hunter2", code="E17", detail="hunter2"), None, "BadItem: code E17"),
        (BadItem(code="the row is hunter2"), None, "BadItem"),
        (ExceptionGroup("hunter2", [Broken("hunter2")]), None, "ExceptionGroup: caused by Broken"),
    ],
)
def test_the_text_of_anothers_error_has_its_class_place_and_codes_but_no_message(error, cause, text):
    assert without_place(caught(throw, error, cause)) == text


def test_the_text_of_a_drivers_error_names_the_column_but_no_value():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t (a, plan NOT NULL)")
        assert without_place(caught(database.execute, "INSERT INTO t (a) VALUES ('hunter2')")) == (
            "IntegrityError: a row has no value for a NOT NULL column (SQLITE_CONSTRAINT_NOTNULL), "
            'column "plan"'
        )
        assert "hunter2" not in without_place(caught(database.execute, "INSERT INTO t VALUES (1, hunter2)"))
        assert without_place(caught(database.execute, "hunter2")) == "OperationalError: SQLite code 1"


def test_the_place_is_in_the_application_and_not_in_a_library():
    assert without_place(caught(json.loads, "hunter2")) == "JSONDecodeError"


def test_a_message_is_shown_only_if_forebay_wrote_it():
    own = failure_for(400, message="the server refused a row", detail="hunter2")
    assert public_text(own) == "Refusal: the server refused a row"
    assert full_text(own) == "Refusal: the server refused a row: hunter2"
    assert public_text(pickle.loads(pickle.dumps(own))) == public_text(own)
    assert public_text(Broken("hunter2")) == "Broken"


def test_the_full_text_of_a_group_has_its_first_error():
    group = ExceptionGroup("outer", [ExceptionGroup("inner", [KeyError("sku"), OSError()])])
    assert full_text(group) == "ExceptionGroup: outer (1 sub-exception): KeyError: 'sku'"


def test_an_error_that_cannot_be_read_still_has_a_text():
    odd = type("Odd", (Exception,), {"__str__": throw, "__getattr__": throw})()
    odd.__cause__ = odd
    assert public_text(odd) == full_text(odd) == "Odd"
