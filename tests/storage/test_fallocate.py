import errno
import os

import pytest

from forebay import Batcher, Full


def failing_with(number):
    def fallocate(*_):
        raise OSError(number, os.strerror(number))

    return fallocate


@pytest.mark.parametrize("number", [errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS, None])
def test_a_dir_works_without_posix_fallocate(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "posix_fallocate", failing_with(number), raising=False)
    if number is None:
        monkeypatch.delattr(os, "posix_fallocate")
    written = []
    with Batcher(written.extend, dir=tmp_path, put_timeout=0, max_wait=3600) as batcher:
        batcher.put(1)
        [segment] = tmp_path.rglob("*.seg")
        assert segment.stat().st_size == int(segment.name.split("-")[1])
    assert written == [1]


def test_a_full_disk_is_not_taken_for_that(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", failing_with(errno.ENOSPC), raising=False)
    with Batcher(print, dir=tmp_path) as batcher, pytest.raises(Full, match="No space"):
        batcher.put_nowait(1)
