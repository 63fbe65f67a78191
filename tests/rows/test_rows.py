import json
import sys
import threading
import traceback
from collections import OrderedDict, UserDict
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import pytest

from forebay import BadItem
from forebay.rows import as_mapping, deep_copy, snapshot, to_json


@dataclass(frozen=True, slots=True)
class Event:
    id: int
    tags: list


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_a_snapshot_shares_nothing_that_can_change():
    def make(tags, buffer):
        return {"a": [{"b": (tags,)}], "c": Event(1, tags), "d": OrderedDict(e=tags), "f": buffer}

    tags, buffer = ["x"], bytearray(b"x")
    row = make(tags, buffer)
    copy, record = snapshot(row), snapshot(row["c"])
    tags.append("y")
    buffer[0] = 0
    row.clear()
    assert copy == make(["x"], b"x")
    assert record == Event(1, ["x"])


def test_a_snapshot_of_a_bad_row_does_not_raise_and_the_write_refuses_it():
    cycle = {}
    cycle["a"] = cycle["b"] = cycle
    for row in cycle, {"a": nested(100_000)}, {"a": threading.Lock()}:
        with pytest.raises(BadItem):
            to_json(as_mapping(snapshot(row)))


def test_whatever_json_can_hold_is_copied():
    row = {"a": nested(199)}
    copy = snapshot(row)
    row["a"][0].clear()
    assert json.loads(to_json(copy)) == {"a": nested(199)}


def test_json_for_types_that_it_lacks():
    value = [
        date(2024, 1, 2),
        Decimal("1.10"),
        UUID(int=1),
        timedelta(minutes=1),
        b"\xff",
        {1},
        PurePosixPath("a"),
    ]
    assert to_json(value) == f'["2024-01-02",1.10,"{UUID(int=1)}",60.0,"/w==",[1],"a"]'
    assert to_json({1: Event(1, []), "é": None}) == '{"1":{"id":1,"tags":[]},"é":null}'


@pytest.mark.parametrize(
    "value",
    [
        float("nan"),
        Decimal("Infinity"),
        {1: 0, "1": 0},
        [{None: 0, "null": 0}],
        {UUID(int=1): 0, str(UUID(int=1)): 0},
        "\ud800",
        1j,
    ],
)
def test_what_json_would_alter_is_a_bad_item(value):
    with pytest.raises(BadItem):
        to_json([value])


def test_an_item_that_holds_itself_is_shared_before_the_stack_is_full():
    class Probe(UserDict):
        def keys(self):
            depths.append(sum(1 for _ in traceback.walk_stack(None)))
            return ()

    depths, item = [], [Probe()]
    item.append(item)
    assert deep_copy(item) is item
    assert 100 < max(depths) < sys.getrecursionlimit() - 100
