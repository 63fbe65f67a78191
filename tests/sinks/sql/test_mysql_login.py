"""TLS that was asked for is verified, and logins that need a package work or name it."""

import shutil
import sys

import pytest

from forebay import Broken
from forebay.sinks import MySQL
from tests import needs
from tests.servers.http import self_signed


def test_tls_is_required_and_verified_once_it_is_asked_for(mariadb, tmp_path):
    server, plain = mariadb.server, mariadb.server.options
    mariadb.create("id INT")
    (tmp_path / "other").mkdir()
    own, unrelated = self_signed(tmp_path, "DNS:localhost")[1], self_signed(tmp_path / "other")[1]

    def write(query, host=server.host):
        mariadb.sink(url=f"{server.url.replace(server.host, host)}?{query}")([{"id": 1}])

    with pytest.raises(Broken, match="TLS"):  # the server offers none
        write(f"ssl_ca={own}", "localhost")
    pem = shutil.copy(own, server.folder)
    server.options += (f"--ssl-cert={pem}", f"--ssl-key={pem}")
    try:
        server.restart()
        for query, host in [
            (f"ssl_ca={unrelated}", "localhost"),
            (f"ssl_ca={own}", server.host),  # which the certificate does not name
            ("ssl_verify_cert=true", "localhost"),
        ]:
            with pytest.raises(Broken, match="TLS"):
                write(query, host)
        assert mariadb.ids() == []
        write(f"ssl_ca={own}", "localhost")
        write(f"ssl_ca={own}&ssl_verify_identity=false")
        assert mariadb.ids() == [1, 1]
    finally:
        server.options = plain
        server.restart()


@pytest.mark.mariadb_only
def test_an_ed25519_login_works_or_names_its_package(mariadb, monkeypatch):
    needs.module("nacl")
    mariadb.create("id INT")
    mariadb.sql("INSTALL SONAME 'auth_ed25519'")
    mariadb.sql("CREATE OR REPLACE USER app@'127.0.0.1' IDENTIFIED VIA ed25519 USING PASSWORD('pw')")
    mariadb.grant("INSERT", "events")
    sink = mariadb.sink(url=mariadb.server.url_for("app:pw"), ledger=False)
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "nacl", None)
        with pytest.raises(Broken, match="pip install PyNaCl"):
            sink.open()
    sink([{"id": 1}])
    assert mariadb.ids() == [1]


def test_mysql_8s_default_login_names_its_package(monkeypatch):
    """MariaDB has no such login, so this raises the driver's error at the step that needs the package."""
    pymysql = needs.module("pymysql")
    monkeypatch.setattr(pymysql._auth, "_have_cryptography", False)
    monkeypatch.setattr(
        pymysql, "connect", lambda **_: pymysql._auth.sha2_rsa_encrypt(b"pw", b"salt", b"key")
    )
    with pytest.raises(Broken, match="pip install cryptography"):
        MySQL("mysql://app:pw@127.0.0.1/test", "events").open()
