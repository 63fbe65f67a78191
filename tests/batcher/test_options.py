import dataclasses
import functools
import subprocess
import sys
import threading

import pytest

from forebay import AsyncBatcher, Batcher, Retry
from forebay.model.options import OptionArguments, Options


def save(rows):
    pass


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 11, "capacity": 10},
        {"capacity": 1.5},
        {"capacity": None},
        {"concurrency": True},
        {"max_wait": -1},
        {"max_wait": float("nan")},
        {"put_timeout": "30"},
        {"batch_bytes": 10},
        {"batch_bytes": 11, "capacity_bytes": 10, "size": len},
        {"key": "id"},
        {"overflow": "caller_runs"},
        {"overflow": "spill"},
        {"fsync": True},
        {"retry": 3},
        {"codec": object()},
        {"name": ""},
        {"dir": ""},
    ],
)
@pytest.mark.parametrize("face", [Batcher, AsyncBatcher])
def test_a_bad_option_is_named_at_once(face, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} .*; "):
        face(save, **options)


def test_a_sink_that_would_never_run_is_refused():
    def lazy(rows):
        yield rows

    for sink in (lazy, "sqlite:///rows.db"):
        with pytest.raises(ValueError, match=r"^sink is a"):
            Batcher(sink)


def test_defaults_that_depend_on_other_options(tmp_path):
    assert Batcher(save, capacity=8).options.batch_size == 8
    assert Batcher(save).options.retry == Retry(initial=0.1, max_delay=30, give_up_after=900, attempts=None)
    assert Batcher(save, dir=tmp_path).options.retry.give_up_after is None
    assert Batcher(functools.partial(save)).name == "save"
    with pytest.raises(ValueError, match="pass name="):
        Batcher(lambda rows: None, dir=tmp_path)


def test_type_checkers_see_every_option():
    assert list(OptionArguments.__annotations__) == [field.name for field in dataclasses.fields(Options)]


def test_an_unused_batcher_touches_nothing(tmp_path, forebay_home):
    threads = set(threading.enumerate())
    batcher = Batcher(save)
    Batcher(save, dir=tmp_path / "spool")
    assert batcher.flush().accepted == batcher.close().accepted == batcher.close().accepted == 0
    assert set(threading.enumerate()) <= threads
    assert [*tmp_path.iterdir(), *forebay_home.iterdir()] == []


def test_importing_loads_nothing_beyond_the_standard_library():
    code = (
        "import sys; before = set(sys.modules); import forebay, forebay.sinks, forebay.channels;"
        "print({name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'forebay'}"
