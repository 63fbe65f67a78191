import re

import pytest

from forebay.redaction import public_url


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
    assert re.sub("~[0-9a-f]{12}$", "~", public_url(url)) == name


def test_two_endpoints_never_share_a_name():
    urls = [f"https://host{rest}" for rest in ("", "/a", "/b", "/a/", "/a?token=1", "/a?token=2", "?a")]
    urls += ["https://one@host/a", "https://two@host/a", "redis://host?db=1", "redis://host?db=2"]
    assert len({public_url(url) for url in urls}) == len(urls)


@pytest.mark.parametrize("scheme", ["postgresql", "https"])
def test_a_new_login_or_setting_does_not_rename_a_database(scheme):
    forms = ["host/db", "a:b@host/db", "c:d@host/db", "host/db?user=a&password=b&sslmode=require"]
    assert len({public_url(f"{scheme}://{form}", database=scheme == "https") for form in forms}) == 1


def test_a_new_password_does_not_rename_an_endpoint():
    assert public_url("https://user:old@host/a") == public_url("https://user:new@host/a")
