"""A value is stored as it was meant, or its row is refused with the column's name."""

import math
import random
import struct
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from forebay.errors import Refusal
from forebay.sinks import ClickHouse
from tests import needs

needs.module("clickhouse_connect")


@contextmanager
def table(server, kind):
    """Gives a function that inserts values, and gives a `SELECT` of each, or the `Refusal` of its row."""
    allow = "enable_time_time64_type = 1, allow_suspicious_low_cardinality_types = 1"
    server.configure(profile={"session_timezone": "America/New_York"})
    server.sql(f"SET {allow}; CREATE TABLE w (id UInt32, v {kind}) ENGINE = Memory")
    sink = ClickHouse(server.url, "w")

    def insert(values, expression):
        # The row with no value keeps the call from raising if all the others are refused.
        outcomes = sink([*({"id": id, "v": value} for id, value in enumerate(values)), {"id": len(values)}])
        found = {row["id"]: row["x"] for row in server.sql(f"SELECT id, {expression} AS x FROM w")}
        assert all('column "v"' in str(outcome) for outcome in outcomes if outcome is not None)
        assert set(found) == {id for id, outcome in enumerate(outcomes) if outcome is None}
        return [outcome or found[id] for id, outcome in enumerate(outcomes[:-1])]

    try:
        yield insert
    finally:
        sink.close()
        server.configure()
        server.sql("DROP TABLE w SYNC")


TOKYO = timezone(timedelta(hours=9))
ID = "12345678-1234-5678-1234-567812345678"

