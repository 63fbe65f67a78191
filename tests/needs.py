"""What a test needs from the machine. Missing, it skips the test; in CI it fails it."""

import importlib
import os
import shutil
import socket
import sys
from glob import glob

import pytest

SERVER_FOLDERS = ["/usr/sbin", *sorted(glob("/usr/lib/postgresql/*/bin"), reverse=True)]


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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
