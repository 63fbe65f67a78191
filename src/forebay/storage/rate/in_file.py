"""A shared rate's count in a file, for the processes of one machine."""

from __future__ import annotations

import json
import os
import stat
import time

from forebay.errors import Broken, Unavailable
from forebay.model.limits import Rate, RateReply, RateRequest
from forebay.storage.disk import locked_within
from forebay.storage.rate.count import TIMEOUT, Count, empty_count, take

HEADER = b"forebay rate 1\n"
_LONGEST = 2**24


class FileCount:
    """The file is opened for each request, so a fork inherits nothing, and a deleted file is made again."""

    def __init__(self, rate: Rate) -> None:
        self._rate = rate
        self._path = str(rate.shared)
        self._name = os.urandom(8).hex()

    def take(self, request: RateRequest) -> RateReply:
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o666)
            try:
                with locked_within(descriptor, TIMEOUT):
                    return self._take(descriptor, request)
            finally:
                os.close(descriptor)
        except BlockingIOError:
            raise Unavailable(f"another process has kept the shared rate {self._path} locked") from None
        except OSError as error:
            remedy = "; make its folder" if isinstance(error, FileNotFoundError) else ""
            raise Unavailable(f"cannot use the shared rate {self._path}: {error.strerror}{remedy}") from None

    def close(self) -> None:
        """Nothing stays open."""

    def _take(self, descriptor: int, request: RateRequest) -> RateReply:
        status = os.fstat(descriptor)
        is_usable = stat.S_ISREG(status.st_mode) and status.st_size <= _LONGEST
        old = os.pread(descriptor, status.st_size, 0) if is_usable else b""
        # A power cut can leave a new file full of zeros.
        if not is_usable or not (old.startswith(HEADER) or not old.strip(b"\0")):
            raise Broken(f"{self._path} holds something other than a shared rate; name another file")
        try:
            count: Count = json.loads(old.removeprefix(HEADER))
        except ValueError:  # the file is new, or a crash cut the last write short
            count = empty_count()
        reply = take(count, self._rate, self._name, request, time.time_ns() // 10**6)
        # Padding with spaces makes this a single write, where truncating would need a second.
        new = (HEADER + json.dumps(count, separators=(",", ":")).encode()).ljust(len(old))
        if os.pwrite(descriptor, new, 0) < len(new):
            raise Unavailable(f"cannot use the shared rate {self._path}: its disk is full")
        return reply
