"""Options that take True or False, and systems that are not POSIX."""

import inspect
import subprocess
import sys

import pytest

from forebay import Batcher, DeadLetters, Parcel, SinkTraits
from forebay.integrations.asgi import lifespan
from forebay.integrations.django import DjangoModel
from forebay.model.options import Options
from forebay.sinks import SQLite
from forebay.sinks.catalog import BY_NAME
from forebay.testing import RecordingSink, check_sink
from tests.storage.items import letter


def switches(function):
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if "bool" in str(each.annotation) or isinstance(each.default, bool)]


@pytest.mark.parametrize("value", ["false", "", None, 2])
def test_a_batcher_refuses_what_is_neither_true_nor_false(value, tmp_path):
    names = {each.name for each in switches(Options)}
    assert {"fsync", "hold_refusals", "handle_sigterm"} <= names
    for name in names:
        with pytest.raises(ValueError, match=f"{name} is {value!r}; give True or False"):
            Batcher(print, dir=tmp_path, **{name: value})


def test_every_switch_of_a_sink_or_helper_refuses_text():
    classes = [DjangoModel, *(kind.load() for kind in BY_NAME.values())]
    seen = set()
    for function in [*(each.__init__ for each in classes), lifespan, check_sink, RecordingSink.fail]:
        for switch in switches(function):
            assert switch.kind is switch.KEYWORD_ONLY, "only keyword arguments are checked"
            with pytest.raises(ValueError, match=f"{switch.name} is 'false'; give True or False"):
                function(**{switch.name: "false"})
            seen.add(switch.name)
    for name in ("create", "ledger", "json_text"):  # the SQL sinks take these as **options
        with pytest.raises(ValueError, match=f"{name} is 'false'; give True or False"):
            SQLite("app.db", "events", **{name: "false"})
        seen.add(name)
    assert {"create", "ledger", "json_text", "gzip", "fsync", "close"} <= seen


def test_overwrite_and_kept_refuse_text(tmp_path):
    (store := DeadLetters(tmp_path)).add([letter({"id": 1})])
    with pytest.raises(ValueError, match="overwrite is 'no'"):
        store.retry(print, overwrite="no")
    with pytest.raises(ValueError, match="kept is 'no'"):
        Parcel([], [], kept="no")


def test_one_and_zero_are_true_and_false(tmp_path):
    sinks = [SQLite(tmp_path / "app.db", "events", ledger=value) for value in (1, 0)]
    assert [SinkTraits.of(sink).has_ledger for sink in sinks] == [True, False]


def without_posix(source):
    prelude = "import os, signal, sys; sys.modules['fcntl'] = None\n"
    prelude += "del os.fork, os.register_at_fork, signal.SIGHUP\n"
    return subprocess.run([sys.executable, "-c", prelude + source], capture_output=True, text=True)


@pytest.mark.parametrize(
    "source",
    ["from forebay import Batcher", "from forebay.sinks import JSONLines", "import forebay.channels"],
)
def test_an_import_says_that_posix_is_needed(source):
    assert without_posix(source).stderr.splitlines()[-1].startswith("ImportError: forebay needs a POSIX")


@pytest.mark.parametrize("arguments", [["--help"], ["pipe", "in.jsonl", "jsonl:///out.jsonl"]])
def test_the_command_says_so_with_no_traceback(arguments):
    done = without_posix(f"sys.argv[1:] = {arguments}; from forebay.__main__ import run; run()")
    assert done.returncode == 1 and done.stderr.startswith("Error: forebay needs a POSIX system")