# For each type: values with the text that they must be stored as, then values that must be refused.
VALUES = {
    "UInt8": ([(255, "255"), ("12", "12"), (1.0, "1"), (True, "1")], [300, -1, 1.6, "300", "", None, [1]]),
    "Int128": ([(-(2**127), str(-(2**127)))], [2**127, "1e999999999", float("nan")]),
    "Nullable(UInt8)": ([(None, None)], ["", 256]),
    "SimpleAggregateFunction(max, UInt8)": ([(3, "3")], [300]),
    "Float32": ([(0.1, "0.1"), (float("-inf"), "-inf")], [1e300, 1e-50, 2**24 + 1, "16777217"]),
    "BFloat16": ([(0.5, "0.5")], [257]),
    "Float64": (
        [(float("nan"), "nan"), (Decimal("0.1"), "0.1")],
        [2**53 + 1, "1e999", "1e-999"],
    ),
    "Decimal(5, 2)": (
        [(Decimal("1E+2"), "100"), (999.99, "999.99"), (-1.225, "-1.23")],
        [999.995, 1000, Decimal("NaN")],
    ),
    "Decimal(60, 30)": ([(Decimal("1" * 30 + "." + "2" * 30), "1" * 30 + "." + "2" * 30)], []),
    "Bool": ([(True, "true"), (0, "false"), ("Yes", "true")], [2, "maybe"]),
    "LowCardinality(String)": (
        [({"a": [1, None]}, '{"a":[1,null]}'), ("\0é", "\0é"), ("é".encode(), "é"), (7, "7")],
        ["\ud800", "\udc80", None, object()],
    ),
    "FixedString(3)": ([("abc", "abc")], ["abcd"]),
    "Enum8('a' = 1)": ([("a", "a"), (1, "a")], ["b", 257, "1", True]),
    "Enum8('10' = 1, 'it\\'s' = -2)": ([(10, "10"), ("it's", "it's")], [1, "1"]),
    "UUID": ([(UUID(ID), ID), (ID, ID)], ["x", "g" * 8 + ID[8:], "1_" + ID[2:], 5]),
    "IPv6": ([("::1", "::1"), ("1.2.3.4", "::ffff:1.2.3.4")], ["fe80::1%eth0", 1]),
    "IPv4": ([(IPv4Address("192.0.2.1"), "192.0.2.1")], ["1.2.3.400", "1.2.3.4x"]),
    "Date": (
        [(date(2024, 2, 29), "2024-02-29"), ("2024-01-02T23:00:00-05:00", "2024-01-02")],
        ["2024-02-31", "1960-01-01", date(2200, 1, 1), 20240102],
    ),
    "DateTime('Asia/Tokyo')": (
        [
            (datetime(2024, 1, 2, 3, 4, 5, 678), "2024-01-02 03:04:05"),
            ("2024-01-02T03:04:05Z", "2024-01-02 12:04:05"),
            ("02/Mar/2026:09:14:07 +0530", "2026-03-02 12:44:07"),
            (1_700_000_000, "2023-11-15 07:13:20"),
        ],
        ["2024-02-31 00:00:00", "1960-01-01 00:00:00", 5_000_000_000, "02/01/2024", "2001011200123", True],
    ),
    "DateTime64(3, 'UTC')": (
        [
            (datetime(1950, 1, 2, 9, 0, 0, 250_000, TOKYO), "1950-01-02 00:00:00.250"),
            ("1960-01-01T00:00:00.5Z", "1960-01-01 00:00:00.500"),
            (-0.5, "1969-12-31 23:59:59.500"),
            (1.5, "1970-01-01 00:00:01.500"),
        ],
        [1_700_000_000_123, datetime(2400, 1, 1, tzinfo=UTC), float("nan")],
    ),
    "DateTime('America/New_York')": ([], ["2026-03-08 02:30:00", "2106-02-07 06:00:00"]),
    "DateTime64(9, 'UTC')": ([("2024-01-02T03:04:05.678901234Z", "2024-01-02 03:04:05.678901234")], []),
    "Time": (
        [("12:30:00", "12:30:00"), ("1:30 PM", "13:30:00")],
        ["12:61:00", "12:30:00+01:00", time(1, tzinfo=UTC), 5],
    ),
    "Time64(3)": ([(time(1, 2, 3, 4000), "01:02:03.004"), (timedelta(seconds=-0.5), "-00:00:00.500")], []),
    "Point": ([((1.5, 2), "(1.5,2)")], [[1], "a"]),
    "Array(Nested(a UInt8, b String))": (
        [([[{"b": "x", "a": 1}]], "[[(1,'x')]]")],
        [[[{"a": 300, "b": ""}]]],
    ),
    "Variant(Date, String, UInt8)": ([(5, "5"), (300, "300"), ("2024-02-31", "2024-02-31")], []),
    "Variant(Date, UInt8)": ([("2024-01-02", "2024-01-02")], [300, "2024-02-31"]),
    "Map(String, Dynamic)": ([({"a": 1, "b": "1"}, "{'a':1,'b':'1'}")], [{"a": object()}]),
    "JSON(a.d Date)": (
        [({"a": {"d": date(2024, 1, 2)}}, '{"a":{"d":"2024-01-02"}}')],
        [{"a": {"d": "2024-02-31"}}],
    ),
    "Array(Nullable(UInt8))": ([((1, None), "[1,NULL]")], [[300], "12", None]),
    "Map(UInt8, Date)": (
        [({1: date(2024, 1, 2)}, "{1:'2024-01-02'}")],
        [{300: "2024-01-02"}, {1: "2024-02-31"}],
    ),
    "Tuple(a UInt8, `b c` Tuple(d String))": (
        [({"b c": ["x"], "a": 1}, "(1,('x'))")],
        [{"a": 1}, {"a": 1, "b c": ["x"], "e": 1}, (300, ["x"])],
    ),
    "JSON": (
        [
            ({"d": "2024-02-31", "n": 300}, '{"d":"2024-02-31","n":300}'),
            ({"n": [True, 1], "p": Decimal("1.5")}, '{"n":[true,1],"p":1.5}'),
        ],
        [[1], {"n": 2**70}, {"n": [0.5, 2**53 + 1]}, {"n": [{"p": Decimal("0." + "1" * 30)}]}],
    ),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_is_stored_unaltered_or_refused(clickhouse, kind):
    stored, refused = VALUES[kind]
    with table(clickhouse, kind) as insert:
        found = insert([value for value, _ in stored] + refused, "toString(v)")
    assert found[: len(stored)] == [text for _, text in stored]
    assert [type(outcome) for outcome in found[len(stored) :]] == [Refusal] * len(refused)


def test_a_dynamic_column_keeps_the_type_of_each_value(clickhouse):
    values = [5, 2**70, 0.1, True, "5", "2024-02-31", [1, None], ["1", 2], {"a": 1}, None]
    with table(clickhouse, "Dynamic") as insert:
        assert insert(values, "concat(dynamicType(v), ' ', ifNull(toString(v), ''))") == [
            "Int64 5",
            f"Int256 {2**70}",
            "Float64 0.1",
            "Bool true",
            "String 5",
            "String 2024-02-31",
            "Array(Nullable(Int64)) [1,NULL]",
            'String ["1",2]',
            'JSON {"a":1}',
            "None ",
        ]


def test_numpy_and_pandas_values(clickhouse):
    np, pd = needs.module("numpy"), needs.module("pandas")
    values = [pd.NaT, pd.NA, pd.Timestamp("1960-01-02T03:04:05.678901234Z"), np.datetime64("2024-01-02T03")]
    with table(clickhouse, "Nullable(DateTime64(9, 'UTC'))") as insert:
        found = insert(values, "toString(v)")
    assert found == [None, None, "1960-01-02 03:04:05.678901234", "2024-01-02 03:00:00.000000000"]


# The property: for each type, what a value means to it is worked out here, apart from the sink.

NEW_YORK, EPOCH = ZoneInfo("America/New_York"), datetime(1970, 1, 1, tzinfo=UTC)


def awkward_values(seed):
    chance = random.Random(seed)
    whole = [sign * 2**bits + step for bits in (0, 7, 8, 24, 31, 32, 53, 63, 64, 127, 256)
             for sign in (1, -1) for step in (-1, 0, 1)]  # fmt: skip
    floats = [struct.unpack("d", chance.randbytes(8))[0] for _ in range(60)]
    floats += [chance.random() * 10 ** chance.randint(-6, 12) for _ in range(100)]
    floats += [5e-324, 0.005, -2.675, 1e22, math.inf, math.nan]
    decimals = [Decimal(chance.randint(-(10**20), 10**20)).scaleb(-chance.randint(0, 22)) for _ in range(40)]
    moments = [EPOCH + timedelta(seconds=chance.uniform(-3e9, 11e9)) for _ in range(60)]
    moments += [
        EPOCH + timedelta(seconds=edge + step) for edge in (0, 2**32) for step in (-1.5, -0.5, 0, 0.5)
    ]
    moments = [each.astimezone(timezone(timedelta(minutes=chance.randint(-720, 720)))) for each in moments]
    moments += [
        datetime(2026, month, day, hour, 30) for month, day, hour in [(3, 8, 2), (7, 1, 0), (11, 1, 1)]
    ]
    moments += [datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=NEW_YORK), datetime.min, datetime.max]
    texts = [
        *map(str, whole + floats + decimals),
        *map(datetime.isoformat, moments),
        "",
        "1_0",
        "\u0661",
        "\0é",
    ]
    others = [None, True, [], [1], {}, date(2024, 2, 29), *(chance.randbytes(3) for _ in range(20))]
    return whole + floats + decimals + moments + texts + others


