import json
import subprocess
import sys
from pathlib import Path

import pytest


def spill(folder, count):
    command = [sys.executable, "-m", "tests.storage.spill", folder, str(count)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.slow
def test_a_million_spilled_items_keep_their_order_in_flat_memory_and_give_the_space_back(tmp_path):
    small, large = spill(tmp_path / "small", 100_000), spill(tmp_path / "large", 1_000_000)
    assert (large["written"], large["out_of_order"], large["on_disk"]) == (1_000_000, 0, 999_000)
    assert large["megabytes"] - small["megabytes"] < 20
    assert (large["high_watermark"], large["largest_batch"]) == (1000, 500)
    assert large["batches"] < 2200
    assert large["disk_bytes_at_peak"] > 200_000_000
    assert large["disk_bytes_after"] == 0
