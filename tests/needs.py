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

_ports = iter(range(20_000, 32_768))


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what} is not installed", pytrace=False)
    pytest.skip(f"{what} is not installed", allow_module_level=True)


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