def number(value):
    """Exactly, with a float taken at its shortest spelling."""
    return Fraction(str(value) if isinstance(value, float) else value)


def is_same_integer(value, found):
    return int(found) == number(value)


def is_rounded_to(digits):
    return lambda value, found: abs(Fraction(found) - number(value)) <= Fraction(1, 2 * 10**digits)


def is_nearest_float(layout):
    def check(value, found):
        (stored,) = struct.unpack(layout, bytes.fromhex(found).ljust(struct.calcsize(layout), b"\0"))
        if isinstance(value, int):
            return stored == value
        (nearest,) = struct.unpack(layout, struct.pack(layout, float(value)))
        return str(stored) == str(nearest) and (stored != 0 or number(value) == 0)

    return check


def moment(value):
    value = datetime.fromisoformat(value) if isinstance(value, str) else value
    return value if isinstance(value, datetime) else datetime.combine(value, time())


def is_same_instant(digits):
    def check(value, found):
        if isinstance(value, int | float | Decimal):
            seconds = number(value)
        else:
            aware = moment(value) if moment(value).tzinfo else moment(value).replace(tzinfo=NEW_YORK)
            seconds = Fraction((aware - EPOCH) // timedelta(microseconds=1), 10**6)
        return int(found) == math.floor(seconds * 10**digits)

    return check


def is_same_day(value, found):
    return found == moment(value).date().isoformat()


def is_same_text(value, found):
    stored = bytes.fromhex(found)
    if isinstance(value, str | bytes):
        return stored == (value if isinstance(value, bytes) else value.encode())
    if isinstance(value, date):
        return stored.decode() == value.isoformat()
    return stored.decode().lower() == str(value).lower() or number(stored.decode()) == number(value)


BITS = "hex(reinterpretAsString(v))"
PROPERTIES = {
    **dict.fromkeys(
        ["Int8", "UInt32", "Int64", "UInt64", "Int128", "UInt256"], ("toString(v)", is_same_integer)
    ),
    "LowCardinality(Int32)": ("toString(v)", is_same_integer),
    "Bool": ("toUInt8(v)", is_same_integer),
    "Decimal(9, 2)": ("toString(v)", is_rounded_to(2)),
    "Decimal(76, 22)": ("toString(v)", is_rounded_to(22)),
    "Float32": (BITS, is_nearest_float("<f")),
    "Float64": (BITS, is_nearest_float("<d")),
    "Date": ("toString(v)", is_same_day),
    "Date32": ("toString(v)", is_same_day),
    "DateTime": ("toUInt32(v)", is_same_instant(0)),
    "DateTime64(3)": ("toUnixTimestamp64Milli(v)", is_same_instant(3)),
    "DateTime64(9)": ("toUnixTimestamp64Nano(v)", is_same_instant(9)),
    "String": ("hex(v)", is_same_text),
}


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(PROPERTIES)))
def test_any_value_is_read_back_equal_or_refused_and_no_batch_is_blocked(clickhouse, seed, kind):
    values, (expression, is_same) = awkward_values(seed), PROPERTIES[kind]
    with table(clickhouse, kind) as insert:
        found = insert(values, expression)
    stored = [pair for pair in zip(values, found, strict=True) if not isinstance(pair[1], Refusal)]
    assert [pair for pair in stored if not is_same(*pair)] == []
    assert (5 if kind == "Bool" else 15) <= len(stored) < len(values)
