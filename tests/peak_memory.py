"""A process's peak memory. `getrusage` will not do: on Linux a new program starts with its parent's peak."""

import re
from pathlib import Path


def peak_mib(pid):
    """The most that a running process has had resident."""
    if not Path("/proc/self").exists():
        from tests import needs  # only here, since importing pytest raises this process's own peak

        needs.missing("/proc")
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
