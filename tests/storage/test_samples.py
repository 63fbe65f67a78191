"""Files that format version 1 wrote. Every later release must read them: never write them again."""

import shutil
from pathlib import Path

import pytest

from forebay import Batcher, DeadLetters
from forebay.storage.survey import Survey
from tests.storage.items import RICH

STREAM = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def sample(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "samples" / "v1", tmp_path / "v1")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)  # git keeps no permissions
    return folder


def test_a_version_1_spool_is_replayed(sample):
    (part,) = Survey(sample).parts()
    assert (part.segments, part.pending, part.codec, part.damage) == (2, 9, "pickle", [])
    batches = []
    with Batcher(batches.append, dir=sample, name="events"):
        pass
    left = [2, 3, 4, 6, 7, 8, 9, 12]
    assert [item for batch in batches for item in batch] == [*({"n": n} for n in left), RICH]
    assert [each for batch in batches for each in batch.identities()] == [(STREAM, n) for n in (*left, 13)]


def test_version_1_dead_letters_are_read_and_retried(sample):
    store, written = DeadLetters(sample), []
    assert [(each.id, each.item, each.cause, each.replayable, each.origin) for each in store] == [
        (1, RICH, "bad_item", True, None),
        (2, {"n": 1}, "gave_up", True, None),
        (3, '{"cut": "sho', "bad_item", False, "events.jsonl:350"),
        (4, b"\xff\xfe", "bad_item", False, "events.jsonl:351"),
        (5, "<a socket>", "shutdown", False, None),
    ]
    assert store.pins() == {STREAM: 1}
    assert store.retry(written.extend).written == 2
    assert written == [RICH, {"n": 1}]
