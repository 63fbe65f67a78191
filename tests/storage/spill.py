"""Given DIR and COUNT, spills that many items of 200 bytes during an outage, then lets the sink catch up."""

import json
import os
import sys
import threading
import time
from pathlib import Path

from forebay import Batcher
from tests.peak_memory import peak_mib


def spill(folder, count):
    back, seen = threading.Event(), {"written": 0, "out_of_order": 0, "batches": 0, "largest_batch": 0}

    def sink(batch):
        back.wait()
        seen["out_of_order"] += sum(int(item) != number for number, item in enumerate(batch, seen["written"]))
        seen["written"] += len(batch)
        seen["batches"] += 1
        seen["largest_batch"] = max(seen["largest_batch"], len(batch))

    def disk_bytes():
        return sum(file.stat().st_size for file in Path(folder).rglob("*.seg"))

    started = time.perf_counter()
    with Batcher(sink, dir=folder, capacity=1000, overflow="spill") as batcher:
        for number in range(count):
            batcher.put(b"%200d" % number)
        spilled = {"on_disk": batcher.stats().on_disk, "disk_bytes_at_peak": disk_bytes()}
        back.set()
        stats = batcher.flush(timeout=None)
        seconds = time.perf_counter() - started
        after = {"disk_bytes_after": disk_bytes(), "high_watermark": stats.high_watermark}
    return {**seen, **spilled, **after, "seconds": seconds, "megabytes": peak_mib(os.getpid())}


if __name__ == "__main__":
    print(json.dumps(spill(sys.argv[1], int(sys.argv[2]))))
