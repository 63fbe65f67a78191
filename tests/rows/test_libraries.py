"""Rows and values from pydantic, attrs, msgspec, NumPy, pandas, Django and SQLAlchemy."""

import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pytest

from forebay import BadItem, Batcher
from forebay.rows import as_mapping, fields_of, native, plain, snapshot, to_json
from forebay.sinks import JSONLines
from tests import needs


def record_class(library):
    """A frozen class with the fields `id` and `tags`."""
    if library == "dataclass":

        @dataclass(frozen=True)
        class Event:
            id: Any
            tags: Any

    elif library == "namedtuple":

        class Event(NamedTuple):
            id: Any
            tags: Any

    elif library == "attrs":
        Event = needs.module("attrs").make_class("Event", ["id", "tags"], frozen=True, slots=True)
    elif library == "msgspec":
        Event = needs.module("msgspec").defstruct("Event", ["id", "tags"], frozen=True)
    else:
        Event = needs.module(library).create_model("Event", id=(Any, ...), tags=(Any, ...))
    return Event


LIBRARIES = ["dataclass", "namedtuple", "attrs", "msgspec", "pydantic", "pydantic.v1"]


@pytest.fixture(params=LIBRARIES)
def Event(request):
    if request.param == "pydantic.v1" and sys.version_info >= (3, 14):
        return record_class("pydantic")  # version 1 does not run there
    return record_class(request.param)


def test_a_record_is_copied_with_its_class_and_read_as_its_fields(Event):
    tags = [{"a": 1}]
    copy = snapshot(Event(id=1, tags=tags))
    tags[0]["a"] = 2
    assert type(copy) is Event
    assert as_mapping(copy) == fields_of(copy) == {"id": 1, "tags": [{"a": 1}]}


def test_pandas_values_inside_records_reach_the_sink_as_null(Event, tmp_path):
    pandas = needs.module("pandas")
    with Batcher(JSONLines(tmp_path / "out")) as batcher:
        batcher.put(Event(id=pandas.NA, tags=[pandas.NaT]))
        batcher.put({"nested": Event(id=pandas.NaT, tags=2)})
    first, second = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert first == {"id": None, "tags": [None]}
    assert second["nested"] == ([None, 2] if issubclass(Event, tuple) else {"id": None, "tags": 2})


def test_a_record_within_a_row_has_one_form_for_every_sink(Event):
    event = Event(id=1, tags="a")
    assert plain(event) == json.loads(to_json(event))


def test_a_flat_model_that_is_reused_is_copied():
    models = record_class("pydantic"), needs.module("msgspec").defstruct("Event", ["id", "tags"])
    for event in (Event(id=1, tags="a") for Event in models):
        copy = snapshot(event)
        event.id = 2
        assert as_mapping(copy) == {"id": 1, "tags": "a"}


def test_a_pydantic_model_is_read_as_it_dumps_itself():
    pydantic = needs.module("pydantic")

    class Visit(pydantic.BaseModel, extra="allow"):
        url: pydantic.HttpUrl
        token: str = pydantic.Field(exclude=True)

        @pydantic.computed_field
        def secure(self) -> bool:
            return self.url.scheme == "https"

    row = as_mapping(snapshot(Visit(url="https://a.example/b", token="t", other=1)))
    assert json.loads(to_json(row)) == {"url": "https://a.example/b", "other": 1, "secure": True}
    with pytest.raises(BadItem, match="SecretStr"):  # and not stored as asterisks
        to_json({"a": pydantic.SecretStr("x")})
    with pytest.raises(BadItem, match="not a row"):
        as_mapping(pydantic.RootModel[list]([1]))


def test_an_unset_field_of_a_struct_is_a_missing_key():
    msgspec = needs.module("msgspec")
    assert as_mapping(snapshot(record_class("msgspec")(1, msgspec.UNSET))) == {"id": 1}


