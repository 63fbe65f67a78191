"""Tells apart the letters of programs that share a store because their sinks have one name, such as `save`.

A batcher with neither `dir` nor a name of its own records its *program* with each letter: the file that
defines its sink, or a name made up for code that has no file. A retry leaves the letters of other programs
where they are.
"""

from __future__ import annotations

import hashlib
import inspect
import marshal
import os
import sys
import threading
from contextlib import suppress
from functools import cache, partial
from typing import Any

from forebay.model.options import UNNAMED
from forebay.model.traits import SinkTraits
from forebay.storage.letters.rows import storable
from forebay.storage.letters.store import home
from forebay.storage.letters.table import LetterTable


def program_to_record(sink: SinkTraits, batcher_name: str) -> str | None:
    """None if someone chose the name, since the name then says where the items go."""
    function = _function_of(sink)
    derived = getattr(function, "__name__", type(function).__name__)
    return program_of(sink) if batcher_name == (UNNAMED if sink.name is None else derived) else None


def program_of(sink: SinkTraits) -> str:
    """The file that defines the sink or, for a library's object or method, the script that is running."""
    function = _function_of(sink)
    kind = type(getattr(function, "__self__", function))
    file = _main_file()
    with suppress(TypeError, ValueError, OSError):  # Code that was typed or compiled in has no file.
        if inspect.isfunction(function):
            file = inspect.getfile(inspect.unwrap(function))
        elif not _is_from_library(kind):
            file = inspect.getfile(kind)
    if file is None or (getattr(function, "__module__", None) == "__main__" and _main_file() is None):
        return _program_without_file()
    return storable(os.path.realpath(file) if os.path.isfile(file) else file)


def other_programs(table: LetterTable, sink: SinkTraits) -> list[str]:
    """The programs whose letters must not be sent to `sink` unless they are asked for."""
    if table.version() < 3:
        return []
    found = {each for (each,) in table.query("SELECT DISTINCT program FROM letters WHERE program NOTNULL")}
    named_alike = home(sink.name or UNNAMED).name == table.file.parent.name
    # A sink with another name was chosen for this store's letters, which is clear if one program made them.
    return sorted(found - {program_of(sink)}) if named_alike or len(found) > 1 else []


def _main_file() -> str | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return None if file == "<stdin>" else file


@cache
def _program_without_file() -> str:
    """Names what `python -c`, standard input or a notebook runs, by its code and where it runs."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    place = os.environ.get("JPY_SESSION_NAME", "")  # Every notebook's outermost code is Jupyter's.
    with suppress(OSError):
        place += os.getcwd()
    # Later versions of marshal give different bytes for the same code, depending on reference counts.
    code = marshal.dumps(frame and frame.f_code, 2)
    return f"no-file-{hashlib.sha256(os.fsencode(place) + code).hexdigest()[:12]}"


def _is_from_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names or "-packages" in inspect.getfile(
        kind
    )


def _function_of(sink: SinkTraits) -> Any:
    return sink.sink.func if isinstance(sink.sink, partial) else sink.sink
