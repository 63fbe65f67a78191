"""No format needs more memory for a larger file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from tests.cli.piping import function, write

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.slow]

MEASURED = """
import atexit, os
from forebay.__main__ import run
from tests.peak_memory import peak_mib
atexit.register(lambda: print(peak_mib(os.getpid())))
run()
"""


def measure(*arguments):
    """The output of --json, and the peak in MiB."""
    command = [sys.executable, "-c", MEASURED, "pipe", *arguments, function("pass"), "--json"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    figures, peak = done.stdout.splitlines()
    return json.loads(figures), float(peak)


WRITERS = {
    "--format lines": lambda texts: write("\n".join(texts), "in"),
    "--format csv --no-header": lambda texts: write("".join(f"1,x{text}\n" for text in texts), "in"),
    "--records a.b": lambda texts: write(json.dumps({"a": {"b": [{"t": text} for text in texts]}}), "in"),
    "--format parquet": lambda texts: parquet.write_table(pyarrow.table({"t": texts}), "in"),  # one row group
    "--format lines --dry-run": lambda texts: write("\n".join(texts), "in"),
}


@pytest.mark.parametrize("flags", WRITERS)
def test_memory_is_flat_at_ten_times_the_size(flags):
    peaks = []
    for count in 20_000, 200_000:  # 10 MB, and then 100 MB
        WRITERS[flags]([os.urandom(250).hex() for _ in range(count)])
        figures, peak = measure("in", *flags.split())
        assert (figures["files"]["in"]["rows"] if "files" in figures else figures["written"]) == count
        peaks.append(peak)
    assert peaks[1] < peaks[0] + 30


def test_an_unclosed_quote_holds_little_more_than_the_text_after_it():
    peaks = []
    for quote in "", '"':
        write(f"a,b\nw,x\ny,{quote}z\n" + "abcde,abc\n" * 2**21, "in.csv")
        figures, peak = measure("in.csv")
        assert (figures["written"], figures["dead"]) == (2**21 + 2 - len(quote), len(quote))
        peaks.append(peak)
    assert peaks[1] < peaks[0] + 100