@pytest.mark.parametrize(
    "item", [5, "text", b"{}", None, [1], (1, 2), {1}, object(), record_class("dataclass")]
)
def test_what_can_never_be_a_row_is_refused_by_put(item, tmp_path):
    with Batcher(JSONLines(tmp_path / "out")) as batcher:
        with pytest.raises(TypeError, match=f"type {type(item).__name__} is not a row"):
            batcher.put(item)
        assert batcher.stats().accepted == 0
    with pytest.raises(BadItem, match="not a row"):
        fields_of(item)


def test_numpy_and_pandas_values_become_standard_ones_with_every_digit():
    np, pd = needs.module("numpy"), needs.module("pandas")
    nanoseconds = "2026-03-02T09:14:07.123456789"
    for value, expected in [
        (pd.NaT, None),
        (pd.NA, None),
        (np.datetime64("NaT", "ns"), None),
        (np.timedelta64("NaT", "s"), None),
        (np.ma.masked, None),
        (np.uint64(2**64 - 1), 2**64 - 1),
        (np.float64(0.1), 0.1),
        (np.float32(1.5), 1.5),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.bytes_(b"a"), b"a"),
        (np.datetime64("2026-03-02"), date(2026, 3, 2)),
        (np.datetime64("1960-03-02T09:14:07.5", "ns"), datetime(1960, 3, 2, 9, 14, 7, 500_000)),
        (np.datetime64(nanoseconds), nanoseconds),
        (np.timedelta64(2000, "ns"), timedelta(microseconds=2)),
        (np.timedelta64(1, "ns"), Decimal("1e-9")),
        (pd.Timestamp("2026-03-02T09:14:07Z"), datetime(2026, 3, 2, 9, 14, 7, tzinfo=UTC)),
        (pd.Timestamp(f"{nanoseconds}Z"), f"{nanoseconds}+00:00"),
        (pd.Timedelta(-1500, "ms"), timedelta(seconds=-1.5)),
        (pd.Timedelta(-1, "ns"), Decimal("-1e-9")),
        (np.array([[1, 2]]), [[1, 2]]),
        (np.array(["2026-03-02", "NaT"], "M8[ns]"), [datetime(2026, 3, 2), None]),
        ({"a": [(pd.NaT,)]}, {"a": [(None,)]}),
    ]:
        found = as_mapping(snapshot({"v": value}))["v"]
        assert (found, type(found)) == (expected, type(expected))
        assert to_json([value]) == to_json([expected])
    for value in np.timedelta64(1, "M"), np.datetime64(1, "ps"), np.complex64(1), np.zeros(1, "i4,i4")[0]:
        with pytest.raises(BadItem):
            to_json(native(value))


def test_an_array_that_is_reused_is_copied():
    array = needs.module("numpy").zeros(2)
    copy = snapshot({"v": array})
    array[0] = 1
    assert as_mapping(copy) == {"v": [0, 0]}


def test_a_row_that_holds_itself_is_refused_when_pandas_is_loaded():
    needs.module("pandas")
    cycle = {}
    cycle["a"] = cycle["b"] = cycle
    with pytest.raises(BadItem, match="holds itself"):
        to_json(as_mapping(cycle))


def test_the_fields_of_django_and_sqlalchemy_instances_and_no_library_is_imported():
    needs.module("django"), needs.module("sqlalchemy")
    script = """
import sys
from forebay.rows import fields_of, snapshot, to_json
to_json(snapshot({"a": [{1}]}))
assert not {"pydantic", "attr", "msgspec", "numpy", "pandas", "django", "sqlalchemy"} & sys.modules.keys()

import django.conf
django.conf.settings.configure()
django.setup()
from django.db import models
class Visit(models.Model):
    parent = models.ForeignKey("self", models.CASCADE)
    photo = models.FileField()
    class Meta:
        app_label = "shop"
visit = Visit(parent_id=7, photo="a.png")
visit.photo
print(to_json(fields_of(visit)))

from sqlalchemy import orm
class Base(orm.DeclarativeBase): ...
class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    total: orm.Mapped[int]
print(to_json(fields_of(Order(total=3))))
"""
    output = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout
    assert output.split() == [b'{"parent_id":7,"photo":"a.png"}', b'{"total":3}']
