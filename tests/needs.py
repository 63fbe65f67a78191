"""What a test needs from the machine. Missing, it skips the test; in CI it fails it."""

import importlib
import os
import shutil
import socket
import sys
from contextlib import suppress
from glob import glob

import pytest

SERVER_FOLDERS = ["/usr/sbin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]

HOW_TO_GET = {
    "chdb": "make heavy",
    "initdb": "apt install postgresql",
    "java": "apt install openjdk-17-jre-headless",
    "logrotate": "apt install logrotate",
    "mariadb-install-db": "apt install mariadb-server",
    "mariadbd": "apt install mariadb-server",
    "MySQL": "make .tools/mysql, which needs micromamba",
    "nats-server": "apt install nats-server",
    "OpenSearch": "make .tools/opensearch, which needs micromamba",
    "openssl": "apt install openssl",
    "pgbouncer": "apt install pgbouncer",
    "postgres": "apt install postgresql",
    "prometheus": "apt install prometheus",
    "promtool": "apt install prometheus",
    "psql": "apt install postgresql",
    "qemu-x86_64-static": "apt install qemu-user-static",
    "redis-server": "apt install redis-server",
    "unshare": "apt install util-linux",
    "uwsgi": "make heavy",
}
"""For what `make test` does not install itself."""

_ports = iter(range(20_000, 32_768))


def missing(what):
    reason = f"{what} is not installed" + (f": {HOW_TO_GET[what]}" if what in HOW_TO_GET else "")
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def program(name):
    """The path of a program, from this environment, PATH or Debian's server folders."""
    folders = [os.path.dirname(sys.executable), os.environ.get("PATH", ""), *SERVER_FOLDERS]
    return shutil.which(name, path=os.pathsep.join(folders)) or missing(name)


def module(name):
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return missing(name)


def free_port():
    """A port that stays this process's own, before a server takes it and while that server is down.

    The system gives none so low to outgoing connections. Other test processes pass it over because its UDP
    twin is taken, until this process ends.
    """
    for port in _ports:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as claim, socket.socket() as probe:
            claim.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            claim.detach()
            return port
    raise RuntimeError("no port is free")
